"""A layer's statistics: those that all ranks share, and those that this rank has added since."""

import copy
import hashlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpupca.backends import dispatch
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, Precision
from gpupca.gather.accumulate import Accumulator
from gpupca.inputs import Matrix
from gpupca.sums import ARRAYS, STORED, Sums, add
from gpupca.torch import ranks

INVALID = (
    "this PCALayer's statistics were averaged or cast with the rest of a state_dict, which only "
    "its projection can bear; call reset() before gathering again"
)


class Tally(Accumulator):
    """Sums that never wait for the device: a bad batch is left out there, and counted there."""

    def __init__(self, precision: Precision, sums: Sums | None = None, skipped: int = 0) -> None:
        super().__init__(precision=precision)
        self.skipped_before = skipped
        # Counters on the device. Each stream has its own, whose memory goes back to its pool.
        self._skipped: dict[tuple[Backend, int | None], Array] = {}
        self._forgotten: dict[tuple[Backend, int | None], Array] = {}
        self._weightless = 0.0 if sums is None else sums.count - float(sums.weight)
        if sums is not None:
            self.adopt(sums, None)

    def tensors(self, d: int | None) -> dict[str, Tensor]:
        """float64 host tensors. Given `d`, they have the same shapes however few rows were seen."""
        sums = self.on_host()  # this waits, so the counters below are final too
        values = {"skipped": self.skipped_before + sum(map(int, self._skipped.values()))}
        if sums is None and d is not None:
            sums = Sums(0, 0.0, np.zeros(d), np.zeros(d), np.zeros((d, d)))
        if sums is not None:
            # The host counted masked and skipped rows too, so the count is taken from the weight.
            lost = self._weightless + sum(map(float, self._forgotten.values()))
            sums = replace(sums, count=round(float(sums.weight) + lost))
            values |= {name: getattr(sums, name) for name in STORED}
        return host_tensors(values)

    def forget(self, keep: float) -> None:
        """At once, on the stream of the last batch, which the next one is ordered after."""
        dispatch.refuse_capture(like := self._place.like)
        self._settle()
        if (sums := self._sums) is not None:
            place = self.backend, None if like is None else like.stream_id
            with self.scope():
                lost = sums.weight * (1 - keep) + self._forgotten.get(place, 0.0)
                self._start_from(sums.decayed(keep), self._place)
            self._forgotten = self._forgotten | {place: lost}  # anew, since a copy shares the old

    def _skips(self, backend: Backend, batch: Matrix) -> Array:
        if (place := (backend, batch.stream_id)) not in self._skipped:
            self._skipped[place] = backend.xp.zeros((), np.int64)
        return self._skipped[place]

    def _is_good(self, flag: Array) -> bool:
        return True


def host_tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: torch.tensor(v, dtype=torch.float64, device="cpu") for name, v in values.items()}


def read(tensors: Mapping[str, Tensor]) -> tuple[Sums | None, int]:
    """The sums and the count of skipped batches that `Tally.tensors` gave."""
    arrays = {name: value.detach().cpu().double().numpy().copy() for name, value in tensors.items()}
    skipped = int(arrays["skipped"])
    if not arrays.get("weight"):
        return None, skipped
    noise = float(arrays["arithmetic_noise"]), float(arrays["input_roundoff"])
    weight, anchor, offset, scatter = (arrays[name] for name in ARRAYS)
    return Sums(int(arrays["count"]), weight, anchor, offset, scatter, *noise), skipped


