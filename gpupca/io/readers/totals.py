"""Rows of totals, as spreadsheets, pandas and SQL add them, which would pass for data.

A pass only notes whether the numbers add up like that. If so, the table is read with its labels.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupca.base.dtypes import FLOAT64, Floats, HostArray
from gpupca.base.extras import pa, pc
from gpupca.io.paths import Location
from gpupca.io.readers.shard import BadFile

_LAST = re.compile(
    r"((?i:(grand )?totals?|sum|average|mean|median|std|stdev)|All|max|min):?"
)  # the last three are pandas'
_ANYWHERE = (
    r"(?i)^\s*((grand |sub-?)?totals?\b|sum:?\s*$)|\b(sub-?)?totals?:?\s*$"
    r"|(summe|gesamt|ergebnis|totale|totaal|somme|suma|razem|[合小総总][計计]|итого?|всего):?\s*$"
)
CHECKED_COLUMNS = 8
FIRST_ROWS, LAST_ROWS = 2048, 8
SMALL_VALUES = 1 << 16  # so few cost little to read again
ROUNDED, EXACT = 2e-3, 1e-6
ROLLED_UP = np.arange(2, 9)[:, None]  # how often a ROLLUP or CUBE counts each row


class _Glimpse(NamedTuple):
    """Of a block."""

    rows: int
    total: Floats
    peak: Floats
    last: Floats
    first: Floats | None


def watched(
    parts: Sequence[Iterator[HostArray]],
    check: Callable[[bool], None],
    is_due: Callable[[int], bool],
) -> list[Iterator[HostArray]]:
    """The part that ends last calls `check(is_anywhere)`, if there may be totals, or if that
    `is_due` for so many rows."""
    seen: list[list[_Glimpse]] = [[] for _ in parts]
    has_ended = [False] * len(parts)

    def part(at: int) -> Iterator[HostArray]:
        for block in parts[at]:
            seen[at].append(_glimpse(block[:, -CHECKED_COLUMNS:], not (at or seen[0])))
            yield block
        has_ended[at] = True
        if blocks := all(has_ended) and list(itertools.chain(*seen)):
            is_early, is_anywhere = _signs(blocks)
            is_anywhere |= is_due(sum(block.rows for block in blocks))
            if is_early or is_anywhere:
                check(is_anywhere)

    return list(map(part, range(len(parts))))


def are_labelled(column: Any) -> HostArray:
    return np.asarray(pc.match_substring_regex(column, _ANYWHERE).to_numpy(False))


def check_last(path: Location, row: int, column: Any, values: Floats | None = None) -> bool:
    """Given the last rows' labels. There one is enough; but one that repeats may be a category,
    which their `values` settle. True if the label is such a one, and has not been refused."""
    if not _LAST.fullmatch((label := column[-1].as_py() or "").strip()):
        return False
    labels = column.to_pylist()
    if labels.count(label) == 1 or (values is not None and _ends_in_a_mean(labels, values)):
        raise BadFile(
            f"row {row:,} of {path} is labelled as a total; delete it, or if it is data, move it up"
        )
    return True


def _ends_in_a_mean(labels: list[str], values: Floats) -> bool:
    """Of the last run of other rows."""
    is_other = np.array([not _LAST.fullmatch(label.strip()) for label in labels])
    stop = np.flatnonzero(is_other).max(initial=-1) + 1
    run = values[np.flatnonzero(~is_other[:stop]).max(initial=-1) + 1 : stop]
    return len(run) > 1 and _agree(values[stop:], run.mean(axis=0), 5 * ROUNDED)


@np.errstate(all="ignore")
def check(
    path: Location, batches: Iterable[tuple[HostArray, list[Any]]], is_anywhere: bool
) -> None:
    """Given blocks of numbers with their columns of text. A label may be a name, so its row is a
    total only if it sums those above, below or all around. So is a row that dwarfs the others."""
    suspects: dict[int, Floats] = {}
    ends: list[tuple[Any, ...]] = []
    count, runs, lengths, tops = 0, [np.zeros(1)], [0], []
    for block, labels in batches:
        if count >= FIRST_ROWS and not (is_anywhere or suspects):
            return
        values, is_named, is_blank = _finite(block), *np.zeros((2, len(block)), bool)
        texts = [column.cast("large_string").fill_null("") for column in labels]
        ends = [*ends[-1:], (values, *texts)]
        for column in texts:
            is_named |= are_labelled(column)
            is_blank |= pc.equal(column, "").to_numpy(False)
        for start, stop in itertools.pairwise([-1, *np.flatnonzero(is_named), len(values)]):
            runs[-1] = runs[-1] + values[start + 1 : stop].sum(axis=0)
            lengths[-1] += stop - start - 1
            if stop < len(values):
                suspects[count + stop] = values[stop]
                runs.append(np.zeros(1))
                lengths.append(0)
        largest = np.argpartition(np.abs(values), -min(2, len(values)), axis=0)[-2:]
        tops += [(count + at, values[at].copy(), is_blank[at]) for at in np.unique(largest)]
        count += len(values)
    blocks, *columns = zip(*ends, strict=True)
    for column in columns:
        check_last(path, count - 1, pa.concat_arrays(column), np.concatenate(blocks))

    whole = sum(runs, np.zeros(1))
    for at, (row, own) in enumerate(suspects.items()):
        around = [runs[side] for side in (at, at + 1) if lengths[side] > 1]
        if any(_agree(own, total) for total in (whole, *around)):
            raise _total(path, row)
    top = _largest_total(tops, whole, count) if count > 4 else None
    if top is not None and top not in suspects:
        raise _total(path, top)


def _largest_total(tops: list[tuple[int, Floats, bool]], whole: Floats, count: int) -> int | None:
    """Given the largest rows: each one's number, its values, and whether it lacks a label."""
    rows = np.array([own for _, own, _ in tops])
    row, own, lacks_label = tops[at := int(np.bincount(np.abs(rows).argmax(axis=0)).argmax())]
    times = np.abs(own) / np.abs(np.delete(rows, at, axis=0)).max(axis=0, initial=0)
    # Small counts often add up by chance, and so may one column.
    is_telling = _mostly((own % 1 > 0) | (np.abs(own) > 20)) and (len(own) > 1 or row == count - 1)
    dwarfs = _mostly((times > 1.5) & (times != 2))  # a doubling series adds up by itself
    is_rolled_up = lacks_label and _mostly(times > 1) and _agree(ROLLED_UP * own, whole, EXACT)
    return row if is_telling and (is_rolled_up or (dwarfs and _agree(own, whole - own))) else None


