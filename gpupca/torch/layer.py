"""The module itself."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from gpupca.basis import Basis
from gpupca.dtypes import FLOAT32, FLOAT64, Precision, check_precision
from gpupca.estimator import PCA, fitted_of
from gpupca.fitted import Fitted
from gpupca.inputs import adapt
from gpupca.moments import accumulator_of
from gpupca.solve import Options, Problem, choose, gathering_precision
from gpupca.torch.statistics import Statistics, broadcast

Selector: TypeAlias = Callable[[Any], Tensor] | int | str | None


class PCALayer(nn.Module):
    """Projects onto principal components that it gathers from your batches.

    It has no parameters. `update` gathers, `solve` sets the projection, and `forward` applies it
    in plain PyTorch.

    Parameters
    ----------
    n_features, n_components : int
        The widths of its input and output, d and k.
    whiten : bool
        Divide each score by √(λ + eps).
    center : bool
        If false, decompose the second moment about the origin.
    eps : float
    precision : "auto", "double" or "fast"
        As for `PCA`. With "double", the buffers are float64.

    Attributes
    ----------
    weight : Tensor of shape (k, d)
    bias : Tensor of shape (k,)
        The output is x @ weightᵀ + bias.
    mean : Tensor of shape (d,)
    centred_bias : Tensor of shape (k,)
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

    def __init__(
        self,
        n_features: int,
        n_components: int,
        *,
        whiten: bool = False,
        center: bool = True,
        eps: float = 0.0,
        precision: Precision = "auto",
    ) -> None:
        super().__init__()
        whole = isinstance(n_features, Integral) and isinstance(n_components, Integral)
        if not (whole and 0 < n_components <= n_features):
            raise ValueError(
                f"n_components must be a whole number from 1 to n_features={n_features!r}, "
                f"not {n_components!r}"
            )
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, not {eps!r}")
        check_precision(precision)
        self.n_features, self.n_components = d, k = int(n_features), int(n_components)
        self._options, self._eps = Options(k, whiten, center), float(eps)
        self._precision = gathering_precision(precision, whiten)
        self._statistics = Statistics(d, self._precision)
        self._solved = self._folded = False
        dtype = torch.float64 if precision == "double" else torch.float32
        for name, shape in {
            "weight": (k, d),
            "bias": (k,),
            "mean": (d,),
            "centred_bias": (k,),
        }.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    @classmethod
    def from_pca(cls, pca: PCA) -> Self:
        """A solved layer equal to `pca.transform`. It goes on from the model's moments, if any."""
        fitted = fitted_of(pca)
        whiten = fitted.options.whiten
        layer = cls(pca.n_features_in_, pca.n_components_, whiten=whiten, precision=pca.precision)
        layer._start_from(fitted)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        """Scores in the dtype of `x`, worked out in float32 or wider even under autocast."""
        self._check_solved()
        self._check_width(x)
        dtype, device = torch.promote_types(x.dtype, self.weight.dtype), x.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if autocast else nullcontext():
            rows, bias = x.to(dtype), self.bias
            if not self._folded:
                rows, bias = rows - self.mean, self.centred_bias
            scores = nn.functional.linear(rows, self.weight.to(dtype), bias.to(dtype))
        return scores.to(x.dtype) if x.is_floating_point() else scores

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Gather a batch of shape (..., n_features), but for where `mask`, of shape (...), is 0.

        This never waits for the device. A batch with NaN or infinity is skipped, and `solve` warns.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor, not {type(x).__name__}")
        self._check_width(x)
        rows, weights = x.detach().reshape(-1, self.n_features), None
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise ValueError(
                    f"mask must have shape {tuple(x.shape[:-1])}, not {tuple(mask.shape)}"
                )
            keep = mask.to(x.device, non_blocking=not x.is_cpu).reshape(-1) != 0
            if x.is_cpu:
                rows = rows[keep]
            else:  # picking rows would wait for their number; the padding itself may be NaN
                rows, weights = rows.masked_fill(~keep[:, None], 0), keep
        self._statistics.local.update(rows, weights)

    def sync(self) -> None:
        """Fold every rank's own sums into the shared ones. All ranks must call this together."""
        self._statistics.sync()

    def solve(self) -> Self:
        """Set the projection in place from all that was gathered. All ranks must call this."""
        self.sync()
        if skipped := self._statistics.take_skipped():
            message = f"{skipped:,} batch(es) held NaN or infinity, and were skipped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        problem = Problem(self._options, self._statistics.shared.near(adapt(self.weight)))
        basis = choose(problem).solve(problem).basis
        # Eigensolvers differ in their last bits between machines, so rank 0 speaks for all.
        self._set_projection(broadcast(self._projection(basis), 0))
        return self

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
                x = x if self.weight.is_cpu else x.to(self.weight.device, non_blocking=True)
                self.update(x, None if mask is None else _selected(batch, mask))
            return self.solve()
        except BaseException:
            self._statistics = before
            raise

    def reset(self) -> None:
        """Forget the statistics. The projection stays until the next `solve`."""
        self._statistics = Statistics(self.n_features, self._precision)

    def to_linear(self) -> nn.Linear:
        """The same map with the mean folded into the bias, which costs digits if it is large."""
        self._check_solved()
        linear = nn.Linear(self.n_features, self.n_components, device="meta")
        linear.weight, linear.bias = (
            nn.Parameter(self.weight.clone()),
            nn.Parameter(self.bias.clone()),
        )
        return linear

    def extra_repr(self) -> str:
        return f"{self.n_features}, {self.n_components}, whiten={self._options.whiten}"

    def _start_from(self, fitted: Fitted) -> None:
        self._options = replace(fitted.options, n_components=self.n_components)
        shared = None if fitted.moments is None else accumulator_of(fitted.moments).on_host()
        self._statistics = Statistics(self.n_features, self._precision, shared)
        self._set_projection(self._projection(fitted.basis))

    def _check_solved(self) -> None:
        if not self._solved:
            raise RuntimeError("this PCALayer has no projection yet; call solve() or fit() first")

    def _check_width(self, x: Tensor) -> None:
        if x.shape[-1:] != (self.n_features,):
            raise ValueError(f"expected shape (..., {self.n_features}), not {tuple(x.shape)}")

    def _projection(self, basis: Basis) -> dict[str, Tensor]:
        affine = basis.projection(self._eps)
        mean, remainder = affine.split_shift(FLOAT64 if self.mean.itemsize == 8 else FLOAT32)
        values = {
            "weight": affine.matrix.T,
            "bias": affine.folded_bias(),
            "mean": mean,
            "centred_bias": affine.bias_for(remainder),
            "folded": float(affine.foldable),
        }
        return {
            name: torch.tensor(v, dtype=torch.float64, device="cpu") for name, v in values.items()
        }

    def _set_projection(self, values: Mapping[str, Tensor]) -> None:
        if not all(value.to(self.weight.dtype).isfinite().all() for value in values.values()):
            raise ValueError("the projection overflows float32; use precision='double'")
        for name, buffer in self.named_buffers():
            buffer.copy_(values[name])
        self._solved, self._folded = True, bool(values["folded"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to(device)` and `.double()`, but keep the digits that `.half()` would lose."""

        def without_narrowing(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.itemsize < 4 else moved

        super()._apply(without_narrowing, recurse)  # type: ignore[no-untyped-call]
        return self

    def _other_state(self) -> dict[str, Tensor]:
        flags = {"solved": torch.tensor(self._solved), "folded": torch.tensor(self._folded)}
        options = {
            name: torch.tensor(float(value), dtype=torch.float64, device="cpu")
            for name, value in self._solve_options().items()
        }
        return flags | options | self._statistics.state()

    def _solve_options(self) -> dict[str, float]:
        names = ("whiten", "center", "standardize", "ddof")
        return {"eps": self._eps} | {name: getattr(self._options, name) for name in names}

    def _load_options(self, saved: Mapping[str, float]) -> None:
        """The constructor's arguments stand. The others came by `from_pca`, so are taken over."""
        own = self._solve_options()
        for name in ("whiten", "center", "eps"):
            if not math.isclose(saved[name], own[name], rel_tol=1e-6):
                warnings.warn(
                    f"the checkpoint has {name}={type(own[name])(saved[name])}, but the next "
                    f"solve() will use this layer's {name}={own[name]}",
                    UserWarning,
                    stacklevel=2,
                )
        standardize, ddof = bool(saved["standardize"]), saved["ddof"]
        self._options = replace(self._options, standardize=standardize, ddof=ddof)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._other_state().items()})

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
            self._load_options({name: float(found.pop(name)) for name in self._solve_options()})
            self._statistics.load(found)


def _selected(batch: Any, selector: Selector) -> Any:
    if callable(selector):
        return selector(batch)
    if selector is None and isinstance(batch, Mapping):
        raise TypeError(f"say which of {list(batch)} holds the features, with select=")
    if selector is None:
        return batch[0] if isinstance(batch, tuple | list) else batch
    return batch[selector]
