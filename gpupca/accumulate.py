"""Batches into `Sums`: choosing their device, pooling small ones, and undoing a failed stream."""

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
from gpupca.dtypes import (
    FLOAT64,
    DType,
    Floats,
    Precision,
    arithmetic_noise,
    check_precision,
    roundoff,
)
from gpupca.inputs import Columns, Matrix
from gpupca.pool import KernelPool, Pool, RowPool
from gpupca.sums import Sums, add, divisor


class Accumulator:
    """The sums of the rows so far, on whichever device took the last of them."""

    def __init__(self, device: str = "auto", precision: Precision = "auto") -> None:
        check_precision(precision)
        self.device, self.precision = dispatch.check_device(device), precision
        self.columns: Columns | None = None
        self.backend: Backend = CPU
        # An empty array that remembers the last batch's stream and allocator.
        self._like: Matrix | None = None
        self._sums: Sums | None = None
        self._pool: Pool | None = None  # rows accepted, but not yet in `_sums`
        self._with_pool: Sums | None = None  # a cache of the two together
        self._kept = 1.0  # what `forget` has left of `_sums`, which do not show it yet

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _pool=copy.copy(self._pool))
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
        is_source = is_stream and inputs.is_source(X)
        # One batch goes in whole or not at all; a stream has to be tried on a copy.
        trial: Accumulator = copy.copy(self) if is_stream else self
        for batch, weights in inputs.weighted_batches(X, sample_weight):
            if not batch.shape[0]:
                continue
            if check:
                check(batch)
            columns = trial._joined(Columns.of(batch), batch.source)
            backend = trial._backend_for(batch, expected_rows)
            may_pool = weights is None and backend is trial.backend is CPU
            may_pool &= is_stream or not last
            if not (may_pool and trial._pooled(batch, expected_rows, is_source)):
                before = trial._total_on(backend, batch)
                with backend.handover(trial._like, batch), backend.scope(batch):
                    part = backend.sums(batch, weights, self.precision, before, expected_rows)
                    part = self._stamped(part, batch.dtype)
                    trial._keep(
                        trial.checked(before, part, backend, batch, weights), backend, batch
                    )
            trial.columns, trial._with_pool = columns, None
        if last or isinstance(trial._pool, KernelPool):
            trial.empty_pool()
        self.__dict__ = trial.__dict__
        return self

    def hold(self, rows: Matrix) -> None:
        """Start from a copy of these rows, to be multiplied only if their sums are ever read."""
        pool = RowPool(rows, self.precision, rows.shape[0])
        with self.scope():
            is_held = pool.take(rows)
        if is_held:
            self._pool, self.columns = pool, Columns.of(rows)
        else:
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
        dispatch.refuse_capture(self._like)
        if self._pool is not None:
            self.empty_pool()
        self._kept *= keep

    def plus(self, other: Self) -> "Accumulator":
        """Both sets of rows, on this one's device."""
        result: Accumulator = copy.copy(self)
        if other.columns is None:
            return result
        result.columns = self._joined(other.columns, "the second operand")
        result.empty_pool()
        if result._sums is None:
            result.backend = dispatch.for_fitting(self.device, None, 0, other.backend)
            result._like = other._like
        theirs = other._total_on(result.backend, result._like)
        assert theirs is not None
        with result.scope():
            if result._sums is not None:  # which may be written over
                theirs = replace(theirs, scatter=result.backend.xp.copy(theirs.scatter))
            result._sums, good = result.backend.add_if_finite(result._sums, theirs)
            if not good:
                raise ValueError("the sum of these moments overflows float64")
        return result

    def adopt(self, host_sums: Sums, names: tuple[str, ...] | None) -> Self:
        """Start from sums that were stored."""
        self._sums, self.columns = host_sums, Columns(len(host_sums.anchor), names)
        return self

    def near(self, data: Matrix) -> "Accumulator":
        """A copy on the device that holds `data`."""
        backend = dispatch.for_applying(self.device, data, 0)
        sums = self._total_on(backend, data)
        twin: Accumulator = copy.copy(self)
        twin._sums, twin._pool, twin._with_pool = sums, None, None
        twin.backend, twin._like = backend, data
        return twin

    @property
    def count(self) -> int:
        return (self._sums.count if self._sums else 0) + (self._pool.count if self._pool else 0)

    @property
    def weight(self) -> float:
        return float(self.read(lambda sums: sums.weight)) if self.count else 0.0

    def divisor(self, ddof: float) -> float:
        """Σw − ddof, or an error if there are too few rows for that."""
        return divisor(self.count, self.weight, ddof)

    def total(self) -> Sums | None:
        """All the sums. The pool is left as it is, so that reading changes no later bits."""
        if self._kept != 1:
            self._fade()
        pool = self._pool
        if pool is None or not pool.count:
            return self._sums
        if self._with_pool is None:
            with self.scope():
                part = pool.sums(self._sums, self.precision)
                self._with_pool = add(self._sums, self._stamped(part, pool.source), spend=True)
        return self._with_pool

    def empty_pool(self) -> None:
        """Multiply the pooled rows, and give up their memory."""
        self._sums, self._pool, self._with_pool = self.total(), None, None

    def on_host(self) -> Sums | None:
        sums = self.total()
        with self.scope():
            return sums and sums.map(self.backend.to_host)

    def read(self, quantity: Callable[[Sums], Any]) -> Floats:
        """Work something out from the sums where they are, and bring only that to the host."""
        sums = self.total()
        assert sums is not None
        with self.scope():
            return np.asarray(self.backend.to_host(quantity(sums)))

    def scope(self) -> AbstractContextManager[object]:
        """Arithmetic on the sums belongs inside this."""
        return self.backend.scope(self._like)

    def _fade(self) -> None:
        """This waits, since the sums may next be read on another stream."""
        with self.scope():
            if faded := self._sums and self._sums.faded(self._kept):
                self.backend.to_host(faded.scatter[0, :1])
        self._sums, self._kept = faded, 1.0

    def _joined(self, columns: Columns, label: str | None) -> Columns:
        if not columns.width:
            raise ValueError("X has no columns")
        return self.columns.join(columns, "Moments", label) if self.columns else columns

    def _backend_for(self, batch: Matrix, expected_rows: int) -> Backend:
        n, d = batch.shape
        products = max(expected_rows, self.count + n) * d * d
        backend = dispatch.for_fitting(self.device, batch, products, self.backend)
        if self.columns is None or backend is not self.backend:
            needed = backend.squares_held * 8 * d * d
            if needed > backend.memory() and dispatch.is_optional(self.device, batch):
                backend = CPU
            dispatch.check_memory(
                backend.squares_held * 8 * d * d, backend, f"a {d:,} × {d:,} covariance"
            )
        return backend

    def _total_on(self, backend: Backend, like: Matrix | None) -> Sums | None:
        if backend is self.backend:
            return self.total()
        sums = self.on_host()
        with backend.scope(like):
            return sums and sums.map(backend.to_device)

    def _keep(self, total: Sums, backend: Backend, batch: Matrix) -> None:
        self._like = None if batch.gpu is None else batch.empty((0, batch.shape[1]), FLOAT64)
        self._sums, self.backend, self._pool = total, backend, None

    def _pooled(self, batch: Matrix, expected_rows: int, is_source: bool) -> bool:
        pool, precision = self._pool, self.precision
        by_kernel = is_source and KernelPool.suits(batch, precision)
        if isinstance(pool, RowPool) and not by_kernel and RowPool.suits(batch, precision):
            if not pool.has_room(batch, precision):  # its memory is used again
                self._sums, self._with_pool, pool.count = self.total(), None, 0
        elif isinstance(pool, RowPool):
            pool = None
        if pool is None or not pool.has_room(batch, precision):
            if not (by_kernel or RowPool.suits(batch, precision)):
                return False
            self.empty_pool()
            pool = (
                KernelPool(batch, self._sums, expected_rows)
                if by_kernel
                else RowPool(batch, precision)
            )
        with self.scope():
            taken = pool.take(batch)
        if taken:
            self._pool = pool
        return taken

    def _stamped(self, part: Sums, dtype: DType) -> Sums:
        """Record the noise that the contract allows, so that every backend whitens alike."""
        noise = max(arithmetic_noise(dtype, self.precision), part.arithmetic_noise)
        return replace(part, arithmetic_noise=noise, input_roundoff=roundoff(dtype))
