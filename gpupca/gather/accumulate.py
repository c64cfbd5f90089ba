"""Batches into `Sums`: checking them, and undoing a failed stream."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Floats, Precision, check_precision
from gpupca.gather.placement import Placement
from gpupca.gather.pool import KernelPool
from gpupca.gather.total import Total
from gpupca.inputs import Columns, Matrix
from gpupca.sums import Sums, divisor


class Accumulator:
    """The sums of the rows so far, on whichever device took the last of them."""

    def __init__(self, device: str = "auto", precision: Precision = "auto") -> None:
        check_precision(precision)
        self.device, self.precision = dispatch.check_device(device), precision
        self.columns: Columns | None = None
        self._total = Total()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _total=copy.copy(self._total))
        return twin

    def update(
        self,
        X: Any,
        sample_weight: Any = None,
        check: Callable[[Matrix], None] | None = None,
        *,
        last: bool = False,
    ) -> Self:
        """Add all of `X`, or if this raises, none. `check` may refuse a batch.

        If `last`, no more rows are expected, so none are left in the pool.
        """
        is_stream, expected_rows = inputs.is_stream(X), self.count + inputs.known_rows(X)
        in_files = is_stream and inputs.is_source(X)
        # One batch goes in whole or not at all; a stream has to be tried on a copy.
        trial: Accumulator = copy.copy(self) if is_stream else self
        for batch, weights in inputs.weighted_batches(X, sample_weight):
            if not batch.shape[0]:
                continue
            if check:
                check(batch)
            columns, total = trial._joined(Columns.of(batch), batch.source), trial._total
            job_rows = max(expected_rows, total.count + batch.shape[0])
            backend = total.place.backend_for(self.device, batch, job_rows, trial.columns is None)
            may_pool = weights is None and backend is trial.backend is CPU
            may_pool &= is_stream or not last
            if not (may_pool and total.pooled(batch, self.precision, expected_rows, in_files)):
                trial._add(batch, weights, backend, expected_rows)
            trial.columns = columns
        if last or isinstance(trial._total.pool, KernelPool):
            trial._total.empty_pool()
        self.__dict__ = trial.__dict__
        return self

    def hold(self, rows: Matrix) -> None:
        """As `Total.hold`."""
        self.columns = Columns.of(rows)
        if not self._total.hold(rows, self.precision):
            self.update(rows, last=True)

    def checked(
        self,
        before: Sums | None,
        part: Sums,
        backend: Backend,
        batch: Matrix,
        weights: Matrix | None,
    ) -> Sums:
        """The new total, or an error that names the bad row of `batch`."""
        total, good = backend.add_if_finite(before, part)
        if not good:  # an update's one wait for the device
            raise inputs.explain_sums(batch, weights)
        return total

    def forget(self, keep: float) -> None:
        """Multiply every weight so far by `keep`. The device is left alone until `total`."""
        dispatch.refuse_capture(self._total.place.like)
        self._total.forget(keep)

    def plus(self, other: Self) -> "Accumulator":
        """Both sets of rows, on this one's device."""
        result: Accumulator = copy.copy(self)
        if other.columns is None:
            return result
        result.columns = self._joined(other.columns, "the second operand")
        mine, place = result.total(), self._total.place
        if mine is None:
            backend = dispatch.for_fitting(self.device, None, 0, other.backend)
            place = replace(other._total.place, backend=backend)
        theirs = other._total.place.moved(other.total(), place)
        assert theirs is not None
        with place.scope():
            if mine is not None:  # which may be written over
                theirs = replace(theirs, scatter=place.backend.xp.copy(theirs.scatter))
            both, good = place.backend.add_if_finite(mine, theirs)
            if not good:
                raise ValueError("the sum of these moments overflows float64")
        result._total = Total(both, place)
        return result

    def adopt(self, host_sums: Sums, names: tuple[str, ...] | None) -> Self:
        """Start from sums that were stored."""
        self._total, self.columns = Total(host_sums), Columns(len(host_sums.anchor), names)
        return self

    def near(self, data: Matrix) -> "Accumulator":
        """A copy on the device that holds `data`."""
        place = Placement(dispatch.for_applying(self.device, data, 0), data)
        twin: Accumulator = copy.copy(self)
        twin._total = Total(self._total.place.moved(self.total(), place), place)
        return twin

    @property
    def backend(self) -> Backend:
        return self._total.place.backend

    @property
    def count(self) -> int:
        return self._total.count

    @property
    def weight(self) -> float:
        return float(self.read(lambda sums: sums.weight)) if self.count else 0.0

    def divisor(self, ddof: float) -> float:
        """Σw − ddof, or an error if there are too few rows for that."""
        return divisor(self.count, self.weight, ddof)

    def total(self) -> Sums | None:
        return self._total.value()

    def on_host(self) -> Sums | None:
        return self._total.place.to_host(self.total())

    def read(self, quantity: Callable[[Sums], Any]) -> Floats:
        """Work something out from the sums where they are, and bring only that to the host."""
        sums = self.total()
        assert sums is not None
        with self.scope():
            return np.asarray(self.backend.to_host(quantity(sums)))

    def scope(self) -> AbstractContextManager[object]:
        return self._total.place.scope()

    def _joined(self, columns: Columns, label: str | None) -> Columns:
        if not columns.width:
            raise ValueError("X has no columns")
        return self.columns.join(columns, "Moments", label) if self.columns else columns

    def _add(self, batch: Matrix, weights: Matrix | None, backend: Backend, rows: int) -> None:
        old = self._total.place
        before = old.moved(self.total(), Placement(backend, batch))
        with backend.handover(old.like, batch), backend.scope(batch):
            part = backend.sums(batch, weights, self.precision, before, rows)
            part = part.with_noise_of(batch.dtype, self.precision)
            total = self.checked(before, part, backend, batch, weights)
            self._total = Total(total, Placement.of(backend, batch))
