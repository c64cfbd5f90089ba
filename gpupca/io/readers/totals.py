"""A spreadsheet's rows of totals, which would pass for data."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.base.extras import pa, pc
from gpupca.io.paths import Location
from gpupca.io.readers.cells import PLAIN_NUMBER
from gpupca.io.readers.shard import BadFile
from gpupca.io.readers.table import parsed, respelled

_LAST = re.compile(
    r"((?i:(grand )?totals?|sum|average|mean|median|std|stdev)|All):?"
)  # the last is pandas'
_ANYWHERE = (
    r"(?i)^\s*((grand |sub-?)?totals?\b|sum:?\s*$)|\b(sub-?)?totals?:?\s*$"
    r"|(summe|gesamt|ergebnis|totale|totaal|somme|suma|razem|[合小総总][計计]|итого?|всего):?\s*$"
)
CHECKED_COLUMNS = 8
LAST_ROWS = 16


def check_last(path: Location, row: int, labels: Iterable[str]) -> None:
    """There a label is enough, and the way out is easy."""
    if any(map(_LAST.fullmatch, labels)):
        raise BadFile(
            f"row {row:,} of {path} is labelled as a total; delete it, or if it is data, move it up"
        )


def labelled(column: Any) -> list[int]:
    found: list[int] = pc.indices_nonzero(pc.match_substring_regex(column, _ANYWHERE)).to_pylist()
    return found


def ends_large(last_rows: Sequence[Any], numbers: Sequence[int], mark: Any) -> bool:
    """Whether the last row may be a total, whatever its label."""
    *before, last = np.abs(_values(last_rows, numbers, mark))
    return len(before) > 3 and bool((last / 1.5 > np.max(before, axis=0)).mean() > 0.5)


def check_sums(
    path: Location, batches: Iterable[Any], numbers: Sequence[int], rows: list[int], mark: Any
) -> None:
    """Such a label may be a name. It is a total if it sums the rows above, below or all around."""
    values = _values(batches, numbers, mark)
    rows = sorted(set(rows))
    runs = [values[start + 1 : stop] for start, stop in pairwise([-1, *rows, len(values)])]
    whole = np.concatenate(runs).sum(axis=0)
    for row, around in zip(rows, pairwise(runs), strict=True):
        own = values[row]
        for total in (whole, *(run.sum(axis=0) for run in around if len(run) > 1)):
            if 2 * (np.isclose(own, total, 2e-3, 0) & (own != 0)).sum() > len(own):
                raise BadFile(f"row {row:,} of {path} is a total of other rows; delete such rows")


def _values(batches: Iterable[Any], numbers: Sequence[int], mark: Any) -> Floats:
    def values_of(column: Any) -> Any:
        text = respelled(pc.ascii_trim_whitespace(column.cast(pa.large_string())), mark)
        is_plain = pc.match_substring_regex(text, f"^({PLAIN_NUMBER})$")
        return parsed(pc.if_else(is_plain, text, "0"))

    columns = numbers[-CHECKED_COLUMNS:]
    return np.hstack([[values_of(batch[j]) for j in columns] for batch in batches]).T
