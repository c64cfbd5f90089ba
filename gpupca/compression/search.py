"""The nearest codes to each query."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import FLOAT32, FLOAT64, Array, DType, Floats, result_dtype
from gpupca.base.ranges import slices
from gpupca.compression import kernels, rerank, scan, unit_rows
from gpupca.compression.kernels import compiled
from gpupca.compression.layouts import Layout
from gpupca.compression.maps import check_bytes
from gpupca.inputs import ALL, Matrix, Source, adapt, result_like

SPARE_HITS = 32  # for float64 queries: rows whose scores float32 cannot tell apart


def search(
    layout: Layout,
    queries: Matrix,
    codes: Matrix | Source,
    k: int,
    device: str,
    originals: Any = None,
    allowed: Any = None,
) -> tuple[Any, Any]:
    """Scores and indices, in the kind and on the device of `queries`."""
    count, n, dtype = queries.shape[0], codes.shape[0] or 0, result_dtype(queries.dtype)
    mask = None if allowed is None else _mask(allowed, n)
    available = n if mask is None else int(np.count_nonzero(mask))
    k = min(k, available)
    wanted = k if originals is None else min(rerank.shortlist_size(k), available)
    scores = result_like(queries, (count, k), dtype)
    indices = result_like(queries, (count, k), np.dtype(np.int64))
    placed = codes if isinstance(codes, Matrix) and codes.gpu is not None else queries
    backend = dispatch.for_applying(device, placed, count * n * queries.shape[1])
    for span in slices(count if k else 0, scan.QUERY_ROWS):
        points = _points(layout, queries.section(span))
        with backend.scope(placed):
            nearest = partial(_nearest, layout, backend, points, codes, mask, wanted, dtype)
            costs, found = backend.shrinking(nearest)
        with np.errstate(all="ignore"):
            values = layout.scores(points, costs)
            if originals is not None and np.isfinite(values).all():
                values, found = rerank.reranked(originals, layout.metric, points, found, k)
            values = values.astype(dtype)
        if not np.isfinite(values).all():
            raise ValueError(f"the scores overflow {dtype}; pass float64 queries")
        scores.write(span, values)
        indices.write(span, found)
    return scores.result(), indices.result()


def _mask(allowed: Any, n: int) -> Array:
    mask = adapt(allowed)
    if mask.dtype != np.bool_ or mask.shape != (n,):
        raise ValueError(
            f"allowed must hold True or False for each of the {n:,} codes, not {mask.dtype} of "
            f"shape {mask.shape}"
        )
    return mask.host(ALL)


def _points(layout: Layout, queries: Matrix) -> Floats:
    if layout.metric == "cosine":
        queries = unit_rows.unit_rows(queries)
    points: Floats = queries.host(ALL).astype(np.float64)
    if not np.isfinite(points).all():
        raise inputs.explain_sums(queries, None)
    return points


def _nearest(
    layout: Layout,
    backend: Backend,
    points: Floats,
    codes: Matrix | Source,
    mask: Array,
    k: int,
    dtype: DType,
    shrink: int,
) -> tuple[Array, Array]:
    # Beyond this, squares would leave float32's range.
    is_tame = 1e-15 < layout.spreads[layout.rest].max(initial=0) < 1e15
    is_tame &= dtype == FLOAT32 or bool(np.all(_is_moderate(np.abs(points).max(axis=1))))
    best = scan.Best(backend, k)
    if is_tame and backend is CPU and compiled.can_scan(layout.unpacking, layout.size):
        for first, batch, own in _numbered(codes, mask):
            costs, rows = _scanned(layout, backend, points, batch, own, k, dtype)
            best.add(costs, rows + first)
        return best.in_order()

    # ‖c‖² − 2q·c cancels, in float32, for rows that are near each other and far from the mean.
    working = dtype if is_tame and layout.metric != "l2" else FLOAT64
    score = layout.costs(backend, points, working)
    block_rows = scan.block_rows(backend, len(points), len(layout.axes)) // shrink
    for first, batch, own in _numbered(codes, mask):
        for span in slices(batch.shape[0], block_rows):
            costs = score(backend.fetch(batch, span))
            if own is not None:
                costs += backend.to_device(np.where(own[span], 0, np.inf).astype(working))
            best.add(costs, first + span.start)
    return best.in_order()


def _numbered(codes: Matrix | Source, mask: Array) -> Iterator[tuple[int, Matrix, Array]]:
    """Each batch that has rows, with the number of its first, and its part of the mask."""
    first = 0
    for batch in inputs.batches(codes):
        check_bytes(batch.dtype)
        if count := batch.shape[0]:
            yield first, batch, None if mask is None else mask[first : first + count]
        first += count


def _is_moderate(sizes: Floats) -> Array:
    return (sizes == 0) | ((sizes > 1e-15) & (sizes < 1e15))


def _scanned(
    layout: Layout,
    backend: Backend,
    points: Floats,
    codes: Matrix,
    mask: Array,
    k: int,
    dtype: DType,
) -> tuple[Floats, Array]:
    """Costs as `scan.Costs` gives them. The scan is in float32, so float64 queries score a longer
    list again."""
    reduced, is_l2 = layout.along_axes(points), layout.metric == "l2"
    wanted = min(k if dtype == FLOAT32 else 2 * k + SPARE_HITS, codes.shape[0])
    found, rows = compiled.nearest(layout.unpacking, reduced, is_l2, codes, mask, wanted)
    costs = found.astype(np.float64)
    if dtype == FLOAT64:
        unpack = kernels.unpacker(backend, layout.unpacking, FLOAT64)
        for query, own_costs, own_rows in zip(reduced, costs, rows, strict=True):
            numbers, places = np.unique(own_rows, return_inverse=True)
            block = np.concatenate([part for _, part in inputs.picked_rows(codes, numbers)])
            near = unpack(block)[places]
            exact = np.vecdot(near - query, near - query) if is_l2 else -np.vecdot(near, query)
            np.copyto(own_costs, exact, where=np.isfinite(own_costs))
    order = np.lexsort((rows, costs))[:, :k]  # so that equal costs go by row
    costs, rows = np.take_along_axis(costs, order, 1), np.take_along_axis(rows, order, 1)
    return costs - np.vecdot(reduced, reduced)[:, None] if is_l2 else costs, rows
