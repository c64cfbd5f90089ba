"""A shortlist from the codes, put in order by the original vectors."""

from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.ranges import first_true, slices
from gpupca.compression.layouts import Metric
from gpupca.inputs import Columns

PAIR_VALUES = 1 << 21


def shortlist_size(k: int) -> int:
    return max(100, 4 * k)


def check(originals: Any, columns: Columns, n: int) -> None:
    if not isinstance(originals, inputs.Matrix | inputs.Source):
        raise TypeError("rerank must be an array or gpupca.open(...), whose rows can be picked")
    columns.join(Columns(originals.shape[1]), "the codec", "rerank")
    count = originals.shape[0]
    if count is None:
        count = sum(batch.shape[0] for batch in inputs.batches(originals))
    if count != n:
        raise ValueError(f"rerank has {count:,} rows, but there are {n:,} codes; they must match")


def reranked(
    originals: Any, metric: Metric, queries: Floats, shortlist: HostArray, k: int
) -> tuple[Floats, HostArray]:
    """Exact scores and rows. Each row that is needed is read once, and no others are kept."""
    order = np.argsort(shortlist, axis=None)
    rows, scores = shortlist.ravel()[order], np.empty(shortlist.shape)
    for numbers, block in inputs.picked_rows(originals, np.unique(rows)):
        block = block.astype(np.float64)
        if metric == "cosine":
            with np.errstate(all="ignore"):
                block /= np.abs(block).max(axis=1, keepdims=True)
                block /= np.linalg.norm(block, axis=1, keepdims=True)
        if (bad := first_true(~np.isfinite(block).all(axis=1))) is not None:
            raise ValueError(f"row {numbers[bad]:,} of rerank is not one that could be encoded")
        start, stop = np.searchsorted(rows, [numbers[0], numbers[-1] + 1])
        for span in slices(stop, PAIR_VALUES // block.shape[1], start):
            own = block[np.searchsorted(numbers, rows[span])]
            asked = queries[order[span] // shortlist.shape[1]]
            if metric == "l2":
                own = asked = own - asked
            scores.flat[order[span]] = np.vecdot(own, asked)
    best = np.lexsort((shortlist, scores if metric == "l2" else -scores))[:, :k]
    return np.take_along_axis(scores, best, 1), np.take_along_axis(shortlist, best, 1)
