"""Which of a CSV file's first rows is its header. Where that is in doubt, the user has to say."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.io.paths import Location
from gpupca.io.readers import cells
from gpupca.io.readers.shard import BadFile

OPTION = "--header-lines (header_lines=)"
MANY = 8  # values or rows that are too many to be chance


class Record(NamedTuple):
    lines: range
    cells: list[str]


def find(
    path: Location, records: list[Record], kinds: list[cells.Kind], given: int | None
) -> tuple[list[str], int]:
    """The names, if there are any, and the lines above the data."""
    wanted = [j for j, kind in enumerate(kinds) if kind in ("number", "vector")]
    rows = [_aligned(record.cells, records[at + 1 :], kinds) for at, record in enumerate(records)]
    starts = [record.lines.start for record in records]

    def count(at: int, *which: cells.Kind) -> int:
        own = (rows[at][j] for j in wanted if j < len(rows[at]))
        return sum(cells.kind_of(cell) in which for cell in own if cell)

    def is_full(at: int) -> bool:
        """Unlike a title, and but for an index."""
        row, index = rows[at], rows[at][:2].count("") * (not rows[at][0])
        return len(row) == len(kinds) and 2 * sum(map(bool, row)) > len(row) - index

    def check(is_in_doubt: object, at: int) -> None:
        if is_in_doubt:
            raise BadFile(
                f"line {starts[at] + 1} of {path} may be a header, a part of one, or data: "
                f"{' '.join(rows[at])[:60]!r}; say how many lines lie above the data with {OPTION}"
            )

    if given is not None:
        return next(
            (rows[a] for a in range(len(rows)) if starts[a] < given and is_full(a)), []
        ), given
    top = next((a for a in range(len(rows)) if count(a, "number", "vector") == len(wanted)), None)
    worded = (a for a in range(len(rows))[:top] if count(a, "text") > count(a, "number", "blank"))
    if named := list(filter(is_full, worded)):
        *rivals, at = named
        names = [rows[at][j] for j in wanted]
        # Names above units; data above a row of n.d.; groups; or a row with both marks and values.
        check(any(starts[at] - starts[a] == at - a and rows[a][0][:1] != "#" for a in rivals), at)
        check(any(count(a, "number") > 1 > count(a, "text") for a in range(at)), at)
        check(2 * len(set(names)) <= len(names) or (_values([names], None) % 1 > 0).any(), at)
        below = rows[at + 1 :]
        if len(below) > MANY and wanted[1:] and not (_values(below[:1], wanted) % 1).any():
            check(_is_whole_alone(_values(below, wanted), len(set(names)) < len(names)), at + 1)
        return rows[at], records[at].lines.stop

    at = next(a for a in range(len(rows)) if count(a, "number", "vector", "blank") or a == top)
    numbered = [j for j in wanted if len(rows[at]) > j and cells.NUMBER.fullmatch(rows[at][j])]
    if len(values := _values(rows[at:], numbered)) > 1 and numbered:
        first, steps = values[0], np.diff(values)
        # As pandas numbers its columns, or years.
        is_run = len(first) > 1 and (first[0] == 0 or 1800 < first[0] < 2100)
        is_run &= (steps[0] == 1).all() and not (steps == 1).all()
        is_whole = _is_whole_alone(values, at > 0)
        has_words = len(first) > 1 and (count(at, "text") or not rows[at][0])  # as in id,0,1,2
        if (is_run and (is_whole or len(first) >= MANY)) or (has_words and (is_run or is_whole)):
            return rows[at], records[at].lines.stop
        is_odd = values[1:].size >= MANY and len(values) > 3 and (is_whole or _is_apart(values))
        # Round numbers that follow a label are likelier a header than rising by chance.
        is_odd |= _is_a_scale(values, wanted[0] > 0 and (first == first.round(2)).all())
        check(is_odd or (is_run and max(values[1:].shape) > 2), at)
    return [], starts[at] if at else 0


def may_name_columns(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first of these rows of numbers is unlike the rest."""
    values = _values(rows, None)
    return len(rows) > 3 and (
        _is_whole_alone(values, False) or _is_a_scale(values, values.shape[1] >= MANY)
    )


def _aligned(row: list[str], below: list[Record], kinds: list[cells.Kind]) -> list[str]:
    """A header may lack the rows' last separator, or, as R's does, a name for their index."""
    if not len(row) == len(kinds) - 1 > 1 or any(map(cells.NUMBER.fullmatch, row)):
        return row
    if kinds[-1] == "blank":
        return [*row, ""]
    labels = {r.cells[0] for r in below if kinds[0] != "number" or r.cells[0].isdecimal()}
    return ["", *row] if len(labels) == len(below) and not row[0].startswith("#") else row


def _values(rows: Sequence[Sequence[str]], columns: Sequence[int] | None) -> Floats:
    """With NaN for any cell that is no finite number."""

    def value(row: Sequence[str], j: int) -> float:
        is_number = j < len(row) and cells.NUMBER.fullmatch(row[j])
        return float(row[j].replace(",", ".")) if is_number else np.nan

    found = np.array([[value(row, j) for j in columns or range(len(rows[0]))] for row in rows])
    return np.where(abs(found) < 1e150, found, np.nan)


def _is_whole_alone(rows: Floats, may_repeat: bool) -> bool:
    """Whether the first is whole numbers that differ, as names do, and the rest have fractions."""
    differs = len(set(rows[0])) >= (min(2, len(rows[0])) if may_repeat else len(rows[0]))
    return bool(
        differs
        and not (rows[0] % 1).any()
        and (rows[1:] % 1).any(axis=1).all()
        and (rows % 1 > 0).any()
    )


def _is_apart(rows: Floats) -> bool:
    """Whether the first lies far from the others, or is alone in being in order."""
    axis = 0 if len(rows) > MANY else None
    low, high = np.fmin.reduce(rows[1:], axis), np.fmax.reduce(rows[1:], axis)
    is_far = ((rows[0] < 2 * low - high) | (rows[0] > 2 * high - low)).mean() > 0.5
    is_sorted = abs(np.sign(np.diff(rows)).sum(axis=1)) == max(rows.shape[1], MANY) - 1
    return bool(is_far or is_sorted[0] > is_sorted[1:].any())


def _is_a_scale(rows: Floats, may_be_uneven: bool) -> bool:
    """Whether the first rises as few others do, like years or doses."""
    rises = ((steps := np.diff(rows)) > 0).all(axis=1)
    is_even = rises & (steps == steps[:, :1]).all(axis=1)
    signs = np.array([is_even, rises & may_be_uneven])
    return min(rows.shape) > 3 and any(own[0] and own[1:].mean() < 0.25 for own in signs)
