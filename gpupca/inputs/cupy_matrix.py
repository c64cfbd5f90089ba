"""Arrays on a GPU, other than tensors. Outside backends/, only this file may name CuPy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from gpupca.base.dtypes import Array, DType, HostArray
from gpupca.base.extras import require
from gpupca.inputs.matrix import ALL, Matrix
from gpupca.inputs.sparse_checks import checked_csr

PER_THREAD_STREAM = 2  # a handle that means another stream on each thread


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def from_dlpack(data: Any) -> Matrix:
    return CupyMatrix(require("cupy", "cuda12").from_dlpack(data))


@contextmanager
def using_stream(cupy: Any, stream: Any) -> Iterator[None]:
    """A plain `with stream` would undo the caller's own `use()` on leaving."""
    before = cupy.cuda.get_current_stream()
    try:
        with stream:
            yield
    finally:
        before.use()


class CupyMatrix(Matrix):
    def __init__(self, data: Any, device: Any = None) -> None:
        super().__init__(data)
        self._cupy, self._device = sys.modules["cupy"], data.device if device is None else device
        self.gpu = self._device.id
        with self._device:
            # Kept, because the CPU backend reads from threads with other current streams.
            self._stream = self._cupy.cuda.get_current_stream()
            self.stream_id = self._stream.ptr
            self._settle()
        # Kept, because it may be read or written while a tensor's allocator is in force.
        self._allocator = self._cupy.cuda.get_allocator()

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        with self.on_own_stream(self._cupy):
            return np.asarray(self._part(rows, columns).get())

    def pick(self, numbers: Array) -> Array:
        with self.on_own_stream(self._cupy):
            return self.host(self._cupy.asarray(numbers, blocking=True))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Matrix:
        with self._device:
            return CupyMatrix(self._cupy.empty(shape, dtype))

    def layout(self) -> tuple[int, tuple[int, ...]] | None:
        return self.data.data.ptr, self.data.strides

    def write(self, rows: slice, block: Array) -> None:
        with self.on_own_stream(self._cupy):
            # The block may be a pinned buffer that is about to be refilled.
            self.data[rows] = self._cupy.asarray(block, blocking=True)
            self._settle()

    @contextmanager
    def on_own_stream(self, cupy: Any) -> Iterator[None]:
        with (
            cupy.cuda.Device(self.gpu),
            using_stream(cupy, self._stream),
            cupy.cuda.using_allocator(self._allocator),
        ):
            yield

    def on_gpu(self, cupy: Any, rows: slice, columns: slice, dtype: DType) -> Array:
        current = self._cupy.cuda.get_current_stream()
        if current.ptr != self._stream.ptr:  # as when it holds the weights for a tensor
            current.wait_event(self._stream.record())
        return self._part(rows, columns) if self.is_dense else self.data

    def is_being_captured(self) -> bool:
        with self._device:
            return bool(self._stream.is_capturing())

    def assign(self, rows: slice, other: Matrix) -> None:
        with self.on_own_stream(self._cupy):
            super().assign(rows, other)

    def _settle(self) -> None:
        """No other thread can wait for a thread's own stream, so its work is finished here."""
        if self.stream_id == PER_THREAD_STREAM and not self._stream.is_capturing():
            self._stream.synchronize()


class CupySparseMatrix(CupyMatrix):
    """cupyx's sparse formats, as CSR. `on_gpu` gives that whole, for the backend to make dense."""

    is_dense = False

    def __init__(self, data: Any) -> None:
        with data.data.device:
            # The check waits, which would break a graph's capture before the call is refused.
            is_captured = sys.modules["cupy"].cuda.get_current_stream().is_capturing()
            super().__init__(data.tocsr() if is_captured else checked_csr(data), data.data.device)

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        with self.on_own_stream(self._cupy):
            return np.asarray(self._part(rows, columns).get().toarray())

    def section(self, rows: slice) -> Self:
        with self.on_own_stream(self._cupy):  # this copies, onto whichever device is current
            return super().section(rows)

    def layout(self) -> None:
        return None


def is_cupy_sparse(value: object) -> bool:
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def from_cudf(data: Any) -> Matrix:
    """A frame or series of numbers. A null becomes NaN, so that its row is named."""
    columns = [data[name] for name in data.columns] if data.ndim == 2 else [data]
    if any(column.null_count for column in columns):
        return CupyMatrix(data.astype("float64").to_cupy(na_value=float("nan")))
    return CupyMatrix(data.to_cupy())
