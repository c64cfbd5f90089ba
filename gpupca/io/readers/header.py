"""Which of a CSV file's first rows are titles, which is the header, and where the data begins."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.io.readers import cells

LONG_RUN = 8  # values in order that are too many to be chance


class Record(NamedTuple):
    line: int  # the lines before it
    cells: list[str]


def split_header(records: list[Record], kinds: list[cells.Kind]) -> tuple[list[str], list[Record]]:
    """The header, if there is one, and the data. Titles above them are dropped."""
    wanted = [j for j, kind in enumerate(kinds) if kind in ("number", "vector")]
    width = len(kinds)

    def count(row: list[str], *which: cells.Kind) -> int:
        return sum(j < len(row) and bool(row[j]) and cells.kind_of(row[j]) in which for j in wanted)

    def is_header(row: list[str]) -> bool:
        return len(row) == width and 2 * count(row, "text") > sum(bool(row[j]) for j in wanted)

    def is_named_above(at: int) -> bool:
        above = records[at - 1].cells if at else []
        return count(above, "text") == len(wanted) == len({above[j] for j in wanted})

    full = (at for at, r in enumerate(records) if count(r.cells, "number", "vector") == len(wanted))
    for at in range(min(next(full, len(records)), len(records) - 2), -1, -1):
        row, below = records[at].cells, records[at + 1 :]
        if len(row) == width and not is_named_above(at):
            named = [j for j in wanted if not cells.is_unnamed(row[j])]
            numbered = [j for j in named if cells.kind_of(row[j]) != "text"]  # as in id,0,1,2
            first, others = values(records[at : at + 1], numbered), values(below, numbered)
            if _are_names(first, others, beside_words=numbered != named):
                return row, below
        if len(row) == width - 1 > 1 and kinds[-1] == "blank":  # rows that end with a separator
            row = [*row, ""]
        elif len(row) == width - 1 > 1 and _may_follow_an_index(row, below):
            row = ["", *row]
        if is_header(row):
            return row, below
    titles = itertools.takewhile(lambda r: not count(r.cells, "number", "vector", "blank"), records)
    return [], records[len(list(titles)) :]


def split_at(records: list[Record], lines: int, width: int) -> tuple[list[str], list[Record]]:
    """As `split_header`, when told. The names are the first line that names most columns."""
    heading = [record.cells for record in records if record.line < lines]
    rows = [
        ["", *row] if len(row) == width - 1 > 1 and row is heading[-1] else row for row in heading
    ]
    names = (row for row in rows if len(row) == width < 2 * sum(map(bool, row)) + 1)
    return next(names, []), records[len(heading) :]


def _may_follow_an_index(row: list[str], below: list[Record]) -> bool:
    """R omits the name of its index. But a title or a comment may have as many words by chance."""
    return not row[0].startswith("#") and not (values(below, [0]) % 1).any()


def values(records: list[Record], columns: Sequence[int]) -> Floats:
    """The rows that have a finite number in each of these columns."""
    rows = (
        [float(record.cells[j].replace(",", ".")) for j in columns]
        for record in records
        if all(j < len(record.cells) and cells.NUMBER.fullmatch(record.cells[j]) for j in columns)
    )
    return np.array([row for row in rows if np.isfinite(row).all()], np.float64)


@np.errstate(all="ignore")
def _are_names(first: Floats, below: Floats, beside_words: bool) -> bool:
    """Whether numbers label their columns, as pandas' 0, 1, 2, years or wavelengths do."""
    if first.size < 2 or not below.size:
        return False
    row, steps = first[0], np.diff(first[0])
    if not ((steps > 0).all() or (steps < 0).all()):
        return False
    even, long = _is_even(row), len(row) >= LONG_RUN
    low, high = below.min(), below.max()
    apart = ((row < 2 * low - high) | (row > 2 * high - low)).all()
    if apart and len(below) >= 3 and len(row) >= (3 if even else 4):
        return True
    if not even or (len(row) > 2 and _is_even(below[0])):
        return False
    if abs(steps[0]) != 1 or row[0] % 1:
        return long
    # A ranking or a row of counts can run 1, 2, 3 too, so this takes two signs.
    return sum(map(bool, (row[0] == 0, long, (below % 1).any(), beside_words))) >= 2


def _is_even(row: Floats) -> bool:
    steps = np.diff(row)
    return bool(steps[0] and np.allclose(steps, steps[0], rtol=1e-6, atol=0))
