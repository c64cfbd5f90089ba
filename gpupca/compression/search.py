"""The nearest codes to each query."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import FLOAT32, FLOAT64, Array, DType, Floats, HostArray, result_dtype
from gpupca.base.ranges import slices
from gpupca.compression import rerank, scan
from gpupca.compression.kernels import segment
from gpupca.compression.kernels.codebook import Codebook
from gpupca.compression.layouts import Layout
from gpupca.compression.maps import check_bytes, decoded_exactly
from gpupca.gather.preparation import COSINE
from gpupca.inputs import ALL, Matrix, Rows, adapt, result_like

SPARE_HITS = 32  # rows whose scores float32 cannot tell apart
FEW_QUERIES = 16  # for these, a rough segment is enough
MANY_QUERIES = 128  # these repay the decoding of every code


def search(
    layout: Layout,
    queries: Matrix,
    codes: Matrix | Rows,
    k: int,
    device: str,
    originals: Any = None,
    allowed: Any = None,
) -> tuple[Any, Any]:
    """Scores and indices, in the kind and on the device of `queries`."""
    count, n, dtype = queries.shape[0], codes.shape[0] or 0, result_dtype(queries.dtype)
    mask = None if allowed is None else _mask(allowed, n)
    available = _available(codes, mask)
    k = min(k, available)
    wanted = k if originals is None else min(rerank.shortlist_size(k), available)
    scores = result_like(queries, (count, k), dtype)
    indices = result_like(queries, (count, k), np.dtype(np.int64))
    placed = codes if isinstance(codes, Matrix) and codes.gpu is not None else queries
    backend = dispatch.for_applying(device, placed, count * n * queries.shape[1])
    # A shortlist needs no float64, and is re-ranked whole so that a file is read once.
    accuracy, step = (dtype, scan.QUERY_ROWS) if originals is None else (FLOAT32, rerank.QUERY_ROWS)
    for span in slices(count if k else 0, step):
        points = points_of(layout, queries.section(span))
        with backend.scope(placed):
            found = [
                nearest(layout, backend, points[part], codes, mask, wanted, accuracy)
                for part in slices(len(points), scan.QUERY_ROWS)
            ]
        values, rows = map(np.concatenate, zip(*found, strict=True))
        if originals is not None:
            take = partial(_codes_at, codes)
            values, rows = rerank.reranked(originals, layout, points, values, rows, k, take)
        scores.write(span, narrowed(values, dtype))
        indices.write(span, rows)
    return scores.result(), indices.result()


@np.errstate(all="ignore")
def narrowed(scores: Floats, dtype: DType) -> HostArray:
    scores = scores.astype(dtype)
    if not np.isfinite(scores).all():
        raise ValueError(f"the scores overflow {dtype}; pass float64 queries")
    return scores


def _mask(allowed: Any, n: int) -> Array:
    mask = adapt(allowed)
    if mask.dtype != np.bool_ or mask.shape != (n,):
        raise ValueError(
            f"allowed must hold True or False for each of the {n:,} codes, not {mask.dtype} of "
            f"shape {mask.shape}"
        )
    return np.ascontiguousarray(mask.host(ALL))


def points_of(layout: Layout, queries: Matrix) -> Floats:
    if layout.metric == "cosine":
        queries = COSINE.of_batch(queries)
    points: Floats = queries.host(ALL).astype(np.float64, order="C")
    if not np.isfinite(points).all():
        raise inputs.explain_sums(queries)
    return points


@np.errstate(all="ignore")
def nearest(
    layout: Layout,
    backend: Backend,
    points: Floats,
    codes: Matrix | Rows,
    mask: Array,
    k: int,
    accuracy: DType,
) -> tuple[Floats, HostArray]:
    """Scores and rows, on the host. There must be k rows to find. It belongs in a scope."""
    book = layout.codebook() if backend is CPU and suits_tables(layout, len(points)) else None
    if book and (found := _by_tables(layout, book, points, codes, mask, k, accuracy)):
        return found
    sizes = np.abs(points).max(axis=1)
    fits_float32 = layout.fits_float32 and np.all((sizes == 0) | ((sizes > 1e-15) & (sizes < 1e15)))
    # ‖c‖² − 2q·c cancels, in float32, for rows that are near each other and far from the mean.
    working = accuracy if fits_float32 and layout.metric != "l2" else FLOAT64

    wanted = min(k + SPARE_HITS, _available(codes, mask)) if backend is CPU else k

    def by_products(shrink: int) -> tuple[Array, Array]:
        best, score = scan.Best(backend, wanted), layout.costs(backend, points, working)
        for first, batch, span in _blocks(codes, scan.block_rows(backend, *points.shape) // shrink):
            costs = score(backend.fetch(batch, span))
            if mask is not None:
                own = mask[first : first + span.stop - span.start]
                costs += backend.to_device(np.where(own, 0, np.inf).astype(working))
            best.add(costs, first)
        return best.in_order()

    costs, rows = backend.shrinking(by_products)
    scores = layout.scores(points, costs)
    if backend is not CPU:
        return scores, rows
    return rerank.best_of(_tied(scores, rows, codes), rows, layout, k)


def suits_tables(layout: Layout, queries: int) -> bool:
    """A table has 16 entries, so it bounds a field of over 4 bits loosely. With many such fields,
    each query would decode most of the rows for itself."""
    return queries < MANY_QUERIES or bool(np.mean(layout.bits[layout.rest] > 4) < 1 / 4)


def _tied(scores: Floats, rows: HostArray, codes: Matrix | Rows) -> Floats:
    """Equal codes get one score. BLAS rounds a row by where it falls in a tile."""
    numbers, places = np.unique(rows, return_inverse=True)
    found = np.ascontiguousarray(_codes_at(codes, numbers))
    kinds = np.unique(found.view(f"V{found.shape[1]}"), return_inverse=True)[1].ravel()[places]
    kinds = kinds.reshape(rows.shape) + len(numbers) * np.arange(len(rows))[:, None]
    _, first, same = np.unique(kinds, return_index=True, return_inverse=True)
    return np.asarray(scores.ravel()[first][same].reshape(rows.shape))


def _available(codes: Matrix | Rows, mask: Array) -> int:
    return (codes.shape[0] or 0) if mask is None else int(np.count_nonzero(mask))


def _by_tables(
    layout: Layout,
    book: Codebook,
    points: Floats,
    codes: Matrix | Rows,
    mask: Array,
    k: int,
    accuracy: DType,
) -> tuple[Floats, HostArray] | None:
    """The scan is in float32, so for float64 a longer list is scored again."""
    wanted = k if accuracy == FLOAT32 else min(2 * k + SPARE_HITS, _available(codes, mask))
    hits, is_rough = segment.Hits(points, wanted), len(points) <= FEW_QUERIES
    for first, batch, span in _blocks(codes, segment.WINDOW_BYTES // layout.size):
        if not hits.scan(book, [segment.prepare(book, batch.host(span), first, is_rough)], mask):
            return None
    scores, rows = hits.in_order(layout.metric == "l2")
    if accuracy == FLOAT32:
        return scores, rows
    picked = inputs.as_rows(codes).picked(np.unique(rows))
    decoded = (
        (numbers[span], decoded_exactly(layout, block[span]))
        for numbers, block in picked
        for span in slices(len(block), rerank.PAIR_VALUES // points.shape[1])
    )
    scores = rerank.exact_scores(decoded, layout.metric, points, rows)
    return rerank.best_of(_tied(scores, rows, codes), rows, layout, k)


def _blocks(codes: Matrix | Rows, size: int) -> Iterator[tuple[int, Matrix, slice]]:
    """Each span of each batch, with the number of its first row."""
    first = 0
    for batch in inputs.as_rows(codes).batches():
        check_bytes(batch.dtype)
        yield from ((first + span.start, batch, span) for span in slices(batch.shape[0], size))
        first += batch.shape[0]


def _codes_at(codes: Matrix | Rows, numbers: HostArray) -> HostArray:
    return np.concatenate([block for _, block in inputs.as_rows(codes).picked(numbers)])
