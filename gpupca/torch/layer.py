"""The module itself."""

import math
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NoReturn, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gpupca.base.dtypes import Precision, check_precision
from gpupca.base.locks import locked
from gpupca.base.memo import remembered
from gpupca.gather.missing import Fill
from gpupca.gather.moments import Moments, accumulator_of
from gpupca.gather.preparation import Preparation
from gpupca.inputs import adapt
from gpupca.model.estimator import PCA, fitted_of
from gpupca.model.fitted import Fitted
from gpupca.solve.options import Options, gathering_precision, is_count
from gpupca.solve.run import solve_sums
from gpupca.sums import checked_keep
from gpupca.torch import checkpoint, ranks, weights
from gpupca.torch.checkpointed import WHITENINGS, Checkpointed
from gpupca.torch.projection import is_traced, on_host
from gpupca.torch.tallies import Statistics, host_tensors

Selector: TypeAlias = Callable[[Any], Tensor] | int | str | None


class PCALayer(Checkpointed):
    """Projects onto principal components that it gathers from your batches.

    It has no parameters. `update` gathers, `solve` sets the projection, and `forward` applies it
    in plain PyTorch. With `solve_every`, `forward` does all three, as `BatchNorm` would.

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
    solve_every : int or None
        In training mode, gather each input, and solve at the first step and after every so many.
        Each solve is aligned with the last. Until the first, the outputs are the first features.
    momentum : float or None
        With `solve_every`, the share of all the weight so far that each step forgets.

    Attributes
    ----------
    weight : Tensor of shape (outputs, d)
    bias : Tensor of shape (outputs,)
        The output is x @ weightᵀ + bias.
    mean : Tensor of shape (d,)
    centred_bias : Tensor of shape (outputs,)
        The output is equally (x − mean) @ weightᵀ + centred_bias, which keeps more digits.
    explained_variance_ratio_ : Tensor of shape (k,)
        Of the last solve; NaN before the first.

    Examples
    --------
    >>> import torch
    >>> layer = gpupca.torch.PCALayer(2, 1)
    >>> layer.update(torch.tensor([[0.0, 0], [3, 4], [6, 8]]))
    >>> layer.solve()(torch.tensor([9.0, 12]))
    tensor([10.])
    """

    __module__ = "gpupca.torch"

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
        solve_every: int | None = None,
        momentum: float | None = None,
    ) -> None:
        n_components = n_features if n_components is None else n_components
        whole = isinstance(n_features, Integral) and isinstance(n_components, Integral)
        if not (whole and 0 < n_components <= n_features):
            raise ValueError(
                f"n_components must be a whole number from 1 to n_features={n_features!r}, "
                f"not {n_components!r}"
            )
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, not {eps!r}")
        is_zca = isinstance(whiten, str) and whiten == "zca"
        if not (is_zca or isinstance(whiten, bool | np.bool_)):
            raise ValueError(f"whiten must be True, False or 'zca', not {whiten!r}")
        if not isinstance(dim, int | Integral):
            raise ValueError(f"dim must be a whole number, not {dim!r}")
        if not (solve_every is None or is_count(solve_every, 1)):
            raise ValueError(f"solve_every must be a positive whole number, not {solve_every!r}")
        if momentum is not None and not (solve_every and 0 <= momentum <= 1):
            raise ValueError(f"momentum must be from 0 to 1, with solve_every; not {momentum!r}")
        check_precision(precision)
        d, k = int(n_features), int(n_components)
        dtype = torch.float64 if precision == "double" else torch.float32
        super().__init__(d, d if is_zca else k, dtype, int(dim))
        self.n_features, self.n_components, self._eps, self._is_zca = d, k, float(eps), is_zca
        self.solve_every, self.momentum = solve_every, momentum
        self._options = Options(k, bool(whiten), bool(center))
        self._precision = gathering_precision(precision, bool(whiten))
        self.reset_parameters()

    @classmethod
    def from_pca(cls, pca: PCA, *, dim: int = -1) -> Self:
        """A solved layer equal to `pca.transform`. It goes on from the model's moments, if any."""
        fitted, sizes = fitted_of(pca), (pca.n_features_in_, pca.n_components_)
        layer = cls(*sizes, whiten=fitted.options.whiten, precision=pca.precision, dim=dim)
        layer._start_from(fitted)
        return layer

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Scores in the dtype of `x`, worked out in float32 or wider even under autocast.

        `mask` is as in `update`, and matters only to a step that gathers.
        """
        if not is_traced() and self._buffers[checkpoint.KEY] is not None:
            self._take_loaded()
        if self.solve_every is None:
            self._check_solved()
            return self._projected(x)
        if self.training:
            self._step(x, mask)
        if self.weight.is_cpu or not self._is_current or self.weight.itemsize < 4:
            self._is_solved()  # on a GPU this waits, so an unsolved layer does not ask each time
        return self._projected(x)

    def inverse(self, y: Tensor) -> Tensor:
        """The rows that these outputs stand for."""
        self._check_solved()
        return self._mapped(y, self.centred_bias, self._inverse_weight(), self._centre())

    @property
    def explained_variance_ratio_(self) -> Tensor:
        self._take_loaded()
        unknown = np.full(self.n_components, np.nan)
        return self.weight.new_tensor(unknown if self._shares is None else self._shares)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Gather a batch, but for where `mask`, of its shape without the features' axis, is 0.

        This never waits for the device. A batch with NaN or infinity is skipped, and `solve` warns.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor, not {type(x).__name__}")
        if _is_recomputing():
            return
        self._take_loaded()
        x = self._features_last(x.detach() if x.requires_grad else x, self.n_features)
        x = self._prepared(x)
        rows, keep = x if x.ndim == 2 else x.reshape(-1, self.n_features), None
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
        keep = checked_keep(keep)
        if not _is_recomputing():
            self._take_loaded()
            self._statistics.forget(keep)

    @locked
    def sync(self) -> None:
        """Fold every rank's own sums into the shared ones. All ranks must call this together."""
        self._take_loaded()
        self._statistics.sync(self.weight.device)

    @locked
    def solve(self, *, align: bool = False) -> Self:
        """Set the projection in place from all that was gathered. All ranks must call this.

        With `align`, its outputs are rotated to lie closest to those of the last projection.
        """
        if not _is_recomputing():
            self.sync()
            self._solve_shared(align)
        return self

    @locked
    def fit(self, loader: Iterable[Any], select: Selector = None, *, mask: Selector = None) -> Self:
        """Start afresh, gather every batch, and solve.

        `select` and `mask` take those from a batch: an index, a key or a function. By default
        the features are the batch itself, or the first item of a tuple.
        """
        self._take_loaded()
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
        self._take_loaded()
        self._statistics = Statistics(self.n_features, self._precision)

    @torch.inference_mode()
    def reset_parameters(self) -> None:
        """As it was made. FSDP calls this for a layer that was built on the meta device."""
        self.reset()
        self.fill = self.normalize = None
        for buffer in self.buffers():
            buffer.zero_()
        if self.solve_every:
            self.weight.diagonal().fill_(1)
        self._steps, self._solved, self._folded, self._shares = 0, False, False, None

    @locked
    def to_pca(self) -> PCA:
        """A model of all that this rank holds. It warns if its scores are not the layer's."""
        self._take_loaded()
        moments = Moments()
        if (sums := self._statistics.known()) is not None:
            accumulator_of(moments).adopt(sums, None)
        pca = PCA(**vars(self._options), precision=self._precision).fit_moments(moments)
        fill = None if self.fill is None else Fill(on_host(self.fill), 0)
        fitted_of(pca).preparation = Preparation(fill, self.normalize is not None)
        pca.set_params(normalize=self.normalize is not None, missing="mean" if fill else "raise")
        if self._is_solved() and not self._projects_as(fitted_of(pca).affine()):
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
        every = f", solve_every={self.solve_every}" if self.solve_every else ""
        return f"{self.n_features}, {self.n_components}, whiten={whiten!r}{axis}{every}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "torch.jit.script cannot take a PCALayer; use torch.export.export or torch.jit.trace, "
            "or put layer.to_linear() in its place"
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def _step(self, x: Tensor, mask: Tensor | None) -> None:
        if _is_recomputing():
            return
        if self.momentum:
            self.forget(1 - self.momentum)
        self.update(x, mask)
        self._steps += 1
        if self._steps == 1 or not self._steps % (self.solve_every or 1):
            self.sync()
            if self._statistics.shared.weight > self.n_components + self._options.ddof:
                self._solve_shared(align=True)

    def _solve_shared(self, align: bool) -> None:
        if skipped := self._statistics.take_skipped():
            message = f"{skipped:,} batch(es) held NaN or infinity, and were skipped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        basis = solve_sums(self._statistics.shared.near(adapt(self.weight)), self._options).basis
        last = on_host(self.weight) if align and self._is_solved() else None
        values = self._buffer_values(weights.turned(basis, self._eps, self._is_zca, last))
        # Eigensolvers differ in their last bits between machines, so rank 0 speaks for all.
        values = dict(
            ranks.broadcast(values | host_tensors({"shares": basis.shares}), 0, self.weight.device)
        )
        shares = values.pop("shares").numpy().copy()
        self._set_buffers(values)
        self._scale, self._shares = basis.scale.copy(), shares

    def _start_from(self, fitted: Fitted) -> None:
        self._options = replace(fitted.options, n_components=self.n_components)
        shared = None if fitted.gathered is None else fitted.gathered.on_host()
        self._statistics = Statistics(self.n_features, self._precision, shared)
        self._set_buffers(self._buffer_values(fitted.affine()))
        fill, new = fitted.preparation.fill, self.weight.new_tensor
        self.fill = None if fill is None else new(fill.means)
        self.normalize = new(1.0) if fitted.preparation.normalize else None
        self._scale, self._shares = fitted.basis.scale.copy(), fitted.basis.shares

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _inverse_weight(self) -> Tensor:
        """From the weight as it is now, since checkpoints hold nothing else of the last solve."""
        self._take_loaded()
        scale = self._scale if self._options.standardize else np.ones(self.n_features)
        if scale is None:
            raise RuntimeError("this checkpoint lacks its columns' scales; call solve() first")
        weight = self.weight

        @torch.inference_mode(False)
        def build() -> tuple[Tensor, Tensor]:
            inverse = weights.inverse_of(on_host(weight), scale, self.n_components)
            return weight.clone(), torch.from_numpy(inverse).to(weight.dtype).to(weight.device)

        place = weight.device, weight.dtype
        return remembered(self, place, build, lambda built: torch.equal(built[0], weight))[1]


def _selected(batch: Any, selector: Selector) -> Any:
    if callable(selector):
        return selector(batch)
    if selector is None and isinstance(batch, Mapping):
        raise TypeError(f"say which of {list(batch)} holds the features, with select=")
    if selector is None:
        return batch[0] if isinstance(batch, tuple | list) else batch
    return batch[selector]


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward again. A hook on gradients is not."""
    if torch._C._current_graph_task_id() == -1:  # noqa: SLF001
        return False
    frame = sys._getframe()  # noqa: SLF001
    while frame := frame.f_back:  # type: ignore[assignment]
        module = frame.f_globals.get("__name__", "")
        if module == "torch.autograd.graph":
            return False
        if module == "torch.utils.checkpoint" or "activation_checkpoint" in module:
            return True
    return False
