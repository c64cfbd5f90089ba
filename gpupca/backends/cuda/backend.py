"""The backend protocol on one card."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from gpupca.backends import recovery
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cuda import double, sliced
from gpupca.backends.cuda.blas import multiply
from gpupca.backends.cuda.card import Block, Card
from gpupca.backends.cuda.densify import dense_part
from gpupca.backends.cuda.errors import memory_errors
from gpupca.backends.cuda.merge import merged
from gpupca.backends.cuda.paths import DOUBLE, Paths
from gpupca.backends.cuda.projection import CheckedStep, Projector, finish
from gpupca.backends.cuda.transfer import Downloads, uploads
from gpupca.backends.protocol import Affine, Result, Step
from gpupca.base.dtypes import Array, DType, Floats, Precision, is_float
from gpupca.base.ranges import slices
from gpupca.inputs import ALL, Matrix
from gpupca.inputs.cupy_matrix import using_stream
from gpupca.sums import Sums

IN_PLACE_ROWS = 1 << 20  # for one product, where no scratch bounds it
FORKED = (
    "CUDA cannot be used in a process that was forked after it had started, as a DataLoader's "
    "workers are"
)


class CudaBackend:
    squares_held = 6  # counting cuSOLVER's

    def __init__(self, cupy: Any, index: int) -> None:
        self.name = f"cuda:{index}"
        self.xp = cupy
        self.card = Card(cupy, index)
        self.paths = Paths(self.card)
        self._process = os.getpid()

    @contextmanager
    def scope(self, rows: Matrix | None = None) -> Iterator[None]:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"these moments are on {self.name}, but {FORKED}; pickle or save the model before "
                'the fork, or start the process with "spawn"'
            )
        with self.xp.cuda.Device(self.card.index), self._stream_for(rows):
            yield

    @contextmanager
    def handover(self, previous: Matrix | None, rows: Matrix) -> Iterator[None]:
        if (previous and previous.stream_id) == rows.stream_id:
            yield
            return
        with self.scope(previous):
            old = self.xp.cuda.get_current_stream()
        with self.scope(rows):
            new = self.xp.cuda.get_current_stream()
            new.wait_event(old.record())
            try:
                yield
            finally:  # the old sums go back to the old stream's pool, while the new may read them
                old.wait_event(new.record())

    def shrinking(self, attempt: Callable[[int], Result]) -> Result:
        return recovery.shrinking(self.name, memory_errors()(attempt))

    def memory(self) -> float:
        return self.card.memory

    def to_device(self, array: Array) -> Array:
        return self.xp.asarray(array)

    def to_host(self, array: Array) -> Array:
        return array.get()

    def fetch(self, matrix: Matrix, rows: slice, columns: slice = ALL) -> Array:
        dtype = self.card.device_dtype(matrix.dtype)
        if not self._holds(matrix):
            return self.xp.asarray(np.ascontiguousarray(matrix.host(rows, columns), dtype))
        if not matrix.is_dense:
            return dense_part(self.card, matrix.on_gpu(self.xp, ALL, ALL, dtype), rows, columns)
        return matrix.on_gpu(self.xp, rows, columns, dtype)

    def sums(
        self,
        rows: Matrix,
        weights: Matrix | None,
        precision: Precision,
        before: Sums | None,
        expected_rows: int,
    ) -> Sums:
        def attempt(shrink: int) -> Sums:
            planes = self.paths.choose(rows.shape[0], rows.shape[1], rows.dtype, precision)
            if weights is not None and planes != DOUBLE and not self._is_mask(weights):
                planes = DOUBLE
            try:
                return self._sums(rows, weights, before, planes, shrink)
            except self.xp.cuda.cublas.CUBLASError as error:
                if planes == DOUBLE:
                    raise
                self.paths.distrust(f"cuBLAS refused it ({error})")
            return self._sums(rows, weights, before, DOUBLE, shrink)

        return self.shrinking(attempt)

    def add_if_finite(self, before: Sums | None, part: Sums) -> tuple[Sums, Array]:
        good = self.xp.empty((), np.bool_)
        return merged(self.card, before, part, good), good

    def widen(self, block: Array, dtype: DType) -> Array:
        # By the kernel, since CuPy's own casts flush subnormals.
        return self.card.centre(Block(self.xp, block), dtype)

    def squared_lengths(self, block: Array) -> Array:
        return (block * block).sum(axis=1)

    def inner(self, a: Array, b: Array) -> Array:
        out = self.xp.empty((len(a), len(b)), a.dtype)
        a, b = self.xp.ascontiguousarray(a), self.xp.ascontiguousarray(b)
        multiply(self.xp, a[None], b[None], out[None], flip_b=True)
        return out

    def is_definite(self, matrix: Array, least: float) -> bool:
        try:
            with _cupyx().errstate(linalg="raise"):
                self.xp.linalg.cholesky(matrix - least * self.xp.eye(len(matrix)))
        except np.linalg.LinAlgError:
            return False
        except recovery.SOLVER_FAULTS:
            return CPU.is_definite(matrix.get(), least)
        return True

    def eigh(self, matrix: Array, k: int, *, overwrite: bool = False) -> tuple[Floats, Floats]:
        def attempt() -> tuple[Floats, Floats]:
            with self.card.stage("eigensolve"), _cupyx().errstate(linalg="raise"):
                values, vectors = self.xp.linalg.eigh(matrix)
            return values[::-1][:k].get(), vectors.T[::-1][:k].get()

        return recovery.solved("cuSOLVER", attempt, matrix.get, k)

    def projector(self, affine: Affine, dtype: DType) -> Step:
        return Projector(self.card, affine, dtype)

    def map(self, step: Step, rows: Matrix, out: Matrix, dtype: DType, takes_sparse: bool) -> bool:
        return self.shrinking(lambda shrink: self._map(step, rows, out, dtype, shrink))

    def _sums(
        self, rows: Matrix, weights: Matrix | None, before: Sums | None, planes: int, shrink: int
    ) -> Sums:
        card, d = self.card, rows.shape[1]
        # The running total, a chunk's scatter and their sum are alive beside the scratch.
        budget = max(card.tuning.scratch_bytes - 24 * d * d, card.tuning.scratch_bytes // 2)
        view = self._view(rows)
        in_place = view is not None and Block.reads_in_place(view)
        copy_bytes = 0 if in_place else d * (2 * rows.dtype.itemsize + 4)
        if planes == DOUBLE:
            chunk_rows = double.chunk_rows(card, d, budget // shrink, copy_bytes)
        else:
            chunk_rows = sliced.chunk_rows(card, d, budget // shrink, copy_bytes, planes)

        total: Sums | None = None
        with self._blocks(rows, chunk_rows) as blocks:
            for span, block in blocks:
                own_weights = None if weights is None else self.fetch(weights, span)
                if planes == DOUBLE:
                    part = double.chunk_sums(card, Block(self.xp, block), own_weights)
                else:
                    mask = None if own_weights is None else own_weights.astype(np.bool_, copy=False)
                    part = sliced.chunk_sums(
                        card, Block(self.xp, block), planes, mask, (before, total)
                    )
                total = merged(card, total, part)
                del part
        assert total is not None
        return total

    def _map(self, step: Step, rows: Matrix, out: Matrix, dtype: DType, shrink: int) -> bool:
        xp, tuning = self.xp, self.card.tuning
        row_bytes = max(dtype.itemsize, 4) * (rows.shape[1] + out.shape[1])
        block_rows = max(1, tuning.map_bytes // (shrink * row_bytes))
        source, target, downloads = self._view(rows), self._view(out), None
        if target is None:
            block_rows = min(block_rows, self._transfer_rows(out))
            downloads = Downloads(self.card, out, block_rows)
        direct = target is not None and target.dtype == dtype and target.flags.c_contiguous
        needs_no_scratch = direct and source is not None and isinstance(step, Projector)
        if needs_no_scratch and step.reads_in_place(source):  # type: ignore[attr-defined]
            block_rows = IN_PLACE_ROWS

        good = xp.full((), True)
        try:
            with self._blocks(rows, block_rows) as blocks:
                for span, block in blocks:
                    result = target[span] if direct else xp.empty((len(block), out.shape[1]), dtype)
                    if isinstance(step, CheckedStep):
                        step.run(block, result, good)
                    else:
                        finish(self.card, xp.ascontiguousarray(step(block, result)), None, good)
                    if out.dtype != dtype:
                        result = result.astype(self.card.device_dtype(out.dtype))
                        if is_float(out.dtype):
                            good &= xp.isfinite(result).all()
                    if downloads is not None:
                        downloads.send(span, result)
                    elif not direct:
                        target[span] = result
        finally:
            if downloads is not None:
                downloads.drain()
        return bool(good)

    def _blocks(
        self, rows: Matrix, block_rows: int
    ) -> AbstractContextManager[Iterator[tuple[slice, Array]]]:
        if not self._holds(rows):
            return uploads(self.card, rows, min(block_rows, self._transfer_rows(rows)))
        return nullcontext((s, self.fetch(rows, s)) for s in slices(rows.shape[0], block_rows))

    def _view(self, matrix: Matrix) -> Array:
        """The whole of `matrix` on this card, or None if that would take a copy."""
        as_it_is = matrix.is_dense and self.card.device_dtype(matrix.dtype) == matrix.dtype
        return self.fetch(matrix, ALL) if self._holds(matrix) and as_it_is else None

    def _is_mask(self, weights: Matrix) -> bool:
        """Numbers on the card cost a wait to check, which is little beside float64 products."""
        if weights.dtype == np.bool_:
            return True
        values = self.fetch(weights, ALL) if self._holds(weights) else weights.host(ALL)
        return bool(((values == 0) | (values == 1)).all())

    def _transfer_rows(self, matrix: Matrix) -> int:
        row_bytes = max(1, matrix.shape[1] * matrix.dtype.itemsize)
        return max(1, self.card.tuning.transfer_bytes // row_bytes)

    def _stream_for(self, rows: Matrix | None) -> AbstractContextManager[object]:
        if rows is not None and self._holds(rows):
            return rows.on_own_stream(self.xp)
        # CuPy's `get` enters and leaves a stream, which would undo the caller's `use()`.
        return using_stream(self.xp, self.xp.cuda.get_current_stream())

    def _holds(self, matrix: Matrix) -> bool:
        return matrix.gpu == self.card.index


def _cupyx() -> Any:
    return importlib.import_module("cupyx")
