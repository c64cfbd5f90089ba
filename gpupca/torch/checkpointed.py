"""The part of a layer that goes into a `state_dict` or a pickle, and comes back from one."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpupca import migrations
from gpupca.base.dtypes import Floats, Precision
from gpupca.base.locks import locked
from gpupca.gather import ranks
from gpupca.solve.options import Options
from gpupca.torch import checkpoint
from gpupca.torch.checkpoint import KEY
from gpupca.torch.ledger import AVERAGED, Ledger
from gpupca.torch.projection import CAST, Projection

WHITENINGS = (False, True, "zca")  # a checkpoint holds the place in this
OWN = "steps", "is_mid_step", "shares", "scale"

# A group cannot be pickled or copied. Its ranks stand for it, and find it again in this process.
_groups: WeakValueDictionary[tuple[int, ...], Any] = WeakValueDictionary()


class Checkpointed(Projection):
    n_features: int
    n_components: int
    process_group: Any
    _ledger: Ledger
    _options: Options
    _precision: Precision
    _steps: int
    _is_mid_step: bool  # whether it has gathered since the last step ended
    _shares: Floats  # these two are of the last solve
    _scale: Floats
    _issued: tuple[Tensor, int] | None = None  # the last `statistics`, and its checksum
    _hook: Any = None  # on an optimiser

    def __init__(self, d: int, outputs: int, dtype: torch.dtype, dim: int) -> None:
        super().__init__(d, outputs, dtype, dim)
        # Loaders put the statistics here, and they are taken out at once or on the next use.
        self._buffers[KEY] = None

    @property
    @locked
    def statistics(self) -> Tensor:
        """The entry of `state_dict` that holds all but the projection. Its layout is private."""
        state, views = self._stored(), [own.ravel() for own in self._views().values()]
        exact = () if self.weight.is_meta else torch.cat(views).cpu().view(torch.uint8).numpy()
        tensor = checkpoint.packed(state | {"exact": exact}, self._words)
        # The caller may write into this or the buffers, as loaders and moving averages do.
        self._issued, self._is_current = (tensor, int(tensor[0])), False
        return tensor

    def train(self, mode: bool = True) -> Self:
        self._catch_up()
        return super().train(mode)

    @locked
    def __getstate__(self) -> dict[str, Any]:
        own = {"_statistics": self._stored(), "_options": vars(self._options)}
        if (group := self.process_group) is not None and not isinstance(group, tuple):
            _groups[members := tuple(dist.get_process_group_ranks(group))] = group
            own["process_group"] = members  # type: ignore[assignment]
        unsaved = dict.fromkeys(("_ledger", "_exact", "_issued", "_hook", "_last"))
        return migrations.stamped(super().__getstate__() | own | unsaved)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.current("PCALayer", state)
        statistics, members = state.pop("_statistics"), state["process_group"]
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.process_group = members and _groups.get(members, members)
        self._options, self._exact = Options(**state["_options"]), self._views()
        self._restore(statistics)

    @property
    def _group(self) -> ranks.Group:
        if not isinstance(group := self.process_group, tuple):
            return group  # type: ignore[no-any-return]
        if ranks.count(None) > 1:
            raise RuntimeError(f"a pickle holds no group; set layer.process_group to ranks {group}")
        return None

    @property
    def _words(self) -> int:
        return checkpoint.length(self.n_features, self.n_components, self._prepares)

    def _stored(self) -> dict[str, Any]:
        self._catch_up()
        own = {name: getattr(self, f"_{name}") for name in OWN}
        options = vars(self._options) | {"whiten": WHITENINGS.index(self._options.whiten)}
        return own | options | self._ledger.stored()

    def _catch_up(self) -> None:
        """With statistics that were put in the buffers' table, or written over the last issued."""
        loaded, issued = self._buffers[KEY], self._issued
        if loaded is None and issued and int(issued[0][0]) != issued[1]:
            loaded = issued[0]
        if loaded is not None:
            self._buffers[KEY], self._issued = None, None
            if not loaded.is_meta:
                self._restore(self._unpacked(loaded))
        super()._catch_up()

    def _unpacked(self, tensor: Tensor) -> dict[str, Any] | None:
        return checkpoint.unpacked(tensor, self.n_features, self.n_components, self._words)

    def _restore(self, state: Mapping[str, Any] | None) -> bool:
        """Whether it undid a cast of the projection. The constructor's options stand; the others
        came by `from_pca`, and so are taken over."""
        self._ledger, self._is_current = Ledger(self._precision, self.n_components, AVERAGED), False
        if state is None:
            return False
        self._ledger.restore(state, None if isinstance(self.process_group, tuple) else self._group)
        self._steps, self._is_mid_step = int(state["steps"]), bool(state["is_mid_step"])
        self._shares, self._scale = state["shares"], state["scale"]
        options, whiten = self._options, WHITENINGS[int(state["whiten"])]
        self._options = replace(options, standardize=bool(state["standardize"]), ddof=state["ddof"])
        eps = options.eps if math.isclose(state["eps"], options.eps, rel_tol=1e-6) else state["eps"]
        for name, saved in {"whiten": whiten, "center": bool(state["center"]), "eps": eps}.items():
            if saved != (own := getattr(options, name)):
                message = f"the checkpoint has {name}={saved!r}, but the next solve() will use"
                warnings.warn(f"{message} this layer's {name}={own!r}", UserWarning, stacklevel=2)
        views, bits = self._views(), state.get("exact", np.empty(0))
        sizes = [own.numel() for own in views.values()]
        for exact in (bits.view(np.float32), bits.view(np.float64)):  # as the saved layer's were
            if len(exact) >= sum(sizes):
                parts = zip(views, torch.from_numpy(exact[: sum(sizes)]).split(sizes), strict=True)
                if self._undo_cast({name: part.view(views[name].shape) for name, part in parts}):
                    return True
        return False

    @locked
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        statistics = self.statistics
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + KEY] = statistics

    @locked
    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, *faults: Any
    ) -> None:
        self._catch_up()
        missing, _, errors = faults
        before, key = len(missing) + len(errors), prefix + KEY
        # These two are part of the map, so follow it.
        if (weight := state_dict.get(prefix + "weight")) is not None:
            for name, shape in (("fill", (self.n_features,)), ("normalize", ())):
                is_saved = prefix + name in state_dict
                self._buffers[name] = self.weight.new_ones(shape) if is_saved else None
            self._write({})
        k, dtype = self.n_components, self.weight.dtype
        state = migrations.upgrade_state_dict(state_dict, prefix, k, dtype)
        if (loaded := state_dict.pop(key, None)) is not None and not loaded.is_meta:
            state = self._unpacked(loaded)
            if not state and loaded.dtype == torch.int64 and loaded.shape != (self._words,):
                errors.append(f"size mismatch for {key}: {tuple(loaded.shape)}")
        elif loaded is None and not state:
            missing.append(key)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *faults)
        self._exact, self._is_current = self._views(), False
        is_whole = before == len(missing) + len(errors) and not (
            loaded is not None and loaded.is_meta
        )
        is_mended = is_whole and self._restore(state)
        if weight is not None and weight.itemsize < 4 and not is_mended and float(self.solved):
            errors.append(CAST.format(weight.dtype))
        else:
            self._is_solved()
