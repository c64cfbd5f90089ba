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
from gpupca.dtypes import DType, Precision, is_float, working_dtype
from gpupca.inputs import ALL, Matrix
from gpupca.sums import Sums

POOL_BYTES, POOL_ROWS = 48 << 20, 1 << 16
STEPS_IN_VALUES = 1 << 18  # what could be copied in the time of an update's own Python
MIN_KERNEL_ROWS = 2 * compiled_sums.TILE_ROWS


class Pool(Protocol):
    count: int
    source: DType  # of the rows as they were given

    def has_room(self, batch: Matrix, precision: Precision) -> bool: ...

    def take(self, batch: Matrix) -> bool:
        """False if it holds a value that needs a closer look; the pool is then as it was."""

    def sums(self, before: Sums | None, precision: Precision) -> Sums:
        """Of the rows in the pool, which will be added to `before`."""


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
        self.source, self.count = like.dtype, 0

    @staticmethod
    def suits(batch: Matrix, precision: Precision) -> bool:
        n, d = batch.shape
        return n * d <= STEPS_IN_VALUES + 8 * d * d and 2 * n <= _usual_capacity(batch, precision)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        self._buffer.is_shared = True
        return twin

    def has_room(self, batch: Matrix, precision: Precision) -> bool:
        held = self._buffer.rows
        alike = batch.dtype == self.source and _held_dtype(self.source, precision) == held.dtype
        return alike and self.count + batch.shape[0] <= len(held)

    def take(self, batch: Matrix) -> bool:
        stop = self.count + batch.shape[0]
        if not self._buffer.claim(self.count, stop):
            kept = self._buffer.rows
            self._buffer = _Buffer(kept.shape, kept.dtype)
            self._buffer.rows[: self.count] = kept[: self.count]
            self._buffer.claim(self.count, stop)
        room = subtract_into(self._buffer.rows[self.count : stop], batch.host(ALL), None)
        if is_float(self.source) and not _is_moderate(room):
            return False
        self.count = stop
        return True

    def rows(self) -> Matrix:
        return Matrix(self._buffer.rows[: self.count])

    def sums(self, before: Sums | None, precision: Precision) -> Sums:
        return CPU.sums(self.rows(), None, precision, before, 0)


class KernelPool:
    """The batches of files, multiplied where they lie into triangles that are joined only once.

    It can be neither copied nor undone, so it is emptied before the update that made it ends.
    """

    def __init__(self, like: Matrix, before: Sums | None, expected_rows: int) -> None:
        self._triangles = compiled_sums.Triangles(like, [before], expected_rows)
        self.source, self.count = like.dtype, 0

    @staticmethod
    def suits(batch: Matrix, precision: Precision) -> bool:
        is_long = MIN_KERNEL_ROWS <= batch.shape[0] <= compiled_sums.SPAN_ROWS
        return is_long and batch.is_dense and compiled_sums.can_sum(batch, precision)

    def has_room(self, batch: Matrix, precision: Precision) -> bool:
        alike = batch.dtype == self.source and batch.is_dense
        return alike and self.count + batch.shape[0] <= self._triangles.capacity

    def take(self, batch: Matrix) -> bool:
        self._triangles.add(batch, slice(0, batch.shape[0]))
        if not self._triangles.is_finite():
            raise inputs.explain_sums(batch, None)
        self.count = self._triangles.count
        return True

    def sums(self, before: Sums | None, precision: Precision) -> Sums:
        return self._triangles.finish()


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
