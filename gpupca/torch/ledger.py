"""A layer's rows: those that all ranks share, and those that only this one has seen."""

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from gpupca.base.dtypes import Precision
from gpupca.gather import ranks
from gpupca.gather.accumulate import Accumulator
from gpupca.sums import STORED, Sums
from gpupca.torch.tally import Tally

AVERAGED, PARTIAL = 1, 2
FAULTS = {
    AVERAGED: "this PCALayer's statistics were averaged or cast with the rest of a state_dict",
    PARTIAL: "this PCALayer's checkpoint lacks other ranks' rows, since no sync() came between "
    "update() and saving; load each rank's own checkpoint",
}


class Ledger:
    """Not buffers, so that neither `.half()` nor DistributedDataParallel's broadcast touch them.

    `own` is empty in a lone process, and after each step that gathers.
    """

    def __init__(self, precision: Precision, k: int, fault: int = 0) -> None:
        self._empty = Tally(precision=precision)
        self._empty.aim_at(k)
        self.shared, self.own = copy.copy(self._empty), copy.copy(self._empty)
        self.fault = fault
        self._owner = 0, 1  # of `own`: a rank, and how many there are; or these, when in sync
        self._origin = 0  # since the last sync: how many ranks its checkpoint was split over

    def open_to(self, group: ranks.Group) -> Tally:
        """The one that takes a batch."""
        if (count := ranks.count(group)) == 1:
            return self.shared
        self._owner = ranks.own(group), count
        return self.own

    def fade(self, keep: float) -> None:
        self.shared.fade(keep)
        if self._owner[1] > 1:
            self.own.fade(keep)

    def sync(self, group: ranks.Group, near: torch.device, step: int) -> int:
        """Gives the first rank's `step`. A rank that shares nothing, as when only the first has
        loaded a checkpoint, follows the first."""
        if ranks.count(group) == 1:
            _check(self.fault)
            return step
        shared, own = self.shared.settle(), self.own.settle()
        trace = shared.read(lambda sums: sums.scatter.diagonal().sum()) if shared.count else 0
        mine = [self.fault, step, own.skipped, shared.skipped, shared.weight, float(trace)]
        everyone = ranks.gather([*mine, self._origin], group, near)
        faults, steps, skipped, before, weights, traces, origins = everyone.T
        _check(PARTIAL if origins.max() > 1 and not origins.all() else int(faults.max()))
        for weight, trace in zip(weights, traces, strict=True):
            if weight and not (math.isclose(weight, weights[0]) and math.isclose(trace, traces[0])):
                raise RuntimeError(
                    "the ranks' PCALayers began from different statistics, or did not forget() "
                    "alike; load one checkpoint on all of them, or call reset()"
                )
        total = ranks.all_reduce(own if ranks.own(group) else own.plus(shared), group, near)
        total.skipped, total.doubts = int(before[0] + skipped.sum()), shared.doubts
        if total.count and not total.doubts.allow(total.read(lambda sums: sums.scatter.diagonal())):
            total.look()
        self.shared, self.own, self._owner, self._origin = total, copy.copy(self._empty), (0, 1), 0
        self.own.doubts = total.doubts
        return int(steps[0])

    def total(self) -> Accumulator:
        """All that this rank holds."""
        _check(self.fault)
        return self.shared.settle().plus(self.own.settle())

    def stored(self) -> dict[str, Any]:
        parts = {"shared": self.shared.settle().on_host(), "own": self.own.settle().on_host()}
        state = {own: sums and {n: getattr(sums, n) for n in STORED} for own, sums in parts.items()}
        (rank, count), skipped = self._owner, self.shared.skipped + self.own.skipped
        return state | {"rank": rank, "ranks": count, "skipped": skipped, "fault": self.fault}

    def restore(self, state: Mapping[str, Any], group: ranks.Group) -> None:
        """Into an empty one. Rows that were one rank's own go back to that rank alone."""
        rank, count, saved = ranks.own(group), ranks.count(group), int(state["ranks"])
        self.fault, self._owner = int(state["fault"]), (rank, count) if saved > 1 else (0, 1)
        self._origin = 1 if state.get("may_be_partial") else saved
        if saved > 1 and (rank, count) != (state["rank"], saved):
            if state.get("may_be_partial"):
                message = f"this checkpoint holds the newest rows of only 1 of {saved} ranks"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            else:
                self.fault = PARTIAL
        for name in ("shared", "own", "more"):
            if stored := state.get(name):
                part = Accumulator().adopt(Sums(**stored), None)
                if name == "shared" or self._owner[1] == 1:
                    self.shared = self.shared.plus(part)
                elif rank == state["rank"] % count:
                    self.own = self.own.plus(part)
        self.shared.skipped = int(state["skipped"])


def _check(fault: int) -> None:
    if fault:
        raise RuntimeError(f"{FAULTS[fault]}. Its projection works; to gather afresh, call reset()")
