"""The module itself."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import FLOAT32, FLOAT64, Floats, Precision, check_precision
from gpupca.base.locks import locked
from gpupca.base.memo import remembered
from gpupca.gather.moments import Moments, accumulator_of
from gpupca.inputs import adapt
from gpupca.model.estimator import PCA, fitted_of
from gpupca.model.fitted import Fitted
from gpupca.solve.assemble import Summary
from gpupca.solve.options import Options, gathering_precision
from gpupca.solve.run import solve_sums
from gpupca.sums import checked_keep
from gpupca.torch import ranks, weights
from gpupca.torch.statistics import Statistics, host_tensors

WHITENINGS = (False, True, "zca")  # a checkpoint holds the place in this
Selector: TypeAlias = Callable[[Any], Tensor] | int | str | None


class PCALayer(nn.Module):
    """Projects onto principal components that it gathers from your batches.

    It has no parameters. `update` gathers, `solve` sets the projection, and `forward` applies it
    in plain PyTorch.

    Parameters
    ----------
    n_features, n_components : int
        The width of its input, d, and the components to keep, k; by default all.
    whiten : bool or "zca"
        Divide each score by √(λ + eps). "zca" then rotates back, to give d outputs and not k.
    center : bool
        If false, decompose the second moment about the origin.
    eps : float
    precision : "auto", "double" or "fast"
        As for `PCA`. With "double", the buffers are float64.
    dim : int
        The axis of the features: 1 for images of shape (N, C, H, W).

    Attributes
    ----------
    weight : Tensor of shape (outputs, d)
    bias : Tensor of shape (outputs,)
        The output is x @ weightᵀ + bias.
    mean : Tensor of shape (d,)
    centred_bias : Tensor of shape (outputs,)
        The output is equally (x − mean) @ weightᵀ + centred_bias, which keeps more digits.

    Examples
    --------
    >>> import torch
    >>> layer = gpupca.torch.PCALayer(2, 1)
    >>> layer.update(torch.tensor([[0.0, 0], [3, 4], [6, 8]]))
    >>> layer.solve()(torch.tensor([9.0, 12]))
    tensor([10.])
    """

    weight: Tensor
    bias: Tensor
    mean: Tensor
    centred_bias: Tensor
    # Here too, for a layer that was pickled without them.
    dim: int = -1
    _is_zca: bool = False
    _scale: Floats | None = None  # of each column in the last solve, if known

    def __init__(
        self,
        n_features: int,
        n_components: int | None = None,
        *,
        whiten: bool | Literal["zca"] = False,
        center: bool = True,
        eps: float = 0.0,
        precision: Precision = "auto",
        dim: int = -1,
    ) -> None:
        super().__init__()
        n_components = n_features if n_components is None else n_components
        whole = isinstance(n_features, Integral) and isinstance(n_components, Integral)
        if not (whole and 0 < n_components <= n_features):
            raise ValueError(
                f"n_components must be a whole number from 1 to n_features={n_features!r}, "
                f"not {n_components!r}"
            )
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, not {eps!r}")
        self._is_zca = isinstance(whiten, str) and whiten == "zca"
        if not (self._is_zca or isinstance(whiten, bool | np.bool_)):
            raise ValueError(f"whiten must be True, False or 'zca', not {whiten!r}")
        if not isinstance(dim, int | Integral):
            raise ValueError(f"dim must be a whole number, not {dim!r}")
        check_precision(precision)
        self.n_features, self.n_components = d, k = int(n_features), int(n_components)
        self.dim, self._eps = int(dim), float(eps)
        self._options = Options(k, bool(whiten), bool(center))
        self._precision = gathering_precision(precision, bool(whiten))
        self._statistics = Statistics(d, self._precision)
        self._solved = self._folded = False
        dtype = torch.float64 if precision == "double" else torch.float32
        outputs = d if self._is_zca else k
        shapes = {
            "weight": (outputs, d),
            "bias": (outputs,),
            "mean": (d,),
            "centred_bias": (outputs,),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    @classmethod
    def from_pca(cls, pca: PCA, *, dim: int = -1) -> Self:
        """A solved layer equal to `pca.transform`. It goes on from the model's moments, if any."""
        fitted, sizes = fitted_of(pca), (pca.n_features_in_, pca.n_components_)
        layer = cls(*sizes, whiten=fitted.options.whiten, precision=pca.precision, dim=dim)
        layer._start_from(fitted)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        """Scores in the dtype of `x`, worked out in float32 or wider even under autocast."""
        self._check_solved()
        # Autograd keeps the matrix, and `solve` may write over the buffer before it is used.
        # The compiler would drop a plain `clone`.
        weight = self.weight * 1 if x.requires_grad else self.weight
        if self._folded:
            return self._mapped(x, None, weight, self.bias)
        return self._mapped(x, self.mean, weight, self.centred_bias)

    def inverse(self, y: Tensor) -> Tensor:
        """The rows that these outputs stand for."""
        self._check_solved()
        return self._mapped(y, self.centred_bias, self._inverse_weight(), self.mean)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Gather a batch, but for where `mask`, of its shape without the features' axis, is 0.

        This never waits for the device. A batch with NaN or infinity is skipped, and `solve` warns.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor, not {type(x).__name__}")
        x = self._features_last(x.detach(), self.n_features)
        rows, keep = x.reshape(-1, self.n_features), None
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"mask must have shape {tuple(x.shape[:-1])}, not {tuple(mask.shape)}"
                )
            # Compared first, so that the copy is not of a pinned buffer that will be refilled.
            keep = (mask != 0).to(x.device, non_blocking=x.is_cuda).reshape(-1)
            if x.is_cpu:
                rows, keep = rows[keep], None
            else:  # picking rows would wait for their number; the padding itself may be NaN
                rows = rows if rows.is_floating_point() or rows.itemsize == 1 else rows.double()
                rows = rows.masked_fill(~keep[:, None], 0)
        self._statistics.local.update(rows, keep)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def forget(self, keep: float) -> None:
        """Multiply the weight of all that was gathered by `keep`, with no wait.

        Every rank should do so alike between one `sync` and the next.
        """
        self._statistics.forget(checked_keep(keep))

    @locked
    def sync(self) -> None:
        """Fold every rank's own sums into the shared ones. All ranks must call this together."""
        self._statistics.sync(self.weight.device)

    @locked
    def solve(self, *, align: bool = False) -> Self:
        """Set the projection in place from all that was gathered. All ranks must call this.

        With `align`, its outputs are rotated to lie closest to those of the last projection.
        """
        self.sync()
        if skipped := self._statistics.take_skipped():
            message = f"{skipped:,} batch(es) held NaN or infinity, and were skipped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        basis = solve_sums(self._statistics.shared.near(adapt(self.weight)), self._options).basis
        last = _on_host(self.weight) if align and self._solved else None
        values = self._buffer_values(weights.turned(basis, self._eps, self._is_zca, last))
        # Eigensolvers differ in their last bits between machines, so rank 0 speaks for all.
        self._set_projection(ranks.broadcast(values, 0, self.weight.device), basis.scale)
        return self

    @locked
    def fit(self, loader: Iterable[Any], select: Selector = None, *, mask: Selector = None) -> Self:
        """Start afresh, gather every batch, and solve.

        `select` and `mask` take those from a batch: an index, a key or a function. By default
        the features are the batch itself, or the first item of a tuple.
        """
        before = self._statistics
        self.reset()
        try:
            for batch in [loader] if isinstance(loader, Tensor) else loader:
                x = _selected(batch, select)
                x = x if self.weight.is_cpu else x.to(self.weight.device)
                self.update(x, None if mask is None else _selected(batch, mask))
            return self.solve()
        except BaseException:
            self._statistics = before
            raise

    @locked
    def reset(self) -> None:
        """Forget the statistics. The projection stays until the next `solve`."""
        self._statistics = Statistics(self.n_features, self._precision)

    def to_linear(self) -> nn.Linear:
        """The same map on the last axis. The mean is in its bias, which costs digits if large."""
        self._check_solved()
        linear = nn.Linear(self.n_features, len(self.weight), device="meta")
        linear.weight, linear.bias = (
            nn.Parameter(self.weight.clone()),
            nn.Parameter(self.bias.clone()),
        )
        return linear

    @locked
    def to_pca(self) -> PCA:
        """A model of all that this rank holds. It warns if its scores are not the layer's."""
        moments = Moments()
        if (sums := self._statistics.known()) is not None:
            accumulator_of(moments).adopt(sums, None)
        pca = PCA(**vars(self._options), precision=self._precision).fit_moments(moments)
        if self._solved and not self._projects_as(fitted_of(pca).affine()):
            warnings.warn(
                "this model's scores differ from the layer's outputs: a PCA has no eps, ZCA or "
                "alignment, and takes in rows since the last solve(). to_linear() is the same map",
                UserWarning,
                stacklevel=2,
            )
        return pca

    def extra_repr(self) -> str:
        whiten = WHITENINGS[int(self._solve_options()["whiten"])]
        axis = "" if self.dim == -1 else f", dim={self.dim}"
        return f"{self.n_features}, {self.n_components}, whiten={whiten!r}{axis}"

    def _start_from(self, fitted: Fitted) -> None:
        self._options = replace(fitted.options, n_components=self.n_components)
        shared = None if fitted.moments is None else accumulator_of(fitted.moments).on_host()
        self._statistics = Statistics(self.n_features, self._precision, shared)
        self._set_projection(self._buffer_values(fitted.affine()), fitted.basis.scale)

    def _check_solved(self) -> None:
        if not self._solved:
            raise RuntimeError("this PCALayer has no projection yet; call solve() or fit() first")

    def _features_last(self, x: Tensor, width: int) -> Tensor:
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] != width:
            wanted = f"shape (..., {width})" if self.dim == -1 else f"{width} along dim {self.dim}"
            raise ValueError(f"expected {wanted}, not {tuple(x.shape)}")
        return x if self.dim == -1 else x.movedim(self.dim, -1)

    def _mapped(self, x: Tensor, shift: Tensor | None, matrix: Tensor, bias: Tensor) -> Tensor:
        """(x − shift) @ matrixᵀ + bias, along the features' axis."""
        dtype, device = torch.promote_types(x.dtype, matrix.dtype), x.device.type
        # PyTorch 2.11 cannot trace this question, and compiles only for devices where it holds.
        can_autocast = torch.compiler.is_compiling() or torch.amp.is_autocast_available(device)
        autocast = can_autocast and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if autocast else nullcontext():
            rows = self._features_last(x, matrix.shape[1]).to(dtype)
            rows = rows if shift is None else rows - shift
            y = nn.functional.linear(rows, matrix.to(dtype), bias.to(dtype))
        if self.dim != -1:
            y = y.movedim(-1, self.dim)
            y = y.contiguous() if x.is_contiguous() else y
        return y.to(x.dtype) if x.is_floating_point() else y

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _inverse_weight(self) -> Tensor:
        """From the weight as it is now, since checkpoints hold nothing else of the last solve."""
        scale = self._scale if self._options.standardize else np.ones(self.n_features)
        if scale is None:
            raise RuntimeError("this checkpoint lacks its columns' scales; call solve() first")
        weight = self.weight

        @torch.inference_mode(False)
        def build() -> tuple[Tensor, Tensor]:
            inverse = weights.inverse_of(_on_host(weight), scale, self.n_components)
            return weight.clone(), torch.from_numpy(inverse).to(weight.dtype).to(weight.device)

        place = weight.device, weight.dtype
        return remembered(self, place, build, lambda built: torch.equal(built[0], weight))[1]

    def _projects_as(self, affine: Affine) -> bool:
        mine, theirs = _on_host(self.weight), affine.matrix.T
        limits = 1e-4 * np.abs(theirs).max(axis=1, keepdims=True)
        return mine.shape == theirs.shape and bool((np.abs(mine - theirs) <= limits).all())

    def _buffer_values(self, affine: Affine) -> dict[str, Tensor]:
        mean, remainder = affine.split_shift(FLOAT64 if self.mean.itemsize == 8 else FLOAT32)
        values = {
            "weight": affine.matrix.T,
            "bias": affine.folded_bias(),
            "mean": mean,
            "centred_bias": affine.bias_for(remainder),
            "folded": float(affine.foldable),
        }
        return host_tensors(values)

    def _set_projection(self, values: Mapping[str, Tensor], scale: Floats) -> None:
        values = {name: value.to(self.weight.dtype) for name, value in values.items()}
        if not all(value.isfinite().all() for value in values.values()):
            raise ValueError("the projection overflows float32; use precision='double'")
        for name, buffer in self.named_buffers():
            buffer.copy_(values[name])
        self._solved, self._folded, self._scale = True, bool(values["folded"]), scale.copy()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)` and `.double()`, but keep the digits that `.half()` would lose."""

        def without_narrowing(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.itemsize < 4 else moved

        super()._apply(without_narrowing, recurse)  # type: ignore[no-untyped-call]
        return self

    def _other_state(self) -> dict[str, Tensor]:
        flags = {"solved": torch.tensor(self._solved), "folded": torch.tensor(self._folded)}
        return flags | host_tensors(self._solve_options()) | self._statistics.state()

    def _solve_options(self) -> dict[str, float]:
        options = {"eps": self._eps, "whiten": bool(self._options.whiten) + self._is_zca}
        names = ("center", "standardize", "ddof")
        return options | {name: float(getattr(self._options, name)) for name in names}

    def _load_options(self, saved: Mapping[str, float]) -> None:
        """The constructor's arguments stand. The others came by `from_pca`, so are taken over."""
        own = self._solve_options()
        spelled = {"whiten": lambda v: WHITENINGS[min(int(v), 2)], "center": bool, "eps": float}
        for name, spell in spelled.items():
            if not math.isclose(saved[name], own[name], rel_tol=1e-6):
                warnings.warn(
                    f"the checkpoint has {name}={spell(saved[name])!r}, but the next solve() will "
                    f"use this layer's {name}={spell(own[name])!r}",
                    UserWarning,
                    stacklevel=2,
                )
        standardize, ddof = bool(saved["standardize"]), saved["ddof"]
        self._options = replace(self._options, standardize=standardize, ddof=ddof)
        self._scale, shared = None, self._statistics.shared
        if standardize and shared.weight >= ddof + 1:
            self._scale = Summary.of(shared, self._options).scale(self._options)

    @locked
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._other_state().items()})

    @locked
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        expected, problems = self._other_state(), len(missing_keys) + len(error_msgs)
        found = {name: state_dict.pop(prefix + name, None) for name in expected}
        for name, value in found.items():
            if value is None:
                missing_keys.append(prefix + name)
            elif value.shape != expected[name].shape:
                error_msgs.append(f"size mismatch for {prefix}{name}: {tuple(value.shape)}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if problems == len(missing_keys) + len(error_msgs):
            self._solved, self._folded = bool(found.pop("solved")), bool(found.pop("folded"))
            self._statistics.load(found)
            self._load_options({name: float(found[name]) for name in self._solve_options()})


def _on_host(tensor: Tensor) -> Floats:
    values: Floats = tensor.detach().cpu().double().numpy()
    return values


def _selected(batch: Any, selector: Selector) -> Any:
    if callable(selector):
        return selector(batch)
    if selector is None and isinstance(batch, Mapping):
        raise TypeError(f"say which of {list(batch)} holds the features, with select=")
    if selector is None:
        return batch[0] if isinstance(batch, tuple | list) else batch
    return batch[selector]