def _total(path: Location, row: int) -> BadFile:
    return BadFile(f"row {row:,} of {path} is a total of other rows; delete such rows")


@np.errstate(all="ignore")
def _glimpse(block: HostArray, is_first: bool) -> _Glimpse:
    if not np.isfinite(total := block.sum(axis=0, dtype=FLOAT64)).all():
        total = (block := _finite(block)).sum(axis=0)
    low, high = block.min(axis=0).astype(FLOAT64), block.max(axis=0).astype(FLOAT64)
    first, last = _finite(block[:FIRST_ROWS]) if is_first else None, _finite(block[-LAST_ROWS:])
    return _Glimpse(len(block), total, np.where(high > -low, high, low), last, first)


@np.errstate(all="ignore")
def _signs(blocks: list[_Glimpse]) -> tuple[bool, bool]:
    """Whether there may be a total among the first rows, and whether elsewhere."""
    first, peaks = blocks[0].first, np.array([block.peak for block in blocks])
    assert first is not None
    count, whole = sum(block.rows for block in blocks), sum(block.total for block in blocks)
    peak = np.take_along_axis(peaks, np.abs(peaks).argmax(axis=0)[None], 0)[0]
    last = np.concatenate([block.last for block in blocks[-LAST_ROWS:]])[::-1][:LAST_ROWS]
    above, counts = whole - last.cumsum(axis=0), count - 1 - np.arange(len(last))[:, None]
    # The first subtotal sums the first rows. If it is not among them, it dwarfs them.
    leading = first.cumsum(axis=0)[1:] / 2
    is_early = _agree(first[1:], leading) or _agree(first[0], leading) or _agree(first, whole / 2)
    is_early |= _mostly(np.abs(first) > 4 * np.abs(first).mean(axis=0))
    rest = np.r_[first[:-1], last[1:]]
    low, high = rest.min(axis=0, initial=np.inf), rest.max(axis=0, initial=-np.inf)
    is_anywhere = (
        _agree(peak, whole / 2)
        or _agree(ROLLED_UP * peak, whole, EXACT)
        or _agree(last.reshape(-1, 1), above.reshape(-1, 1))  # in any one column
        or any(_agree(last, statistic) for statistic in (above / counts, counts))
        or _mostly((last[0] < 2 * low - high) | (last[0] > 2 * high - low))  # as a deviation is
        or _mostly(np.abs(peak) / 100 > np.abs(first[1:]).max(axis=0, initial=0))
    )
    return is_early, is_anywhere


def _agree(own: Floats, total: Any, tolerance: float = ROUNDED) -> bool:
    return _mostly(np.abs(own - total) < tolerance * np.abs(own))


def _mostly(flags: HostArray) -> bool:
    """Whether some row has these in most columns. The rest may be rates, which do not add up."""
    return bool(flags.any() and (2 * flags.sum(axis=-1) > flags.shape[-1]).any())


def _finite(block: HostArray) -> Floats:
    """Totals pass over missing values."""
    return np.where(np.isfinite(block), block, 0).astype(FLOAT64, copy=False)
