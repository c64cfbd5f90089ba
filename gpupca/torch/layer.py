"""The module itself."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Floats, Precision, check_precision
from gpupca.base.locks import locked
from gpupca.base.memo import remembered
from gpupca.gather import ranks
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.missing import Fill
from gpupca.gather.moments import moments_of
from gpupca.gather.preparation import Preparation
from gpupca.inputs import adapt
from gpupca.model.estimator import PCA, fitted_of
from gpupca.model.export import check_folding
from gpupca.model.fitted import Fitted
from gpupca.solve.assemble import check_resolved
from gpupca.solve.options import Options, Whiten, gathering_precision, is_count
from gpupca.solve.run import solve_sums
from gpupca.sums import checked_keep
from gpupca.torch import weights
from gpupca.torch.checkpointed import Checkpointed
from gpupca.torch.ledger import Ledger
from gpupca.torch.projection import Map, is_traced, on_host
from gpupca.torch.reruns import History, is_rerun

Selector: TypeAlias = Callable[[Any], Tensor] | int | str | None


class PCALayer(Checkpointed):
    """Projects onto principal components that it gathers from your batches.

    It has no parameters. `update` gathers, `solve` sets the projection, and `forward` applies it
    in plain PyTorch. With `solve_every`, `forward` does all three, as `BatchNorm` would.

    Parameters
    ----------
    n_features, n_components : int
        The width of its input, d, and the components to keep, k; by default all.
    whiten, eps, shrinkage, center
        As for `PCA`. "zca" gives d outputs and not k.
    precision : "auto", "double" or "fast"
        As for `PCA`. With "double", the buffers are float64.
    dim : int
        The axis of the features: 1 for images of shape (N, C, H, W).
    solve_every : int or None
        In training mode, gather each input, and solve at the first step and after every so many.
        Each solve is aligned with the last. Until the first, the outputs are the first features.
    momentum : float or None
        With `solve_every`, the share of all the weight so far that each step forgets.
    process_group : ProcessGroup or None
        The ranks whose rows are joined; by default all. Give the data-parallel group if the model
        is also split by tensor or by pipeline.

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
    _last: Tensor | None = None  # the last batch, until its step ends
    _spreads: Floats | None = None  # of the scores of the model that it was made from

    def __init__(
        self,
        n_features: int,
        n_components: int | None = None,
        *,
        whiten: Whiten = False,
        center: bool = True,
        eps: float = 0.0,
        shrinkage: float = 0.0,
        precision: Precision = "auto",
        dim: int = -1,
        solve_every: int | None = None,
        momentum: float | None = None,
        process_group: ranks.Group = None,
    ) -> None:
        n_components = n_features if n_components is None else n_components
        whole = isinstance(n_features, Integral) and isinstance(n_components, Integral)
        if not (whole and 0 < n_components <= n_features):
            raise ValueError(
                f"n_components must be a whole number from 1 to n_features={n_features!r}, "
                f"not {n_components!r}"
            )
        if not isinstance(dim, int | Integral):
            raise ValueError(f"dim must be a whole number, not {dim!r}")
        if not (solve_every is None or is_count(solve_every, 1)):
            raise ValueError(f"solve_every must be a positive whole number, not {solve_every!r}")
        if momentum is not None and not (solve_every and 0 <= momentum <= 1):
            raise ValueError(f"momentum must be from 0 to 1, with solve_every; not {momentum!r}")
        check_precision(precision)
        d, k = int(n_features), int(n_components)
        options = Options.checked(k, whiten, center, False, 1, eps, shrinkage)
        dtype = torch.float64 if precision == "double" else torch.float32
        super().__init__(d, d if options.whiten == "zca" else k, dtype, int(dim))
        self.n_features, self.n_components, self._options = d, k, options
        self.solve_every, self.momentum, self.process_group = solve_every, momentum, process_group
        self._precision = gathering_precision(precision, options.whiten)
        self.reset_parameters()

    @classmethod
    def from_pca(cls, pca: PCA, **options: Any) -> Self:
        """A solved layer equal to `pca.transform`. It goes on from the model's moments, if any.

        `options` are `dim`, `solve_every`, `momentum` and `process_group`.
        """
        fitted = fitted_of(pca)
        options |= fitted.options.whitening
        precision = "double" if fitted.affine().cancels else pca.precision
        layer = cls(pca.n_features_in_, pca.n_components_, precision=precision, **options)
        layer._start_from(fitted)
        return layer

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Scores in the dtype of `x`, worked out in float32 or wider even under autocast.

        `mask` is as in `update`, and matters only to a step that gathers.
        """
        if not is_traced() or (self.training and self.solve_every) or self.weight.itemsize < 4:
            return self._mapped(x, self._map_of_call(x, mask), is_forward=True)
        if not self.solve_every:
            self._check_solved()
        return self._mapped(x, self._map(x.requires_grad), is_forward=True)

    def inverse(self, y: Tensor) -> Tensor:
        """The rows that these outputs stand for."""
        self._check_solved()
        return self._mapped(y, (self.centred_bias, self._inverse_weight(), self._centre()))

    @property
    def explained_variance_ratio_(self) -> Tensor:
        self._catch_up()
        return self.weight.new_tensor(self._shares)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Gather a batch, but for where `mask`, of its shape without the features' axis, is 0.

        This never waits for the device. Rows with NaN or infinity are skipped, and `solve` warns.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a tensor, not {type(x).__name__}")
        if not is_rerun():
            self._catch_up()
            x = self._prepared(self._features_last(x.detach(), self.n_features))
            self._ledger.open_to(self._group).take(x, mask)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def forget(self, keep: float) -> None:
        """Multiply the weight of all that was gathered by `keep`, with no wait.

        Every rank must do so alike between one `sync` and the next.
        """
        keep = checked_keep(keep)
        if not is_rerun():
            self._catch_up()
            self._ledger.fade(keep)

    @locked
    def sync(self) -> None:
        """Give every rank all the ranks' rows. They must all call this together."""
        self._catch_up()
        steps = self._steps if self._solved else 0  # so that a first solve stays due
        self._steps = self._ledger.sync(self._group, self.weight.device, steps)

    @locked
    def solve(self, *, align: bool = False) -> Self:
        """Set the projection in place from all that was gathered. All ranks must call this.

        With `align`, its outputs are rotated to lie closest to those of the last projection.
        """
        if not is_rerun():
            self.sync()
            self._solve(self._ledger.total(), align)
        return self

    def solve_at(self, optimizer: Any) -> RemovableHandle:
        """Make `solve_every` and `momentum` count this optimiser's steps, and not forwards.

        The forwards of one step then see one projection. The result's `remove()` undoes this.
        """
        if not self.solve_every:
            raise ValueError("solve_at needs a layer that was made with solve_every")
        if self._hook:
            self._hook.remove()
        while hasattr(optimizer, "optimizer"):  # as accelerate and Lightning wrap it
            optimizer = optimizer.optimizer
        self._hook = optimizer.register_step_post_hook(lambda *_: self._end_step())
        return self._hook  # type: ignore[no-any-return]

    @locked
    def fit(self, loader: Iterable[Any], select: Selector = None, *, mask: Selector = None) -> Self:
        """Start afresh, gather every batch, and solve.

        `select` and `mask` take those from a batch: an index, a key or a function. By default
        the features are the batch itself, or the first item of a tuple.
        """
        self._catch_up()
        before = self._ledger
        self.reset()
        (tally := self._ledger.open_to(self._group)).may_wait = True  # which lets a GPU round
        try:
            for batch in [loader] if isinstance(loader, Tensor) else loader:
                x = _selected(batch, select)
                x = x if self.weight.is_cpu else x.to(self.weight.device)
                self.update(x, None if mask is None else _selected(batch, mask))
            tally.may_wait = False
            return self.solve()
        except BaseException:
            self._ledger = before
            raise

    @locked
    def reset(self) -> None:
        """Forget the statistics. The projection stays until the next `solve`."""
        self._catch_up()
        self._ledger = Ledger(self._precision, self.n_components)

    @torch.inference_mode()
    def reset_parameters(self) -> None:
        """As it was made. FSDP calls this for a layer that was built on the meta device."""
        self.reset()
        self.fill = self.normalize = None
        for buffer in self.buffers():
            buffer.zero_()
        if self.solve_every:
            self.weight.diagonal().fill_(1)
        self._steps, self._is_mid_step, self._solved, self._folded = 0, False, False, False
        self._shares, self._scale = np.full(self.n_components, np.nan), np.ones(self.n_features)

    @locked
    def to_pca(self) -> PCA:
        """A model of all that this rank holds. It warns if its scores are not the layer's."""
        self._catch_up()
        options = self._options_for(total := self._ledger.total())
        pca = PCA(**vars(options), precision=self._precision).fit_moments(moments_of(total))
        fill = None if self.fill is None else Fill(on_host(self.fill), 0)
        fitted_of(pca).preparation = Preparation(fill, self.normalize is not None)
        pca.set_params(normalize=self.normalize is not None, missing="mean" if fill else "raise")
        if self._is_solved():
            mine, theirs = on_host(self.weight), fitted_of(pca).affine().matrix.T
            if (np.abs(mine - theirs) > 1e-4 * np.abs(theirs).max(axis=1, keepdims=True)).any():
                warnings.warn(
                    "this model's scores differ from the layer's outputs: a PCA is not aligned, "
                    "and takes in rows since the last solve(). to_linear() is the same map",
                    UserWarning,
                    stacklevel=2,
                )
        return pca

    @locked
    def to_linear(self) -> torch.nn.Linear:
        """The same map on the last axis; or a refusal, if the mean is too large for its bias."""
        self._check_solved()
        if self._prepares:
            raise ValueError("this layer normalizes or fills its rows, which nn.Linear cannot")
        if not self._folded and self.weight.itemsize < 8:
            weight, sums = on_host(self.weight), self._ledger.total().on_host()
            spreads = np.ones(1) if self._options.whiten else self._spreads
            if (spreads := weights.spreads(weight, sums) if sums else spreads) is None:
                raise ValueError(
                    "this layer holds no rows to tell whether its mean would spoil an nn.Linear; "
                    "update() it with a batch first"
                )
            check_folding("nn.Linear", on_host(self._centre()), weight.T, spreads)
        linear = torch.nn.Linear(self.n_features, len(self.weight), device="meta")
        linear.weight, linear.bias = map(torch.nn.Parameter, (self.weight * 1, self.bias * 1))
        return linear

    def extra_repr(self) -> str:
        axis = "" if self.dim == -1 else f", dim={self.dim}"
        every = f", solve_every={self.solve_every}" if self.solve_every else ""
        whiten = self._options.whiten
        return f"{self.n_features}, {self.n_components}, whiten={whiten!r}{axis}{every}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "torch.jit.script cannot take a PCALayer; use torch.export.export or torch.jit.trace, "
            "or put layer.to_linear() in its place"
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def _map_of_call(self, x: Tensor, mask: Tensor | None) -> Map:
        """After the step that it may make."""
        history = remembered(self, "history", History)
        # Selective checkpointing counts operations, and a rerun has none of these.
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():  # noqa: SLF001
            if is_rerun():
                return history.rerun(self._exact, lambda: self._map(True))
            self._is_solved() if self.solve_every else self._check_solved()
            if self.solve_every and self.training:
                self._gather(x, mask)
            kept = history.first_run(self._exact, lambda: self._map(True))
            return kept or self._map(x.requires_grad)

    def _gather(self, x: Tensor, mask: Tensor | None) -> None:
        if self.momentum and not self._is_mid_step:
            self.forget(1 - self.momentum)
        self._is_mid_step = True
        self.update(x, mask)
        self._last = x.detach().movedim(self.dim, -1)
        self.sync()
        if not (self._hook and self._hook.id in (self._hook.hooks_dict_ref() or ())):
            self._end_step()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @locked
    def _end_step(self) -> None:
        """One whose solve lacks the rows is not counted, so the next tries again."""
        if not self._is_mid_step:
            return
        self._is_mid_step, batch, self._last = False, self._last, None
        if not self._steps or not (self._steps + 1) % (self.solve_every or 1):
            total = self._ledger.total()
            if total.count <= self.n_components or not self._has_spread(total):
                return
            self._solve(total, align=True, batch=batch)
        self._steps += 1

    def _has_spread(self, total: Accumulator) -> bool:
        """Whitening by equal rows would give only 0, and stop the layers before from learning."""
        spread = total.read(lambda sums: sums.scatter.diagonal().sum())
        return bool(spread > 0 or (total.weight and not self._options.center))

    def _options_for(self, total: Accumulator) -> Options:
        """Forgetting can leave many rows with less weight than `ddof` would take away."""
        is_faded = total.weight < self._options.ddof + 1 <= total.count
        return replace(self._options, ddof=0) if is_faded else self._options

    def _solve(self, total: Accumulator, align: bool, batch: Tensor | None = None) -> None:
        self._ledger.shared.warn_of_bad_rows()
        self._ledger.shared.skipped = 0
        if self._ledger.shared.backend is not CPU:  # where gathering cannot look for itself
            self._ledger.shared.look()
            total = self._ledger.total()
        options = self._options_for(total)
        near = total.near(adapt(self.weight))
        if self.solve_every:
            near = weights.outlasting_a_spike(weights.without_dead_units(near, batch))
        basis = solve_sums(near, options).basis
        if options.whiten and self.weight.itemsize < 8:
            weights.check_float32(near, options, basis, bool(self.solve_every))
        check_resolved(total, options, basis)
        last = on_host(self.weight) if align and self._is_solved() else None
        values = self._buffer_values(
            basis.projection() if last is None else weights.aligned(basis, last)
        )
        # Eigensolvers differ in their last bits between machines, so one rank speaks for all.
        values = ranks.broadcast(values | {"shares": basis.shares}, self._group, self.weight.device)
        shares = values.pop("shares").copy()
        self._set_buffers(values)
        self._scale, self._shares = basis.scale.copy(), shares

    def _start_from(self, fitted: Fitted) -> None:
        self._options = replace(fitted.options, n_components=self.n_components)
        if fitted.gathered and (sums := fitted.gathered.on_host()):
            self._ledger.shared.adopt(sums, None)
        fill, new = fitted.preparation.fill, self.weight.new_tensor
        self.fill = None if fill is None else new(fill.means)
        self.normalize = new(1.0) if fitted.preparation.normalize else None
        self._set_buffers(self._buffer_values(fitted.affine()))
        self._scale, self._shares = fitted.basis.scale.copy(), fitted.basis.shares
        self._spreads = fitted.basis.score_deviations

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _inverse_weight(self) -> Tensor:
        """From the weight as it is now, since checkpoints hold no components."""
        self._catch_up()
        if np.isnan(scale := self._scale).any():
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
