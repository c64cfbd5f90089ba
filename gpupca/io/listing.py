"""The files that a path, a folder or a glob stands for. Where that is in doubt, it is refused."""

import filecmp
import fnmatch
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpupca.io import gaps, marks, tables
from gpupca.io.index_files import is_index_file
from gpupca.io.paths import Location, PathLike, common_folders, located, size_of, version_of
from gpupca.io.readers import ENDINGS, FORMATS
from gpupca.io.readers.shard import ending, listed
from gpupca.io.remote import Remote
from gpupca.io.tables import Entry

_HIDDEN = ".", "_temporary", "__MACOSX", "lost+found"
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|requirements)(\b.*\.txt)?|cache-[0-9a-f]{16}.*\.arrow|_[a-z_]+"
    r"|.*\.(md|json|ya?ml|crc|log)",
    re.IGNORECASE,
)
_UNREAD = re.compile(r"\.(7z|bz2|gz|lz4|xz|zip|zst|.*part(ial)?|.*download|incomplete|gstmp|aria2)")
_SPLIT = re.compile(
    r"(?<![a-z])[xy]?"
    r"(train|test|val(?:id(?:ation)?)?|dev|eval|holdout|base|learn|corpus|query|queries"
    r"|img_emb|text_emb)"
    r"(?:ing)?(?:set|data|[xy])?(?![a-z])"
)
_COPY = re.compile(r"(?i) ?\(\d+\)|[-_ ]+(copy|backup|old)( \d+)?|copy of |\b(backups?|old)/")
_JOINED = re.compile(r"(?i)(.*[-_])?(all|combined|concat(enated)?|full|merged)\..*")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")  # in camelCase
_NAME_ONE = f"expected {FORMATS}. --format (format=) names one of those, whatever the ending"


def expand(paths: Sequence[PathLike], format: str | None = None) -> list[Entry]:
    """`format` is an ending that the user says the files have, whatever their names."""
    entries: list[Entry] = []
    logs: dict[Location, list[Entry] | None] = {}
    for path in map(located, paths):
        is_named = path.is_file()
        if is_named and not format and ending(path) not in ENDINGS:
            raise ValueError(f"{path} is of no known format; {_NAME_ONE}")
        files = [path] if is_named else _of_one_format(path, format)
        # A link to one file on the web gives no way to look around it.
        is_alone = is_named and str(path).startswith(("http://", "https://"))
        if (format or ending(files[0])) in (".parquet", ".pq") and not is_alone:
            logged, files = tables.current(path, files, logs)
            _check_one_split(path, [entry.path for entry in logged])
            entries += logged
        _check_one_split(path, files)
        _check_none_joined(path, files)
        if not is_named:
            gaps.check(path, files)
        entries += map(Entry, sorted(files, key=_natural_order))
    return entries


def check_distinct(files: Sequence[Location]) -> None:
    seen: dict[object, int] = {}
    for at, file in enumerate(files):
        if isinstance(file, Remote):  # the query may be all that tells two files apart
            own: object = file.parts, version_of(file)[1] or file.url
        else:
            own = (
                (status.st_dev, status.st_ino) if (status := file.stat()).st_ino else file.resolve()
            )
        for mark in (own, str(file).removesuffix(".gz") if isinstance(file, Path) else own):
            if (first := seen.setdefault(mark, at)) != at:
                raise ValueError(
                    f"{files[first]} and {file} are the same file, so its rows would count "
                    "twice; pass it once"
                )
    common = common_folders(files)
    named = {"/".join(file.parts[common:]): file for file in files if isinstance(file, Path)}
    for name, file in named.items():
        source = named.get(_COPY.sub("", name), file)
        if source is not file and filecmp.cmp(source, file, shallow=False):
            raise ValueError(f"{file} is a copy of {source}, so its rows would count twice")


def would_take(text: str, output: Location) -> bool:
    """Whether `expand` would find a file of rows that was written to `output`."""
    path = located(text)
    if isinstance(path, Remote) or isinstance(output, Remote):
        taken = path if glob.has_magic(str(path)) else path / "*"
        return ending(output) in ENDINGS and fnmatch.fnmatch(str(output), str(taken))
    if ending(output) not in ENDINGS or path.is_file() or output.name.startswith(_HIDDEN):
        return False
    pattern = path / "**" / "*" if path.is_dir() else path
    is_within = output.parent.resolve() in map(Path.resolve, _matches(pattern.parent))
    return is_within and fnmatch.fnmatch(output.name, pattern.name)


def is_own(file: Location) -> bool:
    """A model, a codec, or part of an index. At a URL, only its name is looked at."""
    if is_index_file(file.name) or isinstance(file, Remote):
        return is_index_file(file.name)
    if file.name in ("codes.npy", "columns.parquet", "removed.npy"):
        tops = file.parents[: 2 if file.parent.name.startswith("part-") else 1]  # up to 0.3
        return any(is_own(top / "codec.safetensors") for top in tops)
    return ending(file) == ".safetensors" and marks.kind_of(file) is not None


