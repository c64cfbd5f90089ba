"""A layer's statistics: those that all ranks share, and those that this rank has added since."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gpupca.accumulate import Accumulator
from gpupca.backends.protocol import Backend
from gpupca.dtypes import Array, Precision
from gpupca.inputs import Matrix
from gpupca.sums import ARRAYS, Sums, add

PARTS = ("shared", "local")
STORED_SUMS = ("count", *ARRAYS, "arithmetic_noise", "input_roundoff")


class Tally(Accumulator):
    """Sums that never wait for the device: a bad batch is left out there, and counted there."""

    def __init__(self, precision: Precision, sums: Sums | None = None, skipped: int = 0) -> None:
        super().__init__(precision=precision)
        # A counter for each stream, since its memory goes back to that stream's pool.
        self._skipped: dict[tuple[Backend, int | None], Array] = {}
        self.skipped_before = skipped
        if sums is not None:
            self.adopt(sums, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.precision, self.tensors(None))

    def tensors(self, d: int | None) -> dict[str, torch.Tensor]:
        """float64 host tensors. Given `d`, they have the same shapes however few rows were seen."""
        sums = self.on_host()  # this waits, so the counters below are final too
        values = {"skipped": self.skipped_before + sum(map(int, self._skipped.values()))}
        if sums is None and d is not None:
            sums = Sums(0, 0.0, np.zeros(d), np.zeros(d), np.zeros((d, d)))
        if sums is not None:
            # Masked and skipped rows were counted on the host, but have no weight.
            sums = replace(sums, count=int(sums.weight))
            values |= {name: getattr(sums, name) for name in STORED_SUMS}
        return {
            name: torch.tensor(value, dtype=torch.float64, device="cpu")
            for name, value in values.items()
        }

    def checked(
        self,
        before: Sums | None,
        part: Sums,
        backend: Backend,
        batch: Matrix,
        weights: Matrix | None,
    ) -> Sums:
        if (place := (backend, batch.stream_id)) not in self._skipped:
            self._skipped[place] = backend.xp.zeros((), np.int64)
        return backend.add_if_finite(before, part, self._skipped[place])[0]


def read(tensors: Mapping[str, torch.Tensor]) -> tuple[Sums | None, int]:
    """The sums and the count of skipped batches that `Tally.tensors` gave."""
    arrays = {name: value.detach().cpu().double().numpy().copy() for name, value in tensors.items()}
    skipped = int(arrays["skipped"])
    if not arrays.get("weight"):
        return None, skipped
    noise = float(arrays["arithmetic_noise"]), float(arrays["input_roundoff"])
    weight, anchor, offset, scatter = (arrays[name] for name in ARRAYS)
    return Sums(int(arrays["count"]), weight, anchor, offset, scatter, *noise), skipped


def _unpickled(precision: Precision, tensors: Mapping[str, torch.Tensor]) -> Tally:
    return Tally(precision, *read(tensors))


class Statistics:
    """Not buffers, so that neither `.half()` nor DistributedDataParallel's broadcast touch them."""

    def __init__(self, d: int, precision: Precision, shared: Sums | None = None) -> None:
        self._d, self._precision = d, precision
        self.shared, self.local = Tally(precision, shared), Tally(precision)

    def sync(self) -> None:
        """Add every rank's local sums to the shared ones, in rank order, so with the same bits."""
        total, skipped = read(self.shared.tensors(self._d))
        mine = self.local.tensors(self._d)
        for rank in range(dist.get_world_size() if is_distributed() else 1):
            sums, their_skipped = read(broadcast(mine, rank))
            total = total if sums is None else add(total, sums)
            skipped += their_skipped
        self.shared, self.local = Tally(self._precision, total, skipped), Tally(self._precision)

    def take_skipped(self) -> int:
        """After `sync`: the batches skipped since this was last called."""
        skipped, self.shared.skipped_before = self.shared.skipped_before, 0
        return skipped

    def state(self) -> dict[str, torch.Tensor]:
        return {
            f"{part}_{name}": tensor
            for part in PARTS
            for name, tensor in getattr(self, part).tensors(self._d).items()
        }

    def load(self, state: Mapping[str, torch.Tensor]) -> None:
        for part in PARTS:
            own = {k.removeprefix(f"{part}_"): v for k, v in state.items() if k.startswith(part)}
            setattr(self, part, Tally(self._precision, *read(own)))


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def broadcast(tensors: Mapping[str, torch.Tensor], rank: int) -> Mapping[str, torch.Tensor]:
    """The float64 host tensors of `rank`, in one message."""
    if not is_distributed():
        return tensors
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
    if "nccl" in dist.get_backend():  # it carries only GPU memory
        flat = flat.cuda()
    dist.broadcast(flat, rank)
    pieces = flat.cpu().split([tensor.numel() for tensor in tensors.values()])
    return {
        name: piece.reshape(tensor.shape)
        for (name, tensor), piece in zip(tensors.items(), pieces, strict=True)
    }
