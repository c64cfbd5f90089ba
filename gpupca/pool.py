"""Small batches, kept until they make a block worth multiplying."""

import threading
from typing import Self

import numpy as np

from gpupca.backends.cpu.convert import subtract_into
from gpupca.dtypes import DType
from gpupca.inputs import ALL, Matrix

LARGEST_VALUE = 1e140  # no sum of squares of such values overflows, so pooled rows cannot fail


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


class Pool:
    """A product and a merge cost several passes over d × d, however few the rows."""

    def __init__(self, capacity: int, d: int, source: DType, working: DType) -> None:
        self._buffer = _Buffer((capacity, d), working)
        self.source = source
        self.count = 0

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        self._buffer.is_shared = True
        return twin

    def has_room(self, batch: Matrix, working: DType) -> bool:
        alike = batch.dtype == self.source and working == self._buffer.rows.dtype
        return alike and self.count + batch.shape[0] <= len(self._buffer.rows)

    def take(self, batch: Matrix) -> bool:
        """Copy `batch` in, unless it holds a value that needs a closer look."""
        stop = self.count + batch.shape[0]
        if not self._buffer.claim(self.count, stop):
            kept = self._buffer.rows
            self._buffer = _Buffer(kept.shape, kept.dtype)
            self._buffer.rows[: self.count] = kept[: self.count]
            self._buffer.claim(self.count, stop)
        room = subtract_into(self._buffer.rows[self.count : stop], batch.host(ALL), None)
        taken = float(room.min()) > -LARGEST_VALUE and float(room.max()) < LARGEST_VALUE
        if taken:
            self.count = stop
        return taken

    def rows(self) -> Matrix:
        return Matrix(self._buffer.rows[: self.count])
