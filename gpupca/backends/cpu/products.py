"""V Σ wᵢ (xᵢ−μ)(xᵢ−μ)ᵀ straight from the rows, for vectors as the rows of V."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpupca.backends.cpu import sparse, threads
from gpupca.base.dtypes import FLOAT32, Floats, HostArray, result_dtype
from gpupca.base.ranges import ceil_div, slices
from gpupca.inputs import Matrix
from gpupca.native import kernels

WIDTH = 8  # as in c/types.h
BLOCK_VALUES = 1 << 20


def of_sparse(pieces: list[sparse.Piece], mean: Floats, vectors: Floats) -> Floats:
    """`mean` is that of the pieces as they are, after their shift."""
    workers = sparse.workers_for(sum(piece.rows.nnz for piece in pieces))

    def by_scipy(piece: sparse.Piece) -> Floats:
        scores = (piece.rows @ vectors.T - vectors @ mean) * piece.weights[:, None]
        return np.asarray((piece.rows.T @ scores).T - np.outer(scores.sum(axis=0), mean))

    def add(piece: sparse.Piece, *sums: Floats) -> None:
        arrays = sparse.arrays_of(piece.rows)
        kernels.extension.sparse_product(kernels.chosen(), *arrays, piece.weights, *sums)

    if kernels.is_compiled():
        return _by_kernel(add, pieces, workers, mean, vectors)
    return sum(threads.ordered(by_scipy, pieces, workers), np.zeros_like(vectors))


def suits_dense(vectors: Floats) -> bool:
    """With more vectors, BLAS makes up for its copies of the rows."""
    return len(vectors) <= WIDTH and kernels.is_compiled()


def of_dense(rows: Matrix, weights: Floats, shift: Floats, mean: Floats, vectors: Floats) -> Floats:
    """`mean` is that of the rows less `shift`."""
    n, d = rows.shape

    def add(span: slice, *sums: Floats) -> None:
        block = np.require(rows.host(span), result_dtype(rows.dtype), ["C", "A"])
        given = block, block.itemsize, shift, weights[span]
        kernels.extension.dense_product(kernels.chosen(), *given, *sums)

    spans = list(slices(n, 32 * max(1, BLOCK_VALUES // (128 * d))))
    return _by_kernel(add, spans, threads.available(rows), mean, vectors)


def in_float32(rows: HostArray, mean: Floats, vectors: Floats) -> Floats:
    """Of unweighted, C-ordered float32 rows. The others are in float64."""
    (n, d), shift, result = rows.shape, mean.astype(FLOAT32), np.empty_like(vectors)
    spans = list(slices(n, ceil_div(n, threads.available())))

    def add(given: HostArray, outs: HostArray, at: int) -> None:
        kernels.extension.narrow_product(kernels.chosen(), rows[spans[at]], shift, given, outs[at])

    for group in slices(len(vectors), WIDTH):
        count, sums = group.stop - group.start, np.zeros((1 + len(spans), WIDTH, d), FLOAT32)
        sums[0, :count] = vectors[group]
        threads.run_each(partial(add, sums[0], sums[1:]), range(len(spans)))
        result[group] = sums[1:, :count].sum(axis=0, dtype=np.float64)
    result -= np.outer(n * (vectors @ (mean - shift)), mean - shift)
    return result


def _by_kernel(
    add: Callable[..., None], parts: Sequence[Any], workers: int, mean: Floats, vectors: Floats
) -> Floats:
    """Each thread has every so manyth part, and sums of its own."""
    d, workers, result = len(mean), min(workers, len(parts)), np.empty_like(vectors)
    for group in slices(len(vectors), WIDTH):
        count, given, centre = group.stop - group.start, _lines(d), np.zeros(WIDTH)
        given[:, :count], centre[:count] = vectors[group].T, np.vecdot(vectors[group], mean)
        outs, totals = [_lines(d) for _ in range(workers)], [_lines(1)[0] for _ in range(workers)]
        threads.run_workers(
            partial(_add_part, add, given, centre),
            list(zip(outs, totals, strict=True)),
            [parts[worker::workers] for worker in range(workers)],
        )
        for out in outs[1:]:
            outs[0] += out
        result[group] = outs[0].T[:count] - np.outer(np.sum(totals, axis=0)[:count], mean)
    return result


def _add_part(
    add: Callable[..., None], given: Floats, centre: Floats, sums: tuple[Floats, Floats], part: Any
) -> None:
    add(part, given, centre, *sums)


def _lines(d: int) -> Floats:
    """Zeros of shape (d, WIDTH), with each row in one cache line."""
    room = np.zeros((d + 1) * WIDTH)
    start = -room.ctypes.data // 8 % WIDTH
    return room[start : start + d * WIDTH].reshape(d, WIDTH)
