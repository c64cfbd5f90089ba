"""A shortlist from the codes, put in order by the original vectors."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.ranges import first_true, slices
from gpupca.compression.layouts import Layout, Metric
from gpupca.compression.maps import squared_errors
from gpupca.gather.preparation import directions
from gpupca.inputs import Columns, Needs, Rows

PAIR_VALUES = 1 << 21
QUERY_ROWS = 1 << 14  # whose shortlists are read together
WATCHED_HITS, MOST_SUSPECTS = 3, 8


def shortlist_size(k: int) -> int:
    return max(100, 4 * k)


def checked(given: Any, layout: Layout, n: int) -> Rows:
    """The originals of n codes."""
    originals = inputs.as_rows(given).suited(Needs(needs_length=layout.metric == "cosine"))
    if not originals.is_steady:
        raise TypeError("rerank must be an array or gpupca.open(...), whose rows can be picked")
    count, width = originals.counted().shape
    Columns(len(layout.origin)).join(Columns(width), "the codec", "rerank")
    if count != n:
        raise ValueError(
            f"rerank has {count:,} rows, but there are {n:,} codes; give every row that was "
            "encoded, in that order, with any that were removed or replaced since"
        )
    return originals


@np.errstate(all="ignore")
def reranked(
    originals: Rows,
    layout: Layout,
    queries: Floats,
    rough_scores: Floats,
    shortlist: HostArray,
    k: int,
    codes_at: Callable[[HostArray], HostArray],
) -> tuple[Floats, HostArray]:
    """Exact scores and rows. Each row that is needed is read once, and no others are kept."""
    picked = originals.picked(np.unique(shortlist))
    scores = exact_scores(picked, layout.metric, queries, shortlist)
    # A first hit seldom falls to the second half of its list, unless the rows are not the codes'.
    falls = rough_scores[:, shortlist.shape[1] // 2, None] - scores[:, :WATCHED_HITS]
    falls = (-falls if layout.metric == "l2" else falls).ravel()
    worst = np.argsort(-falls)[:MOST_SUSPECTS]
    if len(suspects := np.unique(shortlist[:, :WATCHED_HITS].ravel()[worst[falls[worst] > 0]])):
        _check_rows_match(originals, layout, suspects, codes_at(suspects))
    return best_of(scores, shortlist, layout, k)


def best_of(scores: Floats, rows: HostArray, layout: Layout, k: int) -> tuple[Floats, HostArray]:
    best = np.lexsort((rows, scores if layout.metric == "l2" else -scores))[:, :k]
    return np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)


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
    blocks = [block for _, block in originals.picked(numbers)]
    rows = as_encoded(np.concatenate(blocks), layout.metric)
    bar = 2 * squared_errors(layout, rows) + 1e-4 * np.vecdot(rows, rows)
    if (bad := first_true(squared_errors(layout, rows, codes) > bar)) is not None:
        raise ValueError(
            f"row {numbers[bad]:,} of rerank is not the row that code {numbers[bad]:,} was made "
            "from; give the same rows, with their files in the same order"
        )
