"""The part of a layer that runs in a model: its buffers, and the map that they define."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import FLOAT32, FLOAT64, Floats

Map: TypeAlias = tuple[Tensor | None, Tensor, Tensor]  # (x − shift) @ matrixᵀ + bias

UNSOLVED = "this PCALayer has no projection yet; call solve() or fit() first"
CAST = (
    "this PCALayer's projection was cast to {}, which spoils it, and no exact copy is left; "
    "keep its tensors in float32, or fit() it again"
)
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
    # `solved` and `folded` as the host last saw them, so that `forward` need not wait for a GPU.
    _solved = _folded = _is_current = False
    # Views of the buffers, which outlive a cast that replaces their data. A new map has a new dict.
    _exact: dict[str, Tensor]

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
        self._exact = self._views()

    def _map(self, is_kept: bool) -> Map:
        """If it `is_kept`, as by autograd, a copy: `solve` may write over the buffers meanwhile."""
        is_folded = self._folded and not self._is_recorded()  # a graph outlives the choice
        shift, bias = (None, self.bias) if is_folded else (self._centre(), self.centred_bias)
        # The compiler would drop a plain `clone`.
        return (shift, self.weight * 1, bias * 1) if is_kept else (shift, self.weight, bias)

    def _mapped(self, x: Tensor, affine: Map, is_forward: bool = False) -> Tensor:
        """Along the features' axis."""
        shift, matrix, bias = affine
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

    def _features_last(self, x: Tensor, width: int) -> Tensor:
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] != width:
            wanted = f"shape (..., {width})" if self.dim == -1 else f"{width} along dim {self.dim}"
            raise ValueError(f"expected {wanted}, not {tuple(x.shape)}")
        return x if self.dim == -1 else x.movedim(self.dim, -1)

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
        if self._is_recorded() or (weight := self.weight).is_meta:
            return self._solved
        self._catch_up()
        if weight.itemsize < 4:
            if float(self.solved):
                raise RuntimeError(CAST.format(weight.dtype))
            self._write({})
        if weight.is_cpu or not self._is_current:
            solved, folded = float(self.solved), float(self.folded)
            seen = {"_solved": solved > LEAST_SOLVED, "_folded": folded > 0.999 * solved > 0}
            vars(self).update(seen, _is_current=True)
        return self._solved

    def _is_recorded(self) -> bool:
        """Into a graph, where the host cannot read a buffer."""
        return is_traced() or (self.weight.is_cuda and torch.cuda.is_current_stream_capturing())

    def _catch_up(self) -> None:
        """With whatever replaced the buffers without asking, as FSDP's `buffer_dtype` does."""
        if self.weight.data_ptr() != self._exact["weight"].data_ptr():
            self._undo_cast(self._exact)

    def _undo_cast(self, exact: Mapping[str, Tensor]) -> bool:
        """Put these values back, if the buffers are what a cast would leave of them."""
        now = self._views()
        can_compare = exact.keys() == now.keys() and not (
            exact["weight"].is_meta or self.weight.is_meta
        )
        is_cast = can_compare and any(
            all(torch.equal(exact[name].to(narrow).to(own), own) for name, own in now.items())
            for narrow in (torch.bfloat16, torch.float16)
        )
        if is_cast:
            self._write(exact)
        self._exact, self._is_current = self._views(), False
        return is_cast

    def _buffer_values(self, affine: Affine) -> dict[str, Floats]:
        mean, remainder = affine.split_shift(FLOAT64 if self.mean.itemsize == 8 else FLOAT32)
        return {
            "weight": affine.matrix.T,
            "bias": affine.folded_bias(),
            "mean": mean,
            "centred_bias": affine.bias_for(remainder),
            "solved": np.array(1.0),
            "folded": np.array(float(affine.foldable)),
        }

    def _set_buffers(self, values: Mapping[str, Floats]) -> None:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        tensors = {name: torch.tensor(v, dtype=dtype, device="cpu") for name, v in values.items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            raise ValueError("the projection overflows float32; use precision='double'")
        self._write(tensors)
        self._solved, self._folded, self._is_current = True, bool(values["folded"]), True

    def _write(self, values: Mapping[str, Tensor]) -> None:
        """In place, but that buffers which were cast are widened again."""
        dtype = values["weight"].dtype if values else torch.float32
        with torch.inference_mode(False):
            for buffer in self.buffers():
                if buffer.itemsize < 4:
                    buffer.data = buffer.to(torch.promote_types(dtype, torch.float32))
        with torch.inference_mode():  # which the buffers may have been made in
            for name, value in values.items():
                getattr(self, name).copy_(value)
        self._exact = self._views()

    def _views(self) -> dict[str, Tensor]:
        return {name: own.detach() for name, own in self.named_buffers() if own.is_floating_point()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)` and `.double()`, but keep the digits that `.half()` would lose."""

        def without_narrowing(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if tensor.is_meta and not moved.is_meta:  # `to_empty`
                moved.zero_()
            return tensor.to(moved.device) if moved.itemsize < min(4, tensor.itemsize) else moved

        self._catch_up()
        super()._apply(without_narrowing, recurse)  # type: ignore[no-untyped-call]
        self._exact = self._views()
        return self


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def on_host(tensor: Tensor) -> Floats:
    values: Floats = tensor.detach().cpu().double().numpy()
    return values
