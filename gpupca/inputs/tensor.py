"""PyTorch tensors as matrices. Imported only once a tensor has been seen."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from gpupca.base.dtypes import Array, DType, HostArray, named
from gpupca.inputs.cupy_matrix import using_stream
from gpupca.inputs.matrix import ALL, Matrix


class TensorMatrix(Matrix):
    is_tensor = True

    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError("sparse and quantized tensors are not supported; pass a dense one")
        if isinstance(tensor, torch.masked.MaskedTensor):
            raise ValueError("a MaskedTensor's mask would be lost; drop or fill its masked entries")
        super().__init__(tensor.detach(), _dtype_of(tensor.dtype))
        self.is_thread_bound = not (tensor.is_cpu or tensor.is_cuda)
        if tensor.is_cuda:
            self.gpu = tensor.get_device()
            self.stream = torch.cuda.current_stream(self.gpu)
            self.stream_id = self.stream.cuda_stream

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        if self.data.is_cpu and self.data.ndim == 2:  # NumPy slices sooner than PyTorch
            return as_numpy(self.data)[rows, columns]
        with self._current():
            return as_numpy(self._part(rows, columns).cpu())

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Matrix:
        return TensorMatrix(self.data.new_empty(shape, dtype=getattr(torch, dtype.name)))

    def window(self, rows: slice) -> Array | None:
        return as_numpy(self.data[rows]) if self.data.is_cpu else None

    def layout(self) -> tuple[int, tuple[int, ...]] | None:
        return self.data.data_ptr(), tuple(s * self.dtype.itemsize for s in self.data.stride())

    def write(self, rows: slice, block: Array) -> None:
        raw = torch.from_numpy(block.view(np.uint8))
        # Inference mode is per thread, and is needed to write to a tensor made under it.
        with self._current(), torch.inference_mode():
            self.data[rows] = raw.view(self.data.dtype)

    @contextmanager
    def on_own_stream(self, cupy: Any) -> Iterator[None]:
        """Queue CuPy's work on PyTorch's stream, and take its memory from PyTorch's pool.

        With two pools, scratch that CuPy kept would be lost to the training job, and handing it
        back to the driver would wait for the device.
        """
        cuda = cupy.cuda

        def allocate(size: int) -> Any:
            with as_memory_error():
                owner = self.data.new_empty(size, dtype=torch.uint8)
            memory = cuda.UnownedMemory(owner.data_ptr(), size, owner, self.gpu)
            return cuda.MemoryPointer(memory, 0)

        pointer = self.stream_id or 1  # 0 could be read as the per-thread stream; 1 cannot
        if hasattr(cuda.Stream, "from_external"):
            stream = cuda.Stream.from_external(_StreamHandle(pointer))
        else:  # CuPy 13
            stream = cuda.ExternalStream(pointer, self.gpu)
        with (
            torch.cuda.device(self.gpu),
            self._current(),
            using_stream(cupy, stream),
            cuda.using_allocator(allocate),
        ):
            yield

    def on_gpu(self, cupy: Any, rows: slice, columns: slice, dtype: DType) -> Array:
        current = cupy.cuda.get_current_stream()
        with torch.cuda.device(self.gpu), self._current(), as_memory_error():
            part = self._part(rows, columns).to(getattr(torch, dtype.name))
            if current.ptr == (self.stream_id or 1):
                return cupy.from_dlpack(part)
            # As for the weights of another library's rows. PyTorch exports only to some streams.
            with self.on_own_stream(cupy):
                exported = cupy.from_dlpack(part)
                current.wait_event(cupy.cuda.get_current_stream().record())
        if dtype != self.dtype:  # PyTorch would reuse its copy with no regard for this stream
            exported = exported.copy()
            current.synchronize()
        return exported

    def is_being_captured(self) -> bool:
        if self.gpu is None or not torch.cuda.is_initialized():
            return False
        with torch.cuda.device(self.gpu):
            return torch.cuda.is_current_stream_capturing()

    def _current(self) -> AbstractContextManager[object]:
        return nullcontext() if self.gpu is None else torch.cuda.stream(self.stream)


@functools.cache
def _dtype_of(dtype: torch.dtype) -> DType:
    return named(str(dtype).removeprefix("torch."))


def as_numpy(tensor: torch.Tensor) -> HostArray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_dtype_of(tensor.dtype))
    return tensor.numpy()


@contextmanager
def as_memory_error() -> Iterator[None]:
    """So that the backend goes on with smaller blocks."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"PyTorch has no room for gpupca's arrays: {error}") from error


class _StreamHandle:
    """The CUDA stream protocol, which older PyTorch streams lack."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer
