"""The backend protocol on the CPU."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from gpupca.backends.cpu import blas_sums, compiled_sums, limits, sparse, threads
from gpupca.backends.cpu.convert import subtract_into
from gpupca.backends.protocol import Affine, Backend, Result, Step
from gpupca.base import forks
from gpupca.base.dtypes import Array, DType, Floats, Precision, is_float
from gpupca.base.ranges import slices
from gpupca.inputs import ALL, Matrix
from gpupca.sums import Sums, add

MAP_BLOCK_VALUES = 1 << 19  # a block and its centred copy stay in cache
MAP_BLOCK_ROWS = 128  # fewer would leave BLAS mostly packing the other operand
MIN_SUBSET_COLUMNS, LEAN_SOLVE_COLUMNS = 320, 2048
ONE_THREAD_SOLVES = range(32, 200)  # LAPACK would wake its threads, and lose by it


class _Scope(forks.held_off):
    def __enter__(self) -> None:
        # Bad values are found in the results, and named.
        self._errors, self._quota = np.errstate(all="ignore"), threads.blas_within_quota()
        self._errors.__enter__()
        self._quota.__enter__()
        super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._quota.__exit__(None, None, None)
        self._errors.__exit__(None, None, None)


class CpuBackend:
    name = "cpu"
    xp: Any = np
    squares_held = 3

    def scope(self, rows: Matrix | None = None) -> AbstractContextManager[object]:
        return _Scope()

    def handover(self, previous: Matrix | None, rows: Matrix) -> AbstractContextManager[object]:
        return nullcontext()

    def shrinking(self, attempt: Callable[[int], Result]) -> Result:
        return attempt(1)

    def memory(self) -> float:
        return limits.memory()

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def fetch(self, matrix: Matrix, rows: slice, columns: slice = ALL) -> Array:
        return matrix.host(rows, columns)

    def sums(
        self,
        rows: Matrix,
        weights: Matrix | None,
        precision: Precision,
        before: Sums | None,
        expected_rows: int,
    ) -> Sums:
        if rows.is_sparse:
            return sparse.row_sums(rows, weights)
        if weights is None and compiled_sums.can_sum(rows, precision):
            return compiled_sums.row_sums(rows, before, expected_rows)
        return blas_sums.row_sums(rows, weights, precision)

    def add_if_finite(self, before: Sums | None, part: Sums) -> tuple[Sums, Array]:
        total = add(before, part, overwrite=True)
        if total.finite(np):
            return total, True
        return add(before, part.map(np.zeros_like), overwrite=True), False

    def widen(self, block: Array, dtype: DType) -> Array:
        return subtract_into(np.empty(block.shape, dtype), block, None)

    def squared_lengths(self, block: Array) -> Array:
        return np.vecdot(block, block)

    def inner(self, a: Array, b: Array) -> Array:
        return a @ b.T

    def is_definite(self, matrix: Array, least: float) -> bool:
        np.fill_diagonal(matrix, matrix.diagonal() - least)
        if len(matrix) >= LEAN_SOLVE_COLUMNS:
            from scipy.linalg import lapack

            return not lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)[1]
        with suppress(np.linalg.LinAlgError), threads.for_factoring(len(matrix)):
            return np.linalg.cholesky(matrix) is not None
        return False

    def eigh(self, matrix: Array, k: int, *, overwrite: bool = False) -> tuple[Floats, Floats]:
        d = len(matrix)
        if d < MIN_SUBSET_COLUMNS or (d < LEAN_SOLVE_COLUMNS and not 0 < k <= d // 8):
            with threads.single_threaded_blas(d in ONE_THREAD_SOLVES):
                values, vectors = np.linalg.eigh(matrix)
        else:
            values, vectors = _lean_eigh(matrix if overwrite else matrix.copy(), k)
        # Turned round in place, since a copy of all the vectors would be one more d × d array.
        values, vectors = values[::-1][:k].copy(), vectors.T
        if k < len(vectors) or not vectors.flags.c_contiguous:
            return values, np.ascontiguousarray(vectors[::-1][:k])
        for top in slices(len(vectors) // 2, 64):
            bottom = slice(len(vectors) - top.stop, len(vectors) - top.start)
            vectors[top], vectors[bottom] = vectors[bottom][::-1].copy(), vectors[top][::-1].copy()
        return values, vectors

    def projector(self, affine: Affine, dtype: DType) -> Step:
        shift, remainder = affine.split_shift(dtype)
        if affine.foldable:  # which saves a pass over the rows
            shift, remainder = np.zeros_like(shift), affine.before
        matrix = affine.matrix.astype(dtype, copy=False)
        bias = affine.bias_for(remainder).astype(dtype)
        shifts, biased = shift.any(), bias.any()
        scratch = threading.local()  # fresh memory for each block would be paged in each time

        @cache
        def by_row() -> Floats:
            return np.ascontiguousarray(affine.matrix)

        def project(block: Array, into: Array) -> Array:
            if not isinstance(block, np.ndarray):
                scores = sparse.project(block, affine.before, by_row(), affine.foldable)
                into[...] = scores if affine.after is None else scores + affine.after
                return into
            if shifts or block.dtype != dtype or not block.flags.c_contiguous:
                if len(getattr(scratch, "buffer", ())) < len(block):
                    scratch.buffer = np.empty(block.shape, dtype)
                block = subtract_into(
                    scratch.buffer[: len(block)], block, shift if shifts else None
                )
            np.matmul(block, matrix, out=into)
            if biased:
                into += bias
            return into

        return project

    def map(self, step: Step, rows: Matrix, out: Matrix, dtype: DType, takes_sparse: bool) -> bool:
        n, read, width = rows.shape[0], rows.host, max(rows.shape[1], out.shape[1])
        if takes_sparse and rows.is_sparse:
            read, width = rows.data.__getitem__, max(rows.data.nnz // rows.shape[0], out.shape[1])
        if n * width <= MAP_BLOCK_VALUES:
            return _fill_block(step, read, out, dtype, slice(0, n))
        least = max(1, min(MAP_BLOCK_ROWS, 8 * MAP_BLOCK_VALUES // width))
        block_rows, failed = max(least, MAP_BLOCK_VALUES // width), threading.Event()

        def fill(block: slice) -> None:
            if not (failed.is_set() or _fill_block(step, read, out, dtype, block)):
                failed.set()

        workers = max(1, min(threads.available(rows, out), n // (2 * block_rows)))
        with threads.single_threaded_blas(workers > 1):
            threads.run_each(fill, list(slices(n, block_rows)), workers)
        return not failed.is_set()


def _lean_eigh(matrix: Array, k: int) -> tuple[Array, Array]:
    """At least the k largest pairs, ascending, by a solver that needs no d × d workspace."""
    import scipy.linalg

    d, diagonal = len(matrix), matrix.diagonal().copy()
    # LAPACK is column-major. It ruins the triangle that it is given, and leaves the other.
    solve = partial(scipy.linalg.eigh, matrix.T, overwrite_a=True, check_finite=False)
    subset = (d - k, d - 1) if 0 < k <= d // 8 else None
    # Among many equal values, that solver can lose pairs or give up.
    with suppress(np.linalg.LinAlgError):
        values, vectors = solve(lower=False, subset_by_index=subset)
        if len(values) >= k:
            return values, vectors
    np.fill_diagonal(matrix, diagonal)
    return solve(lower=True, driver="evd")  # type: ignore[no-any-return]


def _fill_block(
    step: Step, read: Callable[[slice], Array], out: Matrix, dtype: DType, block: slice
) -> bool:
    window = out.window(block)
    if window is not None and window.dtype == dtype and window.flags.c_contiguous:
        is_finite = np.isfinite(step(read(block), window))
        return int(np.count_nonzero(is_finite)) == int(is_finite.size)  # sooner than `all`
    result = np.empty((block.stop - block.start, out.shape[1]), dtype)
    finite = np.isfinite(step(read(block), result)).all()
    if out.dtype != dtype:
        result = result.astype(out.dtype)
        finite &= not is_float(out.dtype) or np.isfinite(result).all()
    if window is None:
        out.write(block, result)
    else:
        window[...] = result
    return bool(finite)


CPU: Backend = CpuBackend()
