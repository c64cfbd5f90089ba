"""Arrays on a GPU, other than tensors. Outside backends/, only this file may name CuPy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpupca.dtypes import Array, DType
from gpupca.extras import require
from gpupca.inputs.matrix import ALL, Matrix


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def from_dlpack(data: Any) -> Matrix:
    return CupyMatrix(require("cupy", "cuda12").from_dlpack(data))


class CupyMatrix(Matrix):
    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.gpu = data.device.id
        self._cupy = sys.modules["cupy"]
        with data.device:
            # Kept, because the CPU backend reads from threads with other current streams.
            self._stream = self._cupy.cuda.get_current_stream()

    def host(self, rows: slice, columns: slice = ALL) -> Array:
        with self._cupy.cuda.Device(self.gpu), self._stream:
            return self._part(rows, columns).get()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Matrix:
        with self.data.device:
            return CupyMatrix(self._cupy.empty(shape, dtype))

    def address(self) -> int:
        return int(self.data.data.ptr)

    def write(self, rows: slice, block: Array) -> None:
        with self._cupy.cuda.Device(self.gpu), self._stream:
            # The block may be a pinned buffer that is about to be refilled.
            self.data[rows] = self._cupy.asarray(block, blocking=True)

    @contextmanager
    def on_own_stream(self, cupy: Any) -> Iterator[None]:
        with self._cupy.cuda.Device(self.gpu), self._stream:
            yield

    def on_gpu(self, cupy: Any) -> Array:
        current = self._cupy.cuda.get_current_stream()
        if current.ptr != self._stream.ptr:  # as when it holds the weights for a tensor
            current.wait_event(self._stream.record())
        return self.data

    def assign(self, rows: slice, other: Matrix) -> None:
        with self.on_own_stream(self._cupy):
            super().assign(rows, other)
