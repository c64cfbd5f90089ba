"""The part of a layer that runs in a model: its buffers, and the map that they define."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import FLOAT32, FLOAT64, Floats
from gpupca.torch.tallies import host_tensors

UNSOLVED = "this PCALayer has no projection yet; call solve() or fit() first"
LEAST_SOLVED = 1e-6


class Projection(nn.Module):
    """All of the map is in floating-point buffers, so that whatever loads or averages a model's
    tensors leaves it right. `solved` is 1; in a moving average, the share that has been solved."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    centred_bias: Tensor
    solved: Tensor
    folded: Tensor  # 1 if the mean is small enough to be left to the bias
    fill: Tensor | None  # these two are only in a layer from a model that has them
    normalize: Tensor | None
    # The last two buffers as the host last saw them, so that `forward` need not wait for a GPU.
    _solved = _folded = _is_current = False

    def __init__(self, d: int, outputs: int, dtype: torch.dtype, dim: int) -> None:
        super().__init__()
        self.dim = dim
        shapes = {"weight": (outputs, d), "bias": (outputs,), "mean": (d,)}
        shapes |= {"centred_bias": (outputs,)}
        with torch.inference_mode(False):
            for name, shape in (*shapes.items(), ("solved", ()), ("folded", ())):
                self.register_buffer(name, torch.zeros(shape, dtype=dtype))
        self.register_buffer("fill", None)
        self.register_buffer("normalize", None)

    def to_linear(self) -> nn.Linear:
        """The same map on the last axis. The mean is in its bias, which costs digits if large."""
        self._check_solved()
        if self._prepares:
            raise ValueError("this layer normalizes or fills its rows, which nn.Linear cannot")
        linear = nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        linear.weight, linear.bias = (nn.Parameter(t.clone()) for t in (self.weight, self.bias))
        return linear

    def _projected(self, x: Tensor) -> Tensor:
        # Autograd keeps the matrix, and `solve` may write over the buffer before it is used.
        # The compiler would drop a plain `clone`.
        weight = self.weight * 1 if x.requires_grad else self.weight
        if self._folded and not self._is_recorded():  # a graph outlives the choice
            return self._mapped(x, None, weight, self.bias, True)
        return self._mapped(x, self._centre(), weight, self.centred_bias, True)

    @property
    def _prepares(self) -> bool:
        return self._buffers["fill"] is not None or self._buffers["normalize"] is not None

    def _prepared(self, rows: Tensor) -> Tensor:
        """As a `Preparation` would give them, along the last axis; but with gradients."""
        if not self._prepares:
            return rows
        rows = rows.to(torch.promote_types(rows.dtype, self.weight.dtype))
        if self.fill is not None:
            rows = torch.where(rows.isnan(), self.fill, rows)
        if self.normalize is None:
            return rows
        largest = rows.detach().abs().amax(-1, keepdim=True)  # first, so that no square overflows
        return nn.functional.normalize(rows / (largest + (largest == 0)), dim=-1, eps=0.5)

    def _centre(self) -> Tensor:
        return self.mean / self.solved.clamp_min(LEAST_SOLVED)

    def _check_solved(self) -> None:
        if not self._is_solved():
            if not self._is_recorded():
                raise RuntimeError(UNSOLVED)
            torch._assert_async(self.solved > LEAST_SOLVED, UNSOLVED)  # noqa: SLF001

    def _is_solved(self) -> bool:
        if self._is_recorded() or self.weight.is_meta:
            return self._solved
        if self.weight.itemsize < 4:
            self._widen()
        if self.weight.is_cpu or not (self._solved and self._is_current):
            solved, folded = float(self.solved), float(self.folded)
            seen = {"_solved": solved > LEAST_SOLVED, "_folded": folded > 0.999 * solved > 0}
            vars(self).update(seen, _is_current=True)
        return self._solved

    def _is_recorded(self) -> bool:
        """Into a graph, where the host cannot read a buffer."""
        return is_traced() or (self.weight.is_cuda and torch.cuda.is_current_stream_capturing())

    def _widen(self) -> None:
        """FSDP's `buffer_dtype` and `from_pretrained(dtype=...)` cast buffers without asking."""
        if float(self.solved):
            warnings.warn(
                f"this PCALayer's projection was cast to {self.weight.dtype}, and so has lost "
                "digits; its statistics have not, so solve() restores them",
                RuntimeWarning,
                stacklevel=2,
            )
        with torch.inference_mode(False):
            for buffer in self.buffers():
                buffer.data = buffer.float()

    def _features_last(self, x: Tensor, width: int) -> Tensor:
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] != width:
            wanted = f"shape (..., {width})" if self.dim == -1 else f"{width} along dim {self.dim}"
            raise ValueError(f"expected {wanted}, not {tuple(x.shape)}")
        return x if self.dim == -1 else x.movedim(self.dim, -1)

    def _mapped(
        self,
        x: Tensor,
        shift: Tensor | None,
        matrix: Tensor,
        bias: Tensor,
        is_forward: bool = False,
    ) -> Tensor:
        """(x − shift) @ matrixᵀ + bias, along the features' axis."""
        dtype, device = torch.promote_types(x.dtype, matrix.dtype), x.device.type
        # PyTorch 2.11 cannot trace this question, and compiles only for devices where it holds.
        can_autocast = torch.compiler.is_compiling() or torch.amp.is_autocast_available(device)
        autocast = can_autocast and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if autocast else nullcontext():
            rows = self._features_last(x, matrix.shape[1]).to(dtype)
            rows = self._prepared(rows) if is_forward else rows
            rows = rows if shift is None else rows - shift
            y = nn.functional.linear(rows, matrix.to(dtype), bias.to(dtype))
        if self.dim != -1:
            y = y.movedim(-1, self.dim)
            y = y.contiguous() if x.is_contiguous() else y
        return y.to(x.dtype) if x.is_floating_point() else y

    def _projects_as(self, affine: Affine) -> bool:
        mine, theirs = on_host(self.weight), affine.matrix.T
        limits = 1e-4 * np.abs(theirs).max(axis=1, keepdims=True)
        return mine.shape == theirs.shape and bool((np.abs(mine - theirs) <= limits).all())

    def _buffer_values(self, affine: Affine) -> dict[str, Tensor]:
        mean, remainder = affine.split_shift(FLOAT64 if self.mean.itemsize == 8 else FLOAT32)
        values = {
            "weight": affine.matrix.T,
            "bias": affine.folded_bias(),
            "mean": mean,
            "centred_bias": affine.bias_for(remainder),
            "solved": 1.0,
            "folded": float(affine.foldable),
        }
        return host_tensors(values)

    def _set_buffers(self, values: Mapping[str, Tensor]) -> None:
        if self.weight.itemsize < 4:
            self.solved.zero_()
            self._widen()
        values = {name: value.to(self.weight.dtype) for name, value in values.items()}
        if not all(value.isfinite().all() for value in values.values()):
            raise ValueError("the projection overflows float32; use precision='double'")
        with torch.inference_mode():  # which the buffers may have been made in
            for name, value in values.items():
                getattr(self, name).copy_(value)
        self._solved, self._folded, self._is_current = True, bool(values["folded"]), True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)` and `.double()`, but keep the digits that `.half()` would lose."""

        def without_narrowing(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if tensor.is_meta and not moved.is_meta:  # `to_empty`
                moved.zero_()
            return tensor.to(moved.device) if moved.itemsize < min(4, tensor.itemsize) else moved

        super()._apply(without_narrowing, recurse)  # type: ignore[no-untyped-call]
        return self


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def on_host(tensor: Tensor) -> Floats:
    values: Floats = tensor.detach().cpu().double().numpy()
    return values