class Statistics:
    """Not buffers, so that neither `.half()` nor DistributedDataParallel's broadcast touch them."""

    def __init__(self, d: int, precision: Precision, shared: Sums | None = None) -> None:
        self._d, self._precision = d, precision
        self.shared, self.local = Tally(precision, shared), Tally(precision)
        # What a checkpoint or pickle held unsynced. Other ranks may have been given the same.
        self._restored: Tally | None = None
        self.origin = 0, 1  # the rank that saved it, and how many ranks there were
        # What `forget` has left of all but `local`. They are on the host, so are scaled when read.
        self._kept = 1.0
        self.is_invalid = False  # whether what was loaded had been averaged or cast

    def stored(self) -> dict[str, Any]:
        """For a pickle."""
        tallies = {"shared": self.shared, "local": self.local, "restored": self._restored}
        rest = {"kept": self._kept, "origin": self.origin, "is_invalid": self.is_invalid}
        return {name: tally and tally.tensors(None) for name, tally in tallies.items()} | rest

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.shared, self.local = (
            Tally(self._precision, *read(stored[n])) for n in ("shared", "local")
        )
        self._restored = stored["restored"] and Tally(self._precision, *read(stored["restored"]))
        self._kept, self.origin, self.is_invalid = (
            stored["kept"],
            stored["origin"],
            stored["is_invalid"],
        )
        self.load(self.state())

    def forget(self, keep: float) -> None:
        self.local.forget(keep)
        self._kept *= keep

    def sync(self, near: torch.device) -> None:
        """Add every rank's own sums to the shared ones, in rank order, so with the same bits."""
        self.shared = self._joined(self._all_parts(near))
        self.local, self._restored, self._kept = Tally(self._precision), None, 1.0
        self.origin = 0, 1

    def known(self) -> Sums | None:
        """All that this rank holds, on the host."""
        if self.is_invalid:
            raise RuntimeError(INVALID)
        if self._restored and ranks.count() == 1:
            _warn_of_absent_ranks([self.origin])
        return self._joined([self._decayed(self.shared), self._unsynced()]).total()

    def take_skipped(self) -> int:
        """After `sync`: the batches skipped since this was last called."""
        skipped, self.shared.skipped_before = self.shared.skipped_before, 0
        return skipped

    def next_origin(self) -> tuple[int, int]:
        """That of a checkpoint made now."""
        return (
            self.origin if self.origin[1] > 1 and self._restored else (ranks.own(), ranks.count())
        )

    def state(self) -> dict[str, Tensor]:
        parts = {"shared": self._decayed(self.shared), "local": self._unsynced()}
        return {
            f"{part}_{name}": v for part, tensors in parts.items() for name, v in tensors.items()
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        def tally(prefix: str) -> Tally:
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            return Tally(self._precision, *read(own))

        self.shared, restored = tally("shared_"), tally("local_")
        self._restored = restored if restored.count or restored.skipped_before else None
        self.local, self._kept = Tally(self._precision), 1.0

    def _all_parts(self, near: torch.device) -> Iterable[Mapping[str, Tensor]]:
        shared, local = self._decayed(self.shared), self.local.tensors(self._d)
        own = {"kept": self._kept, "restored": self._digest(), "origin": self.origin}
        mine = host_tensors(own | {"is_invalid": self.is_invalid, "count": self.shared.count})
        headers = [ranks.broadcast(mine, rank, near) for rank in range(ranks.count())]
        if any(header["is_invalid"] for header in headers):
            raise RuntimeError(INVALID)
        if any(header["restored"] for header in headers):
            _warn_of_absent_ranks([header["origin"].long().tolist() for header in headers])
        differ = len({float(header["kept"]) for header in headers}) > 1
        # The counts differ if only rank 0 loaded a checkpoint, as DistributedDataParallel allows.
        if differ or len({float(header["count"]) for header in headers}) > 1:
            shared = ranks.broadcast(shared, 0, near)
        yield shared
        seen = {0.0}
        for rank, header in enumerate(headers):
            if (digest := float(header["restored"])) not in seen:
                seen.add(digest)
                # A rank with none needs only something of the right size to receive into.
                restored = local if self._restored is None else self._decayed(self._restored)
                yield ranks.broadcast(restored, rank, near)
            yield ranks.broadcast(local, rank, near)
        if differ:
            message = "the ranks did not all forget alike; the rows that they share follow rank 0"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _digest(self) -> int:
        """Of the restored sums, in few enough bits for a float64; or 0 if there are none."""
        if self._restored is None:
            return 0
        digest = hashlib.blake2b(digest_size=6)
        for tensor in self._restored.tensors(self._d).values():
            digest.update(tensor.numpy().tobytes())
        return 1 + int.from_bytes(digest.digest())

    def _unsynced(self) -> Mapping[str, Tensor]:
        local = self.local.tensors(self._d)
        if self._restored is None:
            return local
        return self._joined([self._decayed(self._restored), local]).tensors(self._d)

    def _decayed(self, tally: Tally) -> Mapping[str, Tensor]:
        if self._kept != 1:
            tally = copy.copy(tally)
            tally.forget(self._kept)
        return tally.tensors(self._d)

    def _joined(self, parts: Iterable[Mapping[str, Tensor]]) -> Tally:
        total, skipped = None, 0
        for sums, more in map(read, parts):
            total, skipped = (
                total if sums is None else add(total, sums, overwrite=True),
                skipped + more,
            )
        return Tally(self._precision, total, skipped)


def _warn_of_absent_ranks(origins: Sequence[Sequence[int]]) -> None:
    world = max(count for _, count in origins)
    if (present := len({rank for rank, count in origins if count == world})) < world:
        warnings.warn(
            f"the checkpoint was saved between one sync and the next, and holds the newest rows of "
            f"only {present} of {world} ranks; call sync() on every rank before saving",
            RuntimeWarning,
            stacklevel=2,
        )
