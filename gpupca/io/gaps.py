"""Files that are missing from a series. A few gaps suggest a loss, and many that they are meant."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from gpupca.io.paths import Location, common_folders

LEAST_STEP = 8  # rows in a shard
_NUMBER = re.compile(r"(\d+)(?:[-_]of[-_](\d+))?")
_SHARD = re.compile(r".*(part|shard|chunk|batch|rank|worker)[-_.]?", re.IGNORECASE)
# These two see \0 for each digit. A number counts if it is last, or a whole folder's name; but
# dates and Spark's parts have rules of their own.
_COUNTS = re.compile(r".*\0\.[a-z][^/]*|.*/\0+/.*")
_APART = re.compile(r"(19|20)\d\d[-/_](\d\d?[-/_]\0\0(?!\0)|(\d\d?/)*\0+/)|\0-[\da-f]{8}-")
_IS_NARROWED = re.compile(r"[\[?]|\d\*")  # a glob that picks some shards on purpose
_OFFSET = re.compile(
    rf"{_SHARD.pattern}|.*(emb(edding)?|vec(tor)?|row|offset|start)s?[-_.]?", re.IGNORECASE
)
_END = re.compile(r"([-_]|[-_]?to[-_]?)\d\d+\.[a-z]")
_DATE = re.compile(
    r"(?<!\d)((?:19|20)\d\d)"
    r"(?:([-_/]?)(\d\d)(?:\2(\d\d))?|/month=(\d\d?)(?:/day=(\d\d?))?|/(\d\d?)/(\d\d?))(?!\d)"
)
# A task, its job, and a dot if the job wrote partitions.
_SPARK = re.compile(r"part-(\d+)-((?:tid-\d+-)?[\da-f]{8}-[\da-f]{4})[-\da-f]*?(\.?)c\d{3}.*")


def check(given: Location, files: Sequence[Location]) -> None:
    """Of a folder or a glob."""
    if _IS_NARROWED.search(given.name):
        return
    own = -1 if _IS_NARROWED.search(str(given.parent)) else common_folders(files)
    # Each with the place from which it tells the files apart.
    names = [(name := "/".join(f.parts), len(name) - len("/".join(f.parts[own:]))) for f in files]
    _check_numbers(given, names)
    _check_offsets(given, names)
    _check_dates(given, names)
    _check_spark(given, files)


def _check_numbers(given: Location, names: Sequence[tuple[str, int]]) -> None:
    """Among shards that say how many they are, are called so, or count up from 0 or 1."""
    runs: dict[str, dict[tuple[int, int], re.Match[str]]] = defaultdict(dict)
    for name, start in names:
        for number in _NUMBER.finditer(name, start):
            prefix, digits = name[: number.start()], "\0" * len(number[1])
            marked = prefix + digits + name[number.end() :]
            counts = _COUNTS.fullmatch(f"/{marked}") or _SHARD.fullmatch(prefix)
            if number[2] or (counts and not _APART.search(marked)):
                runs[prefix][int(number[2] or 0), int(number[1])] = number
    anywhere = {place for run in runs.values() for place in run}
    for prefix, run in runs.items():
        (total, first), (most, last) = min(run), max(run)
        one, other = run[total, first], run[most, last]
        if total != most:
            shown = (number.string[number.pos :] for number in (one, other))
            raise ValueError(f"{given} mixes shards such as {' and '.join(shown)}")
        start = int(last == total) if total else first  # some count from 1
        count = total or last - first + 1
        is_even = len(run) > 2 and len({b[1] - a[1] for a, b in pairwise(sorted(run))}) == 1
        # As when ranks take batches in turn.
        is_dealt = is_even and all((total, n) in anywhere for n in range(first, last))
        is_called_so = _SHARD.fullmatch(prefix) and first < 10**6  # and no date
        are_shards = (first <= 1 or is_called_so) and count < 2 * len(run)
        if len(run) < count and (total or (are_shards and not is_dealt)):
            lost = next(n for n in range(start, start + count) if (total, n) not in run)
            name = f"{prefix[one.pos :]}{lost:0{len(one[1])}}{one.string[one.end(1) :]}"
            raise _lacks(given, count - len(run), count, f"shards, such as {name}")


def _check_offsets(given: Location, names: Sequence[tuple[str, int]]) -> None:
    """Among shards that are named by their first row."""
    series: dict[str, set[int]] = defaultdict(set)
    for name, start in names:
        for number in _NUMBER.finditer(name, start):
            prefix, rest = name[: number.start()], name[number.end() :]
            if _OFFSET.fullmatch(prefix) or _END.match(rest):  # and so no dose or hour
                series[prefix].add(int(number[1]))
    for offsets in series.values():
        if 0 in offsets and (step := math.gcd(*offsets)) >= LEAST_STEP:
            count = max(offsets) // step + 1
            if 0 < 4 * (count - len(offsets)) < count:
                lost = min({*range(0, max(offsets), step)} - offsets)
                raise _lacks(given, count - len(offsets), count, f"shards, such as that at {lost}")


def _check_dates(given: Location, names: Sequence[tuple[str, int]]) -> None:
    """Among days, weeks or months."""
    series: dict[tuple[str, int], set[str]] = defaultdict(set)
    for name, start in names:
        for date in _DATE.finditer(name):
            fields = [field.zfill(2) for field in date.groups() if field and field.isdigit()]
            if date.end() > start:
                series[name[: date.start()], len(fields)].add("-".join(fields))
    for own in series.values():
        try:
            dates = np.array(sorted(own), "M8")
        except ValueError:  # they only resemble dates
            continue
        if (dates == dates.astype("M8[M]")).all():
            dates = dates.astype("M8[M]")
        every = np.arange(dates[0], dates[-1] + 1, np.gcd.reduce(np.diff(dates).astype(int)) or 1)
        lost, cycle = np.setdiff1d(every, dates), 12 if dates.dtype == "M8[M]" else 7
        # Where weekends or some other days are off, so are holidays.
        off = lost[~np.isin(lost.astype(int) % cycle, dates.astype(int) % cycle)]
        has_days_off = len(off) > len(set(off.astype(int) % cycle))
        has_days_off |= cycle == 7 and not np.is_busday(off).all()
        if 0 < 4 * len(lost) < len(every) and not has_days_off:
            raise _lacks(given, len(lost), len(every), f"dates, such as {lost[0]}")


def _check_spark(given: Location, files: Sequence[Location]) -> None:
    """A task without rows writes no file. The hidden checksums on a disk tell that from a loss."""
    parts = {file: part for file in files if (part := _SPARK.fullmatch(file.name))}
    jobs: dict[str, set[int]] = defaultdict(set)
    for part in parts.values():
        # Most tasks may have no rows for a partition.
        jobs[part[2]] |= set() if part[3] else {int(part[1])}
    if parts and isinstance(given, Path):
        folders = {Path(*file.parts[:-1]) for file in parts}
        beside = (found for folder in folders for found in folder.glob(".part-*.crc"))
        checksums = given.rglob(".part-*.crc") if given.is_dir() else beside
        written = {checksum.with_name(checksum.name[1:-4]) for checksum in checksums}
        own = (file for file in written - parts.keys() if any(job in file.name for job in jobs))
        if lost := [file for file in own if not (file.exists() or "_temporary" in file.parts)]:
            raise _lacks(given, len(lost), len(files) + len(lost), f"shards, such as {min(lost)}")
        if parts.keys() <= written:
            return
    for tasks in filter(None, jobs.values()):
        if len(tasks) < (count := max(tasks) + 1) < 2 * len(tasks):
            what = f"parts, such as part-{min({*range(count)} - tasks):05}, unless they had no rows"
            raise _lacks(given, count - len(tasks), count, what)


def _lacks(given: Location, lost: int, count: int, what: str) -> FileNotFoundError:
    pattern = given / "**" / "*" if given.is_dir() or given.name == "**" else given
    name = re.sub(
        r"^.", lambda first: "[!.]*" if first[0] == "*" else f"[{first[0]}]", pattern.name
    )
    return FileNotFoundError(
        f"{given} lacks {lost:,} of {count:,} {what}; fetch them, or to mean just these, pass "
        f"their names or a glob with brackets: '{pattern.parent / name}'"
    )
