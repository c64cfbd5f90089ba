"""Batches into `Sums`: where each goes, and checking them."""

import copy
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu import compiled_sums
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cpu.compiled_sums import Extent, Triangles
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, Floats, Precision, check_precision
from gpupca.gather.placement import Placement
from gpupca.gather.pool import Pool, capacity_for
from gpupca.inputs import ALL, Columns, Matrix, Rows
from gpupca.native import kernels
from gpupca.sums import Sums, add, divisor

LONG_ROWS = 1 << 16  # beside so many, making `Sums` costs nothing
UNCHECKED_BATCHES = 32  # of files, between one wait for a GPU and the next


class Accumulator:
    """The rows so far: as sums on whichever device took the last of them, and on the CPU also as
    the kernel's triangles and as a pool. None of the three ever changes, so a copy costs nothing.
    """

    _kept: float  # what `forget` has left of the sums, which do not show it yet
    _triangles: Triangles | None
    _pool: Pool | None
    _kind: tuple[Any, ...]  # of the rows in those two
    _total: Sums | None  # a cache of all three together

    def __init__(self, device: str = "auto", precision: Precision = "auto") -> None:
        check_precision(precision)
        self.device, self.precision = dispatch.check_device(device), precision
        self.columns: Columns | None = None
        self._start_from(None, Placement())

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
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

        If `last`, no more rows are expected, so all end up in the sums.
        """
        given = inputs.as_input(X, sample_weight)
        if isinstance(given, Matrix) and not last and self._pooled(given):
            return self  # it is like the batch before it, which was checked
        trial: Accumulator = copy.copy(self)
        rows, flags = inputs.as_rows(given), []
        job = Extent(self.count + (rows.shape[0] or 0), is_open=not last or rows.shape[0] is None)
        for number, batch in enumerate(rows.batches()):
            if not batch.shape[0]:
                continue
            if check:
                check(batch)
            columns = trial._joined(Columns.of(batch), batch.source)
            good = trial._take(batch, job)
            trial.columns = columns
            if rows is given and rows.is_steady and trial.backend is not CPU:
                # A wait would empty the card's pipeline, and a bad batch can be read again.
                flags.append((number, good))
                if len(flags) == UNCHECKED_BATCHES:
                    trial._check_late(flags, rows)
            elif good is not True and not trial._is_good(good):
                raise inputs.explain_sums(batch)
        trial._check_late(flags, rows)
        if last:
            trial._settle()
        self.__dict__ = trial.__dict__
        return self

    def hold(self, rows: Matrix) -> None:
        """Start from a copy of finite rows, to be multiplied only if their sums are ever read."""
        self.columns, self._kind = Columns.of(rows), self._kind_of(rows)
        self._pool = Pool.of(rows)

    def forget(self, keep: float) -> None:
        """Multiply every weight so far by `keep`. The device is left alone until `total`."""
        dispatch.refuse_capture(self._place.like)
        if self._triangles or self._pool:
            self._settle()
        self._kept, self._total = self._kept * keep, None

    def plus(self, other: Self) -> "Accumulator":
        """Both sets of rows, on this one's device."""
        result: Accumulator = copy.copy(self)
        if other.columns is None:
            return result
        result.columns = self._joined(other.columns, "the second operand")
        mine, place = result.total(), self._place
        if mine is None:
            backend = dispatch.for_fitting(self.device, None, 0, other.backend)
            place = replace(other._place, backend=backend)
        theirs = other._place.moved(other.total(), place)
        assert theirs is not None
        with place.scope():
            if mine is not None:  # which may be written over
                theirs = replace(theirs, scatter=place.backend.xp.copy(theirs.scatter))
            both, good = place.backend.add_if_finite(mine, theirs)
            if not good:
                raise ValueError("the sum of these moments overflows float64")
        result._start_from(both, place)
        return result

    def adopt(self, host_sums: Sums, names: tuple[str, ...] | None) -> Self:
        """Start from sums that were stored."""
        self.columns = Columns(len(host_sums.anchor), names)
        self._start_from(host_sums, Placement())
        return self

    def near(self, data: Matrix) -> "Accumulator":
        """A copy on the device that holds `data`."""
        place = Placement(dispatch.for_applying(self.device, data, 0), data)
        twin: Accumulator = copy.copy(self)
        twin._start_from(self._place.moved(self.total(), place), place)
        return twin

    @property
    def backend(self) -> Backend:
        return self._place.backend

    @property
    def count(self) -> int:
        count = self._sums.count if self._sums else 0
        count += self._triangles.count if self._triangles else 0
        return count + (self._pool.used if self._pool else 0)

    @property
    def weight(self) -> float:
        return float(self.read(lambda sums: sums.weight)) if self.count else 0.0

    def divisor(self, ddof: float) -> float:
        """Σw − ddof, or an error if there are too few rows for that."""
        return divisor(self.count, self.weight, ddof)

    def total(self) -> Sums | None:
        """All the sums. The triangles and the pool stay, so that reading changes no later bits."""
        if self._total is None:
            self._decay()
            twin: Accumulator = copy.copy(self)
            twin._settle()
            self._total = twin._sums
        return self._total

    def on_host(self) -> Sums | None:
        return self._place.to_host(self.total())

    def read(self, quantity: Callable[[Sums], Any]) -> Floats:
        """Work something out from the sums where they are, and bring only that to the host."""
        sums = self.total()
        assert sums is not None
        with self.scope():
            return np.asarray(self.backend.to_host(quantity(sums)))

    def scope(self) -> AbstractContextManager[object]:
        return self._place.scope()

    def _start_from(self, sums: Sums | None, place: Placement) -> None:
        self._sums, self._place, self._kept, self._kind = sums, place, 1.0, ()
        self._triangles = self._pool = self._total = None

    def _joined(self, columns: Columns, label: str | None) -> Columns:
        if not columns.width:
            raise ValueError("X has no columns")
        return self.columns.join(columns, "Moments", label) if self.columns else columns

    def _kind_of(self, batch: Matrix) -> tuple[Any, ...]:
        """Batches may share a pool and triangles if these are the same."""
        return batch.dtype, self.precision, self.device, batch.gpu, batch.shape[1], batch.names

    def _take(self, batch: Matrix, job: Extent) -> Array:
        """Gives a flag that the batch was finite."""
        if self._pooled(batch):
            return True
        n, kind = batch.shape[0], self._kind_of(batch)
        rows = max(job.rows, self.count + n)
        backend = self._place.backend_for(self.device, batch, rows, self.columns is None)
        is_all = not job.is_open and n == job.rows
        if not batch.weights and backend is self.backend is CPU and n < LONG_ROWS and not is_all:
            if kind != self._kind:
                self._settle()
            self._decay()
            self._kind = kind
            capacity = capacity_for(batch, self.precision, job.is_open)
            if capacity and self._pooled_in_parts(batch, capacity, job):
                return True
            if not batch.is_sparse and compiled_sums.can_sum(batch, self.precision):
                return self._multiply(batch, job) or self._skip(batch)
        self._settle()
        return self._add(batch, backend, job.rows)

    def _pooled(self, batch: Matrix) -> bool:
        """Take it into the pool, if there is one with room for its like."""
        pool = None if batch.weights else self._pool
        fits = pool and 0 < batch.shape[0] < pool.room and self._kind_of(batch) == self._kind
        if not (pool and fits and (pool := pool.plus(batch.host(ALL)))):
            return False
        self._total, self._pool = None, pool
        return True

    def _pooled_in_parts(self, batch: Matrix, capacity: int, job: Extent) -> bool:
        """Each pool that it fills is multiplied. If any value is suspect, none is taken."""
        trial: Accumulator = copy.copy(self)
        block = batch.host(ALL)
        while len(block):
            pool = trial._pool or Pool.empty(batch, capacity)
            if (filled := pool.plus(block[: pool.room])) is None:
                return False
            trial._pool, block = filled, block[pool.room :]
            if not filled.room:
                trial._empty_pool(job)
        self.__dict__ = trial.__dict__ | {"_total": None}
        return True

    def _empty_pool(self, job: Extent) -> None:
        pool, self._pool = self._pool, None
        if pool is None:
            return
        dtype, precision = self._kind[:2]
        if compiled_sums.can_sum(pool.rows, precision):
            self._multiply(pool.rows, job, later=job.is_open or job.rows > self.count + pool.used)
            return
        with CPU.scope():
            part = CPU.sums(pool.rows, None, precision, self._sums, 0)
            self._sums = add(self._sums, part.with_noise_of(dtype, precision), overwrite=True)

    def _multiply(self, rows: Matrix, job: Extent, later: bool = False) -> bool:
        """Into the triangles, unless the rows are not finite."""
        old = self._triangles or Triangles(kernels.chosen())
        earlier = [self._sums] if self._sums else []
        if later:
            new = old.plus_later(rows, earlier, job)
        else:
            with CPU.scope():
                new = old.plus(rows, slice(0, rows.shape[0]), earlier, job)
            if not new.is_finite:
                return False
        self._triangles, self._total = new, None
        if new.count >= compiled_sums.SPAN_ROWS:
            self._join_triangles()
        return True

    def _join_triangles(self) -> None:
        if self._triangles:
            with CPU.scope():
                part, self._triangles = self._triangles.sums().with_noise_of(*self._kind[:2]), None
                self._sums = add(self._sums, part, overwrite=True)

    def _settle(self) -> None:
        """Put everything into the sums."""
        if self._total is not None:
            self._start_from(self._total, self._place)
        self._decay()
        self._empty_pool(Extent(self.count, is_open=False))
        self._join_triangles()

    def _decay(self) -> None:
        if self._kept != 1 and self._sums:
            with self.scope():
                self._sums = self._sums.decayed(self._kept)
                # This waits, since the sums may next be read on another stream.
                self.backend.to_host(self._sums.scatter[0, :1])
        self._kept = 1.0

    def _add(self, batch: Matrix, backend: Backend, rows: int) -> Array:
        old = self._place
        before = old.moved(self._sums, Placement(backend, batch))
        with backend.handover(old.like, batch), backend.scope(batch):
            part = backend.sums(batch, batch.weights, self.precision, before, rows)
            part = part.with_noise_of(batch.dtype, self.precision)
            total, good = backend.add_if_finite(before, part, self._skips(backend, batch))
            self._start_from(total, Placement.of(backend, batch))
        return good

    def _skips(self, backend: Backend, batch: Matrix) -> Array:
        """Where a subclass counts bad batches, instead of raising."""
        return None

    def _skip(self, batch: Matrix) -> bool:
        if (counter := self._skips(CPU, batch)) is not None:
            counter += 1
        return False

    def _is_good(self, flag: Array) -> bool:
        with self.scope():
            return bool(flag)  # an update's one wait for the device

    def _check_late(self, flags: list[tuple[int, Array]], rows: Rows) -> None:
        for number, good in flags:
            if not self._is_good(good):
                raise inputs.explain_sums(next(itertools.islice(rows.batches(), number, None)))
        flags.clear()
