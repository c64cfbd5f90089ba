"""Copies of batches on the CPU, until they make a block worth multiplying.

A product costs passes over d × d and the waking of threads, however few the rows.
"""

import threading
from typing import NamedTuple

import numpy as np

from gpupca.backends.cpu import compiled_sums, threads
from gpupca.backends.cpu.convert import copy_if_moderate, subtract_into
from gpupca.base.dtypes import FLOAT64, DType, HostArray, Precision
from gpupca.inputs import ALL, Matrix

POOL_BYTES, POOL_ROWS = 48 << 20, 1 << 16
STEPS_IN_VALUES = 1 << 18  # what could be copied in the time of a product's own Python
# The kernel multiplies a full pool while the next is filled. So those are short, to stay in cache,
# and a caller who has more to do gains even from the copy of a longer batch.
KERNEL_VALUES, KERNEL_BATCH_VALUES = 3 << 19, 7 << 19


class Pool(NamedTuple):
    """The first `used` rows of a buffer. They never change, so pools may share one."""

    buffer: HostArray
    used: int
    # Whoever takes this may write after the last row. Any other pool has to copy the buffer.
    turn: threading.Lock

    @classmethod
    def empty(cls, like: Matrix, capacity: int) -> "Pool":
        return cls(np.empty((capacity, like.shape[1]), _held(like.dtype)), 0, threading.Lock())

    @classmethod
    def of(cls, rows: Matrix) -> "Pool":
        """A full one, of rows that are known to be finite."""
        pool = cls.empty(rows, rows.shape[0])
        return cls(subtract_into(pool.buffer, rows.host(ALL), None), rows.shape[0], pool.turn)

    @property
    def rows(self) -> Matrix:
        return Matrix(self.buffer[: self.used])

    @property
    def room(self) -> int:
        return len(self.buffer) - self.used

    def plus(self, block: HostArray) -> "Pool | None":
        """None if it holds a value that needs a closer look."""
        buffer, stop = self.buffer, self.used + len(block)
        if not self.turn.acquire(blocking=False):
            buffer = np.empty_like(buffer)
            buffer[: self.used] = self.buffer[: self.used]
        is_good = copy_if_moderate(buffer[self.used : stop], block)
        return Pool(buffer, stop, threading.Lock()) if is_good else None


def capacity_for(batch: Matrix, precision: Precision, is_open: bool) -> int:
    """The rows of a pool for batches like this; or 0 if they are better multiplied as they lie."""
    (n, d), tile = batch.shape, compiled_sums.TILE_ROWS
    most = min(POOL_ROWS, POOL_BYTES // (d * _held(batch.dtype).itemsize))
    if most >= 3 * tile and not batch.is_sparse and compiled_sums.can_sum(batch, precision):
        pools = threads.available() + 2  # that may be full at once
        share = max(most // pools, min(most // 3, 4 * tile))
        capacity = min(max(KERNEL_VALUES // d, d), share) // tile * tile
        return capacity if n <= max(capacity, is_open * KERNEL_BATCH_VALUES // d) else 0
    return most if n <= min(STEPS_IN_VALUES // d + 8 * d, most // 2) else 0


def _held(source: DType) -> DType:
    return FLOAT64 if source.itemsize > 8 else source.newbyteorder("=")
