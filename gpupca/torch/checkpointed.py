"""The part of a layer that goes into a `state_dict` or a pickle, and comes back from one."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gpupca import migrations
from gpupca.base.dtypes import Floats, Precision
from gpupca.base.locks import locked
from gpupca.solve.assemble import Summary
from gpupca.solve.options import Options
from gpupca.torch import checkpoint
from gpupca.torch.projection import Projection, on_host
from gpupca.torch.tallies import Statistics, host_tensors

WHITENINGS = (False, True, "zca")  # a checkpoint holds the place in this


class Checkpointed(Projection):
    n_features: int
    n_components: int
    _statistics: Statistics
    _options: Options
    _precision: Precision
    _eps: float
    _is_zca: bool
    _steps: int
    _shares: Floats | None

    def __init__(self, d: int, outputs: int, dtype: torch.dtype, dim: int) -> None:
        super().__init__(d, outputs, dtype, dim)
        self._scale: Floats | None = None  # of each column in the last solve, if known
        self._issued: tuple[Tensor, int] | None = None  # the last `statistics`, and its checksum
        # Loaders put the statistics here, and they are taken out at once or on the next use.
        self._buffers[checkpoint.KEY] = None

    @property
    @locked
    def statistics(self) -> Tensor:
        """The entry of `state_dict` that holds all but the projection. Its layout is private."""
        self._take_loaded()
        tensor = checkpoint.packed(self._other_state())
        # The caller may write into this or the buffers, as loaders and moving averages do.
        self._issued, self._is_current = (tensor, int(tensor[0])), False
        return tensor

    def train(self, mode: bool = True) -> Self:
        self._take_loaded()
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        self._take_loaded()
        own = {"_options": vars(self._options), "_statistics": self._statistics.stored()}
        return migrations.stamped(super().__getstate__() | own | {"_issued": None})  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state := migrations.current("PCALayer", state))  # type: ignore[no-untyped-call]
        self._options = Options(**state["_options"])
        self._statistics = Statistics(self.n_features, self._precision)
        self._statistics.restore(state["_statistics"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._take_loaded()
        return super()._apply(fn, recurse)

    def _other_state(self) -> dict[str, Tensor]:
        shares = np.full(self.n_components, np.nan) if self._shares is None else self._shares
        own = {"steps": self._steps, "shares": shares, "is_invalid": self._statistics.is_invalid}
        origin = {"origin": self._statistics.next_origin()}
        if self._prepares:  # so that a loader which would drop those buffers finds another size
            own["prepares"] = True
        return host_tensors(own | origin | self._solve_options()) | self._statistics.state()

    def _take_loaded(self) -> None:
        """Statistics that were put in the buffers' table, or written over those last issued."""
        loaded, issued = self._buffers[checkpoint.KEY], self._issued
        if loaded is None and issued and int(issued[0][0]) != issued[1]:
            loaded = issued[0]
        if loaded is None:
            return
        self._buffers[checkpoint.KEY], self._issued, self._is_current = None, None, False
        if loaded.is_meta:
            return
        if state := checkpoint.unpacked(loaded, self._other_state()):
            self._load(state)
        else:
            self._statistics = Statistics(self.n_features, self._precision)
            self._statistics.is_invalid = True

    def _load(self, state: Mapping[str, Tensor]) -> None:
        self._statistics.load(state)
        self._statistics.is_invalid = bool(state["is_invalid"])
        self._statistics.origin = int(state["origin"][0]), int(state["origin"][1])
        self._steps, self._shares = int(state["steps"]), on_host(state["shares"])
        self._load_options({name: float(state[name]) for name in self._solve_options()})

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
        statistics = self.statistics
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + checkpoint.KEY] = statistics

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
        self._take_loaded()
        problems, key = len(missing_keys) + len(error_msgs), prefix + checkpoint.KEY
        if prefix + "weight" in state_dict:  # these two are part of the map, so follow it
            for name, shape in (("fill", (self.n_features,)), ("normalize", ())):
                is_saved = prefix + name in state_dict
                self._buffers[name] = self.weight.new_ones(shape) if is_saved else None
        expected = self._other_state()
        if old := migrations.upgrade_state_dict(state_dict, prefix, expected, self.weight.dtype):
            state_dict[key] = checkpoint.packed(old)
        if (loaded := state_dict.pop(key, None)) is None:
            missing_keys.append(key)
        elif loaded.shape != (1 + sum(value.numel() for value in expected.values()),):
            error_msgs.append(f"size mismatch for {key}: {tuple(loaded.shape)}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._is_current = False
        if problems == len(missing_keys) + len(error_msgs):
            self._buffers[checkpoint.KEY] = loaded
            self._take_loaded()
        self._is_solved()
