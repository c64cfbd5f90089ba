"""The NumPy functions that shared arithmetic calls as `backend.xp`, for tensors on one device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    name = np.dtype(dtype).name
    found: torch.dtype = getattr(torch, "int32" if name == "uint16" else name)  # uint16 has no >>
    return found


class Arrays:
    """None of these waits for the device, or depends on PyTorch's default dtype and device."""

    clip = staticmethod(torch.clip)
    concatenate = staticmethod(torch.concatenate)
    copy = staticmethod(torch.clone)
    isfinite = staticmethod(torch.isfinite)
    max = staticmethod(torch.amax)
    multiply = staticmethod(torch.multiply)
    sqrt = staticmethod(torch.sqrt)
    where = staticmethod(torch.where)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self._device)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Tensor:
        return self.empty(shape, dtype).zero_()

    def arange(self, stop: int, dtype: Any) -> Tensor:
        return torch.arange(stop, dtype=torch_dtype(dtype), device=self._device)

    def argpartition(self, values: Tensor, kth: int, axis: int) -> Tensor:
        """Only the places up to `kth`."""
        return values.topk(kth + 1, dim=axis, largest=False, sorted=False).indices

    def astype(self, values: Tensor, dtype: Any) -> Tensor:
        return values.to(torch_dtype(dtype), copy=True)

    def fmax(self, values: Tensor, least: Tensor | float, out: Tensor | None = None) -> Tensor:
        return torch.fmax(values, _as_tensor(least, values), out=out)

    def fmin(self, values: Tensor, most: Tensor | float, out: Tensor | None = None) -> Tensor:
        return torch.fmin(values, _as_tensor(most, values), out=out)

    def searchsorted(self, edges: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(edges, values.contiguous())

    def take(self, values: Tensor, places: Tensor, axis: int = 0) -> Tensor:
        return values[(slice(None),) * axis + (places,)]

    def take_along_axis(self, values: Tensor, places: Tensor, axis: int) -> Tensor:
        return values.gather(axis, places)


def _as_tensor(value: Tensor | float, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else like.new_full((), value)
