"""A shortlist from the codes, put in order by the original vectors."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.ranges import first_true, slices
from gpupca.compression.layouts import Layout, Metric
from gpupca.compression.maps import squared_errors
from gpupca.gather.preparation import directions
from gpupca.inputs import Matrix, Rows

PAIR_VALUES = 1 << 21
SHORTLIST, QUERY_ROWS = 100, 1 << 14
WATCHED_HITS, MOST_SUSPECTS = 3, 8


class Rescoring(NamedTuple):
    shortlist: int  # or 4k, if that is more
    scores: Callable[[Floats, Floats, HostArray], Floats]  # from queries, rough scores and rows
    share: float = 1  # of the default margin; the last of a shortlist need not all be found


def by_originals(originals: Rows, layout: Layout, codes: Matrix | Rows) -> Rescoring:
    """Each row that is needed is read once, and no others are kept."""

    @np.errstate(all="ignore")
    def scores_of(queries: Floats, rough: Floats, rows: HostArray) -> Floats:
        scores = exact_scores(originals.picked(np.unique(rows)), layout.metric, queries, rows)
        # A first hit seldom falls to the second half of its list, if the rows are the codes'.
        falls = rough[:, rows.shape[1] // 2, None] - scores[:, :WATCHED_HITS]
        falls = (-falls if layout.metric == "l2" else falls).ravel()
        worst = np.argsort(-falls)[:MOST_SUSPECTS]
        if len(suspects := np.unique(rows[:, :WATCHED_HITS].ravel()[worst[falls[worst] > 0]])):
            _check_rows_match(originals, layout, suspects, rows_at(codes, suspects))
        return scores

    return Rescoring(SHORTLIST, scores_of)


def rows_at(rows: Matrix | Rows, numbers: HostArray) -> HostArray:
    return np.concatenate([block for _, block in inputs.as_rows(rows).picked(numbers)])


def exact_scores(
    picked: Iterable[tuple[HostArray, HostArray]],
    metric: Metric,
    queries: Floats,
    shortlist: HostArray,
) -> Floats:
    """`picked` is as `Rows.picked` gives the rows of the shortlist."""
    order = np.argsort(shortlist, axis=None)
    rows, scores = shortlist.ravel()[order], np.empty(shortlist.shape)
    for numbers, block in picked:
        block = as_encoded(block, metric)
        if (bad := first_true(~np.isfinite(block).all(axis=1))) is not None:
            raise ValueError(f"row {numbers[bad]:,} of rerank is not one that could be encoded")
        start, stop = np.searchsorted(rows, [numbers[0], numbers[-1] + 1])
        for span in slices(stop, PAIR_VALUES // block.shape[1], start):
            own = block[np.searchsorted(numbers, rows[span])]
            asked = queries[order[span] // shortlist.shape[1]]
            if metric == "l2":
                own = asked = own - asked
            scores.flat[order[span]] = np.vecdot(own, asked)
    return scores


@np.errstate(all="ignore")
def as_encoded(rows: HostArray, metric: Metric) -> Floats:
    """In float64, and for cosine of length 1."""
    rows = rows.astype(np.float64)
    return directions(CPU, rows) if metric == "cosine" else rows


def _check_rows_match(
    originals: Rows, layout: Layout, numbers: HostArray, codes: HostArray
) -> None:
    """A row is about as near to its stored code as to the one that it would get now, even if it
    has been rounded to float16 since."""
    rows = as_encoded(rows_at(originals, numbers), layout.metric)
    bar = 2 * squared_errors(layout, rows) + 1e-4 * np.vecdot(rows, rows)
    if (bad := first_true(squared_errors(layout, rows, codes) > bar)) is not None:
        raise ValueError(
            f"row {numbers[bad]:,} of rerank is not the row that code {numbers[bad]:,} was made "
            "from; give the same rows, with their files in the same order"
        )