def _of_one_format(path: Location, format: str | None) -> list[Location]:
    found: list[Location]
    if isinstance(path, Remote):
        top = len(path.parts) - path.is_glob()
        found = [f for f in path.files() if not any(p.startswith(_HIDDEN) for p in f.parts[top:])]
    else:
        # A broken link stays, and fails when it is opened: to pass over it would lose a shard.
        here = [f for f in (_within(path) if path.is_dir() else _matches(path)) if not f.is_dir()]
        found = [*here]
        if lost := [file for file in here if not file.suffix and not file.exists()]:
            raise FileNotFoundError(
                f"{lost[0]} is a broken link, perhaps to rows; mend or remove it"
            )
    if not found and not path.is_dir():
        raise FileNotFoundError(f"there is no file {path}")
    if format and not path.is_dir():
        return found
    groups: dict[str, list[Location]] = defaultdict(list)
    for file in _as_saved(found, path.is_dir()):
        if not (_NO_DATA.fullmatch(file.name) or is_own(file)):
            groups[_format_of(file)].append(file)
    unknown = groups.pop("", [])
    if format and (files := groups.get(format) or unknown):
        return files
    if len(groups) > 1:  # such as labels.csv beside the embeddings
        raise ValueError(
            f"{path} has {listed(sorted(groups))} files; choose with a glob, or --format (format=)"
        )
    if not groups.keys() & ENDINGS:
        raise ValueError(f"{path} has no files of a known format; {_NAME_ONE}")
    return groups.popitem()[1]


def _format_of(file: Location) -> str:
    """Its ending; or two, for a shard that is packed or half downloaded; or none."""
    if ending(file) in ENDINGS:
        return ending(file).removesuffix(".gz")
    inner, outer = ending(Path(Path(file.name).stem.rstrip("_"))), file.suffix.lower()
    return inner + outer if inner in ENDINGS and _UNREAD.fullmatch(outer) else ""


def _as_saved(files: list[Location], is_whole: bool) -> list[Location]:
    """Without the earlier shards that Hugging Face leaves beside those in its state.json."""
    saved: dict[Location, set[str]] = {}
    for folder in {file.parent for file in files if ending(file) == ".arrow"}:
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((folder / "state.json").read_bytes())
            saved[folder] = {entry["filename"] for entry in state["_data_files"]}
    for folder, names in saved.items() if is_whole else ():
        if lost := names - {file.name for file in files if file.parent == folder}:
            raise FileNotFoundError(
                f"{folder / min(lost)} is missing, though the state.json beside it lists it; to "
                "read the others alone, name them or use a glob"
            )
    return [f for f in files if ending(f) != ".arrow" or f.name in saved.get(f.parent, [f.name])]


def _check_one_split(given: Location, files: Sequence[Location]) -> None:
    common = common_folders(files)
    splits: dict[str, Location] = {}
    for file in files:
        if found := _SPLIT.findall(_HUMP.sub("_", "/".join(file.parts[common:])).lower()):
            splits.setdefault("/".join(dict.fromkeys(found)), file)
    if len(splits) > 1:
        file = splits[name := "train" if "train" in splits else min(splits)]
        pattern = f"*{own[0]}*" if (own := re.search(f"(?i){name}", file.name)) else "*"
        raise ValueError(
            f"{given} mixes the splits {listed(sorted(splits))}; for one alone, pass "
            f"'{file.parent / pattern}', or for several, a glob for each"
        )
    aside = [f for f in files if any(p[0] == "_" and "=" not in p for p in f.parts[common:])]
    if 0 < len(aside) < len(files):
        raise ValueError(
            f"{given} has {aside[0]}, which its leading _ may set aside; move it, or pass the "
            "files or folders that are meant"
        )


def _check_none_joined(given: Location, files: Sequence[Location]) -> None:
    joined = [file for file in files if _JOINED.fullmatch(file.name)]
    if len(joined) == 1 and len(files) > 2 and 2.5 * size_of(joined[0]) > sum(map(size_of, files)):
        raise ValueError(
            f"{given} has {joined[0]}, which may hold the other files' rows again; pass the files "
            "that are meant"
        )


def _within(root: Path) -> Iterator[Path]:
    """Each folder once, and its files. Links come last, so that a folder goes by its own name."""
    seen, tops = set(root.resolve().parents), [root]
    for top in tops:
        for folder, folders, names in os.walk(top, onerror=_unreadable):
            if (real := Path(folder).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
            tops += [Path(folder, name) for name in folders if Path(folder, name).is_symlink()]
            yield from (Path(folder, name) for name in ("", *names) if not name.startswith(_HIDDEN))


def _matches(pattern: Path) -> list[Path]:
    """As `glob`, which would pass over unreadable folders, and follow a loop of links for ever."""
    if not glob.has_magic(str(pattern)) or pattern.is_dir():
        return [pattern] if os.path.lexists(pattern) else []
    found: list[Path] = []
    for folder in filter(Path.is_dir, _matches(pattern.parent)):
        if pattern.name == "**":
            found += _within(folder)
        elif os.access(folder, os.R_OK | os.X_OK if glob.has_magic(pattern.name) else os.X_OK):
            found += [folder / name for name in glob.glob(pattern.name, root_dir=folder)]
        elif not folder.name.startswith(_HIDDEN):
            _unreadable(PermissionError(None, "Permission denied", os.fspath(folder)))
    return found


def _unreadable(error: OSError) -> None:
    raise type(error)(
        f"cannot read the folder {error.filename} ({error.strerror}), so its rows would be missed"
    )


def _natural_order(path: Location) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", "/".join(path.parts).casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)
