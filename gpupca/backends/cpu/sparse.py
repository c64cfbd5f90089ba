"""Sums and products of sparse rows, which cost by the non-zeros. All are in float64.

Centring would fill the rows in, so the mean is taken off the products afterwards. That cancels
digits by a factor of 1 + μ²/σ², at most 2 in a column that is at least half zeros. The other
columns are shifted first; that at most doubles their entries.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.ranges import slices
from gpupca.inputs import ALL, Matrix
from gpupca.native import kernels
from gpupca.sums import Sums, add_outer

Sparse: TypeAlias = Any  # SciPy's CSR

PIECE_ENTRIES = 1 << 21
PANEL_VALUES = 1 << 22  # of the d × d result, for one of SciPy's products or for mirroring
SCIPY_ROWS = 4096  # a longer float64 sum of repeated values drifts past 1e-12
MIN_WORKER_ENTRIES = 1 << 16
CALLS_A_WORKER = 16  # so that Ctrl-C is not kept waiting


class Piece(NamedTuple):
    rows: Sparse  # shifted
    weights: Floats


def pieces(matrix: Matrix, weights: Floats, shift: Floats) -> Iterator[Piece]:
    """Ranges of rows less `shift`, in the form that the kernels take: views, where they can be."""
    import scipy.sparse

    rows, (n, d) = matrix.data, matrix.shape
    costs = rows.indptr + np.arange(n + 1) * (1 + np.count_nonzero(shift))
    first = 0
    while first < n:
        stop = max(first + 1, np.searchsorted(costs, costs[first] + PIECE_ENTRIES, "right") - 1)
        entries = slice(rows.indptr[first], rows.indptr[stop])
        # Its constructor would copy views of a much larger array.
        piece = scipy.sparse.csr_array((stop - first, d))
        piece.indptr = (rows.indptr[first : stop + 1] - entries.start).astype(np.int32)
        piece.indices = np.ascontiguousarray(rows.indices[entries], np.int32)
        piece.data = rows.data[entries]
        if not piece.has_canonical_format:
            piece = piece.copy()  # the caller's is never changed
            piece.sum_duplicates()
        piece.data = np.ascontiguousarray(piece.data, np.float64)
        yield Piece(shifted(piece, shift), weights[first:stop])
        first = stop


def shifted(rows: Sparse, shift: Floats) -> Sparse:
    import scipy.sparse

    columns, n = np.flatnonzero(shift).astype(np.int32), rows.shape[0]
    if not len(columns):
        return rows
    starts = np.arange(n + 1, dtype=np.int32) * np.int32(len(columns))
    parts = np.tile(shift[columns], n), np.tile(columns, n), starts
    return rows - scipy.sparse.csr_array(parts, shape=rows.shape)


def host_weights(weights: Matrix | None, n: int) -> Floats:
    """A negative one becomes NaN, so that it shows in the sums."""
    if weights is None:
        return np.ones(n)
    values = weights.host(ALL).astype(np.float64)
    return np.where(values >= 0, values, np.nan)


def row_sums(matrix: Matrix, given: Matrix | None, *, diagonal_only: bool = False) -> Sums:
    n, d = matrix.shape
    weights = host_weights(given, n)
    weight, shift = weights.sum(), _means_of_dense_columns(matrix, weights)
    totals, scatter = np.zeros(d), np.zeros(d if diagonal_only else (d, d))
    for rows, own_weights in pieces(matrix, weights, shift):
        roots = np.sqrt(own_weights)
        if given is not None:
            rows.data = rows.data * roots.repeat(np.diff(rows.indptr))
        columns = rows.tocsc()
        totals += _column_totals(columns, columns.data * roots[columns.indices])
        if diagonal_only:
            scatter += _column_totals(columns, columns.data**2)
        else:
            _add_lower_triangle(scatter, rows, columns)
    if not diagonal_only:
        _mirror(scatter)
    offset = totals / (weight or 1.0)
    add_outer(scatter, offset * np.sqrt(weight), -1)
    return Sums(n, weight, shift, offset, scatter)


def project(rows: Sparse, mean: Floats, matrix: Floats, foldable: bool) -> Floats:
    """(rows − mean) @ matrix."""
    if rows.dtype == np.bool_:  # a True that is given twice is still 1
        rows = rows.copy()
        rows.sum_duplicates()
    rows, shift = rows.astype(np.float64), np.zeros_like(mean)
    if not foldable:
        is_dense = 2 * np.bincount(rows.indices, minlength=len(mean)) > rows.shape[0]
        shift[is_dense] = mean[is_dense]
    scores: Floats = shifted(rows, shift) @ matrix
    scores -= np.einsum("j,jk->k", mean - shift, matrix)
    return scores


def workers_for(entries: int) -> int:
    return max(1, min(threads.available(), entries // MIN_WORKER_ENTRIES))


def arrays_of(matrix: Sparse) -> tuple[HostArray, HostArray, HostArray]:
    starts, indices = (a.astype(np.int32, copy=False) for a in (matrix.indptr, matrix.indices))
    return starts, indices, matrix.data


def _means_of_dense_columns(matrix: Matrix, weights: Floats) -> Floats:
    """And 0 for the others. Going by way of a row makes that of a constant column exact."""
    d, weight = matrix.shape[1], weights.sum()
    stored, shift = np.zeros(d), np.zeros(d)
    for rows, own in pieces(matrix, weights, shift):
        stored += np.bincount(rows.indices, own.repeat(np.diff(rows.indptr)), d)
    dense = np.flatnonzero(2 * stored > weight)
    if len(dense):
        heaviest = int(weights.argmax())
        shift[dense] = matrix.host(slice(heaviest, heaviest + 1))[0, dense]
        totals = sum(own @ rows[:, dense] for rows, own in pieces(matrix, weights, shift))
        shift[dense] += totals / weight
    return shift


def _column_totals(columns: Sparse, values: Floats) -> Floats:
    """By `reduceat`, which sums in pairs."""
    totals, filled = np.zeros(columns.shape[1]), np.flatnonzero(np.diff(columns.indptr))
    totals[filled] = np.add.reduceat(values, columns.indptr[filled])
    return totals


def _add_lower_triangle(scatter: Floats, rows: Sparse, columns: Sparse) -> None:
    d, workers = len(scatter), workers_for(rows.nnz)
    if kernels.is_compiled():
        arrays = *arrays_of(rows), *arrays_of(columns)
        step = workers * CALLS_A_WORKER
        threads.run_workers(
            lambda line, first: kernels.extension.sparse_scatter(
                *arrays, first, step, line, scatter
            ),
            [np.empty(d) for _ in range(workers)],
            [range(worker, step, workers) for worker in range(workers)],
        )
        return
    blocks = [(rows[span], rows[span].T.tocsr()) for span in slices(rows.shape[0], SCIPY_ROWS)]

    def add_panel(panel: slice) -> None:
        for block, turned in blocks:
            scatter[panel, : panel.stop] += (turned[panel] @ block[:, : panel.stop]).toarray()

    list(threads.ordered(add_panel, slices(d, min(PANEL_VALUES // d, -(-d // 8))), workers))


def _mirror(scatter: Floats) -> None:
    for part in slices(len(scatter), 128):
        scatter[: part.start, part] = scatter[part, : part.start].T
        corner = np.tril(scatter[part, part])
        scatter[part, part] = corner + np.tril(corner, -1).T
