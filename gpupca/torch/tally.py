"""Activations into sums, leaving out padding and bad rows, with no wait for a GPU."""

import math
import warnings
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Array, Floats
from gpupca.gather.accumulate import Accumulator
from gpupca.inputs import adapt

# Fading and adding each pass over d × d, so on the CPU small batches wait, and are weighted.
SMALL_ROWS, MOST_WAITING = 256, 64
LARGEST = 1e140  # the squares of larger values could overflow float64
BAD_MASK = (
    "a mask must be 1 to keep a row and 0 to leave it out, but this one looks additive: it is "
    "negative somewhere, or floating-point and all 0. Pass booleans, such as `additive == 0`"
)


class Tally(Accumulator):
    """Call `settle` before reading it. No field is changed in place, so a copy is its own."""

    may_wait = False
    skipped = 0  # batches that had a bad row
    _waiting: tuple[Tensor | float, ...] = ()  # batches and fades, in turn
    # For each stream, on its device: rows left out, batches with a bad row, and bad masks.
    _counts: dict[tuple[torch.device, int | None], Tensor] = {}  # noqa: RUF012
    _is_screened = False

    def take(self, x: Tensor, mask: Tensor | None) -> None:
        """`x` has its features last, and `mask` has its other axes."""
        if mask is not None and mask.shape != x.shape[:-1]:
            raise ValueError(f"mask must have shape {tuple(x.shape[:-1])}, not {tuple(mask.shape)}")
        if not x.numel():
            return
        rows = x.detach().reshape(-1, x.shape[-1])
        rows = rows.bfloat16() if rows.is_floating_point() and rows.itemsize == 1 else rows
        is_bad = None if mask is None else _is_additive(mask)
        if is_bad is not None and (is_bad.is_cpu or not _is_queued(rows)):
            if is_bad:
                raise ValueError(BAD_MASK)
            is_bad = None
        # Compared first, so that the copy is not of a pinned buffer that will be refilled.
        keep = None if mask is None else (mask != 0).reshape(-1)
        if _is_queued(rows):
            self._flush()
            self._take_on_device(rows, keep, is_bad)
            return
        rows = rows.cpu() if keep is None or keep.all() else rows.cpu()[keep.cpu()]
        first = next((own for own in self._waiting if isinstance(own, Tensor)), rows)
        if self._waiting and len(rows) <= SMALL_ROWS and rows.dtype == first.dtype:
            self._waiting += (rows.clone(),)
        else:
            self._flush()
            self._take_on_host([rows], None)

    def fade(self, keep: float) -> None:
        """As `forget`, which makes the next batch wait for a GPU."""
        dispatch.refuse_capture(self.place.like)
        if len(self._waiting) >= MOST_WAITING:
            self._flush()
        self._waiting += (keep,)
        if self.backend is not CPU:
            self._flush()

    def settle(self) -> Self:
        """Bring the sums and the counts up to date. This waits for the device."""
        self._flush()
        if self._counts or not self.is_lean:
            self._settle()
        if self._counts and self._sums:
            self.read(lambda sums: sums.weight)  # after which every stream's counts are final
            left_out, skipped, masks = np.sum([c.tolist() for c in self._counts.values()], 0)
            self._start_from(replace(self._sums, count=self.count - int(left_out)), self.place)
            self.skipped, self._counts = self.skipped + int(skipped), {}
            if masks:
                raise ValueError(f"{BAD_MASK}. Its batch was left out")
        return self

    def warn_of_bad_rows(self, where: str = "") -> None:
        if self.skipped:
            message = f"{self.skipped:,} batch(es){where} had rows with NaN or infinity"
            warnings.warn(f"{message}; those rows were skipped", RuntimeWarning, stacklevel=3)

    def _take_on_device(self, rows: Tensor, keep: Tensor | None, is_bad: Tensor | None) -> None:
        """Picking rows would wait for their number, so the others are given no weight."""
        dispatch.refuse_capture(matrix := adapt(rows))
        rows = rows if rows.is_floating_point() or rows.itemsize == 1 else rows.double()
        good = _are_good(rows)
        keep = torch.ones_like(good) if keep is None else keep.to(rows.device, non_blocking=True)
        is_bad = good.new_zeros(()) if is_bad is None else is_bad.to(rows.device)
        has_bad_row, keep = (keep & ~good).any(), keep & good & ~is_bad
        place, out = (rows.device, matrix.stream_id), ~keep
        counts = torch.stack([out.sum(), has_bad_row, is_bad]) + self._counts.get(place, 0)
        try:
            self._is_screened = True
            self.update(rows.masked_fill(out[:, None], 0), keep)
        finally:
            self._is_screened = False
        self._counts = self._counts | {place: counts}

    def _take_on_host(self, batches: list[Tensor], weights: Floats | None) -> None:
        rows = torch.cat(batches) if len(batches) > 1 else batches[0]
        try:
            self.update(rows, weights)
        except ValueError:  # it added nothing
            if (good := _are_good(rows)).all():
                raise
            self.update(rows[good], None if weights is None else weights[good.numpy()])
            self.skipped += sum(not own.all() for own in good.split([len(b) for b in batches]))

    def _flush(self) -> None:
        waiting, self._waiting, kept = self._waiting, (), 1.0
        batches, weights = [], []
        for item in reversed(waiting):
            if isinstance(item, Tensor):
                batches.append(item)
                weights.append(np.full(len(item), kept))
            else:
                kept *= item
        if kept != 1:
            self._settle()
            self.doubts = self.doubts.decayed(kept)
            with self.scope():  # on the stream of the last batch, which the next is ordered after
                self._start_from(self._sums and self._sums.decayed(kept), self.place)
        if batches:  # weighted products are float64 anyway, and saying so spares a look at them
            precision, self.precision = self.precision, "double"
            try:
                self._take_on_host(batches, np.concatenate(weights))
            finally:
                self.precision = precision

    def _is_good(self, flag: Array) -> bool:
        return self._is_screened or super()._is_good(flag)


def _is_queued(x: Tensor) -> bool:
    return x.is_cuda or x.is_meta


def _are_good(rows: Tensor) -> Tensor:
    if not rows.is_floating_point():
        return rows.new_ones(len(rows), dtype=torch.bool)
    limit = LARGEST if rows.itemsize == 8 else math.inf
    return torch.lt(torch.linalg.vector_norm(rows, math.inf, dim=1), limit)


def _is_additive(mask: Tensor) -> Tensor | None:
    """A 0-d flag, or None if its dtype rules that out."""
    if not mask.dtype.is_signed:
        return None
    is_negative = ~(mask >= 0).all()
    return is_negative | ~mask.any() if mask.is_floating_point() else is_negative
