"""The backend protocol on one card."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cuda import double, sliced
from gpupca.backends.cuda.blas import multiply
from gpupca.backends.cuda.card import Card, Rows
from gpupca.backends.cuda.errors import memory_errors
from gpupca.backends.cuda.paths import DOUBLE, Paths
from gpupca.backends.cuda.transfer import Downloads, device_dtype, uploads
from gpupca.backends.protocol import Affine, Step
from gpupca.dtypes import Array, DType, Floats, Precision, is_float
from gpupca.inputs import ALL, Matrix
from gpupca.ranges import slices
from gpupca.sums import Sums, add

Result = TypeVar("Result")

MAX_SHRINK = 1 << 12


class CudaBackend:
    def __init__(self, cupy: Any, index: int) -> None:
        self.name = f"cuda:{index}"
        self.xp = cupy
        self.card = Card(cupy, index)
        self.paths = Paths(self.card)

    @contextmanager
    def scope(self, rows: Matrix | None = None) -> Iterator[None]:
        with self.xp.cuda.Device(self.card.index), ExitStack() as stack:
            if rows is not None and self._holds(rows):
                stack.enter_context(rows.on_own_stream(self.xp))
            yield

    def memory(self) -> float:
        return self.card.memory

    def pools(self, rows: Matrix, dtype: DType) -> int:
        return 0

    def to_device(self, array: Array) -> Array:
        return self.xp.asarray(array)

    def to_host(self, array: Array) -> Array:
        return array.get()

    def fetch(self, matrix: Matrix, rows: slice, columns: slice = ALL) -> Array:
        if self._holds(matrix):
            return (
                matrix.on_gpu(self.xp)[rows]
                if columns == ALL
                else matrix.on_gpu(self.xp)[rows, columns]
            )
        part = np.ascontiguousarray(matrix.host(rows, columns), device_dtype(matrix.dtype))
        return self.xp.asarray(part)

    def sums(
        self,
        rows: Matrix,
        weights: Matrix | None,
        precision: Precision,
        before: Sums | None,
        expected_rows: int,
    ) -> Sums:
        def attempt(shrink: int) -> Sums:
            n, d = rows.shape
            planes = self.paths.choose(n, d, rows.dtype, precision) if weights is None else DOUBLE
            try:
                return self._sums(rows, weights, planes, shrink)
            except self.xp.cuda.cublas.CUBLASError as error:
                if planes == DOUBLE:
                    raise
                self.paths.distrust(f"cuBLAS refused it ({error})")
            return self._sums(rows, weights, DOUBLE, shrink)

        return self._shrinking(attempt)

    def widen(self, block: Array, dtype: DType) -> Array:
        # By the kernel, since CuPy's own casts flush subnormals.
        zeros = self.xp.zeros(block.shape[1], dtype)
        return self.card.centre(Rows(self.xp, block), zeros, zeros, None, len(block))

    def squared_lengths(self, block: Array) -> Array:
        return (block * block).sum(axis=1)

    def inner(self, a: Array, b: Array) -> Array:
        out = self.xp.empty((len(a), len(b)), a.dtype)
        a, b = self.xp.ascontiguousarray(a), self.xp.ascontiguousarray(b)
        multiply(self.xp, a[None], b[None], out[None], flip_b=True)
        return out

    def eigh(self, matrix: Array, k: int) -> tuple[Floats, Floats]:
        try:
            with self.card.stage("eigensolve"), _cupyx().errstate(linalg="raise"):
                values, vectors = self.xp.linalg.eigh(matrix)
            values, vectors = values[::-1][:k].get(), vectors.T[::-1][:k].get()
            if np.isfinite(values).all() and np.isfinite(vectors).all():
                return values, vectors
            fault = "its result was not finite"
        except (np.linalg.LinAlgError, RuntimeError, MemoryError, ImportError) as error:
            fault = str(error)
        message = f"cuSOLVER failed ({fault}); solving on the CPU"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return CPU.eigh(matrix.get(), k)

    def projector(self, affine: Affine, dtype: DType) -> Step:
        xp = self.xp
        anchor, offset = (xp.asarray(part.astype(dtype)) for part in affine.split_shift(dtype))
        matrix = xp.asarray(np.ascontiguousarray(affine.matrix.T, dtype))
        after = None if affine.after is None else xp.asarray(affine.after.astype(dtype))

        def project(block: Array, into: Array) -> Array:
            if matrix.size:
                centred = self.card.centre(Rows(xp, block), anchor, offset, None, len(block))
                multiply(xp, centred[None], matrix[None], into[None], flip_b=True)
            else:
                into[...] = 0
            if after is not None:
                into += after
            return into

        return project

    def map(self, step: Step, rows: Matrix, out: Matrix, dtype: DType) -> bool:
        return self._shrinking(lambda shrink: self._map(step, rows, out, dtype, shrink))

    def _sums(self, rows: Matrix, weights: Matrix | None, planes: int, shrink: int) -> Sums:
        card, d = self.card, rows.shape[1]
        # The running total, a chunk's scatter and their sum are alive beside the scratch.
        budget = max(card.tuning.scratch_bytes - 24 * d * d, card.tuning.scratch_bytes // 2)
        in_place = self._holds(rows) and Rows.reads_in_place(rows.on_gpu(self.xp))
        copy_bytes = 0 if in_place else d * (2 * rows.dtype.itemsize + 4)
        if planes == DOUBLE:
            chunk_rows = double.chunk_rows(card, d, budget // shrink, copy_bytes)
        else:
            chunk_rows = sliced.chunk_rows(card, d, budget // shrink, copy_bytes, planes)

        total: Sums | None = None
        with self._blocks(rows, chunk_rows) as blocks:
            for span, block in blocks:
                if planes == DOUBLE:
                    chunk_weights = None if weights is None else self.fetch(weights, span)
                    part = double.chunk_sums(card, Rows(self.xp, block), chunk_weights)
                else:
                    part = sliced.chunk_sums(card, Rows(self.xp, block), planes, span.start)
                with card.stage("merge"):
                    total = add(total, part, self.xp)
                del part
        assert total is not None
        return total

    def _map(self, step: Step, rows: Matrix, out: Matrix, dtype: DType, shrink: int) -> bool:
        xp, tuning = self.xp, self.card.tuning
        row_bytes = max(dtype.itemsize, 4) * (rows.shape[1] + out.shape[1])
        block_rows = max(1, tuning.map_bytes // (shrink * row_bytes))
        target = out.on_gpu(self.xp) if self._holds(out) else None
        downloads = None
        if target is None:
            block_rows = min(block_rows, self._transfer_rows(out))
            downloads = Downloads(xp, out, block_rows)
        direct = target is not None and target.dtype == dtype and target.flags.c_contiguous

        finite = xp.full((), True)
        try:
            with self._blocks(rows, block_rows) as blocks:
                for span, block in blocks:
                    if target is not None and direct:
                        finite &= xp.isfinite(step(block, target[span])).all()
                        continue
                    result = xp.empty((len(block), out.shape[1]), dtype)
                    finite &= xp.isfinite(step(block, result)).all()
                    if out.dtype != dtype:
                        result = result.astype(device_dtype(out.dtype))
                        if is_float(out.dtype):
                            finite &= xp.isfinite(result).all()
                    if target is not None:
                        target[span] = result
                    elif downloads is not None:
                        downloads.send(span, result)
        finally:
            if downloads is not None:
                downloads.drain()
        return bool(finite)

    def _blocks(
        self, rows: Matrix, block_rows: int
    ) -> AbstractContextManager[Iterator[tuple[slice, Array]]]:
        if not self._holds(rows):
            return uploads(self.xp, rows, min(block_rows, self._transfer_rows(rows)))
        array = rows.on_gpu(self.xp)
        return nullcontext((span, array[span]) for span in slices(len(array), block_rows))

    def _transfer_rows(self, matrix: Matrix) -> int:
        row_bytes = max(1, matrix.shape[1] * matrix.dtype.itemsize)
        return max(1, self.card.tuning.transfer_bytes // row_bytes)

    def _holds(self, matrix: Matrix) -> bool:
        return matrix.gpu == self.card.index

    def _shrinking(self, attempt: Callable[[int], Result]) -> Result:
        """Run `attempt`, dividing its blocks further each time that memory runs out."""
        shrink = 1
        while True:
            try:
                with memory_errors():
                    return attempt(shrink)
            except MemoryError:
                if shrink >= MAX_SHRINK:
                    raise
            if shrink == 1:
                message = f"{self.name} ran out of memory; going on with smaller blocks"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            shrink *= 4


def _cupyx() -> Any:
    return importlib.import_module("cupyx")
