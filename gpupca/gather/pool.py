"""Rows that were accepted but are not yet `Sums`, on the CPU.

Making `Sums` and adding them costs several passes over d × d, however few the rows. A pool spares
most batches that.
"""

import threading
from typing import Protocol, Self

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu import compiled_sums
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cpu.convert import subtract_into
from gpupca.base.dtypes import DType, Precision, is_float, working_dtype
from gpupca.inputs import ALL, Matrix
from gpupca.sums import Sums

POOL_BYTES, POOL_ROWS = 48 << 20, 1 << 16
STEPS_IN_VALUES = 1 << 18  # what could be copied in the time of an update's own Python
MIN_KERNEL_ROWS = 2 * compiled_sums.TILE_ROWS


class Pool(Protocol):
    count: int

    @classmethod
    def after(
        cls, old: "Pool | None", like: Matrix, precision: Precision, before: Sums | None, rows: int
    ) -> "Pool":
        """An empty pool, in the place of one that has gone into `before`, for a job of `rows`."""

    def takes(self, batch: Matrix, precision: Precision, best: "type[Pool] | None") -> bool:
        """Whether it has room for `batch`, for which a new pool would be of the kind `best`."""

    def take(self, batch: Matrix) -> bool:
        """False if it holds a value that needs a closer look; the pool is then as it was."""

    def sums(self, before: Sums | None) -> Sums:
        """Of the rows in the pool, which will be added to `before`."""


def pool_for(batch: Matrix, precision: Precision, in_files: bool) -> type[Pool] | None:
    n, d = batch.shape
    is_long = in_files and MIN_KERNEL_ROWS <= n <= compiled_sums.SPAN_ROWS
    if is_long and batch.is_dense and compiled_sums.can_sum(batch, precision):
        return KernelPool
    is_short = n * d <= STEPS_IN_VALUES + 8 * d * d and 2 * n <= _usual_capacity(batch, precision)
    return RowPool if is_short else None


class _Buffer:
    """Rows that are only ever added to, so that copies of a pool can share them."""

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.rows = np.empty(shape, dtype)
        self.is_shared = False
        self._used, self._lock = 0, threading.Lock()

    def claim(self, start: int, stop: int) -> bool:
        """False if another pool has written there."""
        with self._lock:
            if self.is_shared and start != self._used:
                return False
            self._used = stop
            return True


class RowPool:
    """Copies of small batches, until they make a block worth multiplying."""

    def __init__(self, like: Matrix, precision: Precision, capacity: int = 0) -> None:
        shape = capacity or _usual_capacity(like, precision), like.shape[1]
        self._buffer = _Buffer(shape, _held_dtype(like.dtype, precision))
        self._source, self._precision, self.count = like.dtype, precision, 0

    @classmethod
    def after(
        cls, old: Pool | None, like: Matrix, precision: Precision, before: Sums | None, rows: int
    ) -> Pool:
        if isinstance(old, RowPool):  # fresh memory would have to be paged in
            old.count = 0
        return (
            old
            if isinstance(old, RowPool) and old.takes(like, precision, cls)
            else cls(like, precision)
        )

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        self._buffer.is_shared = True
        return twin

    def takes(self, batch: Matrix, precision: Precision, best: type[Pool] | None) -> bool:
        alike = best is RowPool and (batch.dtype, precision) == (self._source, self._precision)
        return alike and self.count + batch.shape[0] <= len(self._buffer.rows)

    def take(self, batch: Matrix) -> bool:
        stop = self.count + batch.shape[0]
        if not self._buffer.claim(self.count, stop):
            kept = self._buffer.rows
            self._buffer = _Buffer(kept.shape, kept.dtype)
            self._buffer.rows[: self.count] = kept[: self.count]
            self._buffer.claim(self.count, stop)
        room = subtract_into(self._buffer.rows[self.count : stop], batch.host(ALL), None)
        if is_float(self._source) and not _is_moderate(room):
            return False
        self.count = stop
        return True

    def sums(self, before: Sums | None) -> Sums:
        part = CPU.sums(Matrix(self._buffer.rows[: self.count]), None, self._precision, before, 0)
        return part.with_noise_of(self._source, self._precision)


class KernelPool:
    """The batches of files, multiplied where they lie into triangles that are joined only once.

    It can be neither copied nor undone, so it is emptied before the update that made it ends.
    """

    def __init__(self, like: Matrix, precision: Precision, before: Sums | None, rows: int) -> None:
        self._triangles = compiled_sums.Triangles(like, [before], rows)
        self._source, self._precision, self.count = like.dtype, precision, 0

    @classmethod
    def after(
        cls, old: Pool | None, like: Matrix, precision: Precision, before: Sums | None, rows: int
    ) -> Pool:
        return cls(like, precision, before, rows)

    def takes(self, batch: Matrix, precision: Precision, best: type[Pool] | None) -> bool:
        alike = batch.dtype == self._source and batch.is_dense
        return alike and self.count + batch.shape[0] <= self._triangles.capacity

    def take(self, batch: Matrix) -> bool:
        self._triangles.add(batch, slice(0, batch.shape[0]))
        if not self._triangles.is_finite():
            raise inputs.explain_sums(batch, None)
        self.count = self._triangles.count
        return True

    def sums(self, before: Sums | None) -> Sums:
        return self._triangles.finish().with_noise_of(self._source, self._precision)


def _usual_capacity(like: Matrix, precision: Precision) -> int:
    row_bytes = like.shape[1] * _held_dtype(like.dtype, precision).itemsize
    return min(POOL_ROWS, POOL_BYTES // row_bytes)


def _held_dtype(source: DType, precision: Precision) -> DType:
    """Bytes are kept so, since they are multiplied exactly."""
    return source if source.itemsize == 1 else working_dtype(source, precision)


def _is_moderate(block: np.ndarray) -> bool:
    """Whether it is finite, and no sum of many such blocks' squares would overflow float64."""
    # By rows, since BLAS would wake its threads for the whole.
    return float(np.vecdot(block, block).max()) < 1e280
