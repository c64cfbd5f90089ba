"""Batches into `Sums`: where each goes, and checking them."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu import compiled_sums
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cpu.compiled_sums import Extent, Triangles
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import (
    FLOAT64,
    NARROW_NOISE,
    Array,
    DType,
    Floats,
    Precision,
    arithmetic_noise,
    check_precision,
    working_dtype,
)
from gpupca.gather.addition import Addition
from gpupca.gather.doubts import NO_DOUBTS, UNKNOWN, Components, Doubts
from gpupca.gather.faint import rooted
from gpupca.gather.placement import Placement
from gpupca.gather.pool import Pool, capacity_for
from gpupca.gather.probe import Probe
from gpupca.inputs import ALL, Columns, Matrix, Rows
from gpupca.native import kernels
from gpupca.sums import Sums, add, divisor

LONG_ROWS = 1 << 16  # beside so many, making `Sums` costs nothing
UNCHECKED_BATCHES = 32  # of files, between one wait for a GPU and the next


class Kind(NamedTuple):
    """Batches may share a pool and triangles if this is the same."""

    stored_dtype: DType = FLOAT64
    precision: Precision = "auto"
    others: tuple[object, ...] = ()


class Accumulator:
    """The rows so far: as sums on whichever device took the last of them, and on the CPU also as
    the kernel's triangles and as a pool. None of the three ever changes, so a copy costs nothing.
    """

    components: Components = None  # whose variances must be right; with 0, only the entries must
    doubts = UNKNOWN
    may_wait = True  # if not, the owner of sums on a GPU calls `look` when it waits anyway
    is_lean = False  # for one of hundreds: no pool, one triangle, no cache, no care for float32

    _kept: float  # what `forget` has left of the sums, which do not show it yet
    _triangles: Triangles | None
    _pool: Pool | None
    _kind: Kind  # of the rows in those two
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
        rows = inputs.as_rows(given)
        # A wait would empty a card's pipeline, and steady rows can be read again.
        can_defer = rows is given and rows.is_steady
        trial = (can_defer and self._with(rows, check, last, True)) or self._with(rows, check, last)
        assert trial is not None
        self.__dict__ = trial.__dict__
        return self

    def aim_at(self, components: Components) -> None:
        if components != self.components and self.columns is not None:
            self._settle()
            self.doubts = UNKNOWN
        self.components = components

    def look(self) -> None:
        """Renew `doubts`, for which this waits. Variances that the old ones lost are disowned."""
        self._settle()
        if (sums := self._sums) is None:
            return
        with self.scope():
            doubts_of = partial(Doubts.of, sums, self.backend, self.components)
            old, found = self.doubts, doubts_of()
            if not (
                old.were_enough(sums, self.backend, found) or doubts_of(10 * NARROW_NOISE).are_none
            ):
                noise = max(sums.arithmetic_noise, NARROW_NOISE)
                self._start_from(replace(sums, arithmetic_noise=noise, sound=0), self._place)
            elif found.are_none and sums.most_dwarfing > 1:
                self._start_from(replace(sums, dwarfing=1.0), self._place)
        # Scores are safe only while each batch is watched.
        is_watched = self.may_wait or self.backend is CPU
        self.doubts = found if is_watched or found.are_none else Doubts(found.limits, found.count)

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
        self.doubts = self.doubts.decayed(keep)

    def plus(self, other: "Accumulator") -> Self:
        """Both sets of rows, on this one's device."""
        result = copy.copy(self)
        if other.columns is None:
            return result
        result.columns = self._joined(other.columns, "the second operand")
        mine, place = result.total(), self._place
        if mine is None:
            backend = dispatch.for_fitting(self.device, None, 0, other.backend)
            place = replace(other.place, backend=backend)
        given = other.place.moved(other.total(), place)
        assert given is not None
        with place.scope():
            # A copy, since it may be written over.
            theirs = replace(given, scatter=place.backend.xp.copy(given.scatter)) if mine else given
            both, good = place.backend.add_if_finite(mine, theirs)
            if not good:
                raise ValueError("the sum of these moments overflows float64")
            if mine is not None and self.components != 0:
                is_sound = Doubts.of_double(both, place.backend, self.components).sound is not None
                probe = None if is_sound else Probe.of(both, place.backend)
                both = rooted(both, place.backend, probe, [mine, given])
        result._start_from(both, place)  # noqa: SLF001
        result.doubts = UNKNOWN
        return result

    def adopt(
        self, sums: Sums, names: tuple[str, ...] | None, place: Placement | None = None
    ) -> Self:
        """Start from sums that are in that place, or on the host."""
        self.columns = Columns(len(sums.anchor), names)
        self._start_from(sums, place or Placement())
        self.doubts = UNKNOWN
        return self

    def near(self, data: Matrix) -> "Accumulator":
        """A copy on the device that holds `data`."""
        place = Placement(dispatch.for_applying(self.device, data, 0), data)
        twin: Accumulator = copy.copy(self)
        twin._start_from(self._place.moved(self.total(), place), place)
        return twin

    @property
    def place(self) -> Placement:
        return self._place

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
            if self.is_lean:
                return twin._sums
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

    def _with(
        self, rows: Rows, check: Callable[[Matrix], None] | None, last: bool, defers: bool = False
    ) -> "Accumulator | None":
        """A copy that has taken the rows; or None, if a flag that it deferred was not good."""
        trial: Accumulator = copy.copy(self)
        flags = []
        is_open = not last or rows.shape[0] is None
        job = Extent(self.count + (rows.shape[0] or 0), is_open, self.is_lean)
        for batch in rows.batches():
            if not batch.shape[0]:
                continue
            if check:
                check(batch)
            columns = trial._joined(Columns.of(batch), batch.source)
            good = trial._take(batch, job, defers)
            trial.columns = columns
            if defers and trial.backend is not CPU:
                flags.append(good)
            elif good is not True and not trial._is_good(good):
                raise inputs.explain_sums(batch)
            if len(flags) == UNCHECKED_BATCHES:
                if not all(map(trial._is_good, flags)):
                    return None
                flags.clear()
        if not all(map(trial._is_good, flags)):
            return None
        if last:
            trial._settle()
        return trial

    def _start_from(self, sums: Sums | None, place: Placement) -> None:
        self._sums, self._place, self._kept, self._kind = sums, place, 1.0, Kind()
        self._triangles = self._pool = self._total = None

    def _joined(self, columns: Columns, label: str | None) -> Columns:
        if not columns.width:
            raise ValueError("X has no columns")
        return self.columns.join(columns, "Moments", label) if self.columns else columns

    def _kind_of(self, batch: Matrix) -> Kind:
        others = self.device, batch.dtype, batch.gpu, batch.shape[1], batch.names
        return Kind(batch.stored_dtype, self.precision, others)

    def _take(self, batch: Matrix, job: Extent, defers: bool) -> Array:
        """Gives a flag that the batch was finite. If it `defers`, a GPU's is read later."""
        if self._pooled(batch):
            return True
        n, kind = batch.shape[0], self._kind_of(batch)
        rows = max(job.rows, self.count + n)
        backend = self._place.backend_for(self.device, batch, rows, self.columns is None)
        is_part = (job.is_open or n < job.rows) and (n < LONG_ROWS or self.is_lean)
        if not batch.weights and backend is self.backend is CPU and is_part:
            if kind != self._kind:
                self._settle()
            self._decay()
            self._kind = kind
            capacity = not self.is_lean and capacity_for(batch, self.precision, job.is_open)
            if capacity and self._pooled_in_parts(batch, capacity, job):
                return True
            if not batch.is_sparse and self._multiply(batch, job):
                return True
        self._settle()
        return self._add(batch, backend, job.rows, self.precision, defers and backend is not CPU)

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
        later = job.is_open or job.rows > self.count + pool.used
        (rows := pool.rows).widened_from = self._kind.stored_dtype
        if not self._multiply(rows, job, later):
            self._join_triangles()
            self._add(rows, CPU, job.rows, self._kind.precision)

    def _multiply(self, rows: Matrix, job: Extent, later: bool = False) -> bool:
        """Into the triangles, unless the rows are not the kernel's, not finite, or due a look."""
        doubts = self._doubts_for(self._kind.stored_dtype, self._kind.precision)
        if doubts.needs_double or not compiled_sums.can_sum(rows, self._kind.precision):
            return False
        old, wide = self._triangles or Triangles(kernels.chosen()), doubts.widened(rows)
        earlier = [self._sums] if self._sums else []

        known = sum((sums.scatter.diagonal() for sums in earlier), np.zeros(d := rows.shape[1]))

        def allowed(diagonal: Floats, slack: float = 1) -> bool:
            return doubts is NO_DOUBTS or doubts.allow((known + diagonal[:d]) / slack)

        if old.count and not allowed(old.diagonal):
            return False
        if later:  # the slack is for the pools whose sums are not known yet
            new = old.plus_later(wide, earlier, job, lambda own: None if allowed(own, 2) else rows)
        else:
            with CPU.scope():
                new = old.plus(wide, slice(0, rows.shape[0]), earlier, job)
            if not (new.is_finite and allowed(new.diagonal)):
                return False
        self._triangles, self._total = new, None
        if new.count >= compiled_sums.SPAN_ROWS:
            self._join_triangles()
        return True

    def _join_triangles(self) -> None:
        if not (triangles := self._triangles):
            return
        (dtype, precision, _), self._triangles = self._kind, None
        with CPU.scope():
            if part := triangles.sums():
                doubts = self._doubts_for(dtype, precision)
                part = doubts.noted(doubts.narrowed(part), dtype, precision)
                self._sums = add(self._sums, part, overwrite=True)
        for rows in triangles.refused:
            self._add(rows, CPU, 0, precision)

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

    def _doubts_for(self, dtype: DType, precision: Precision) -> Doubts:
        is_rounded = precision == "auto" and arithmetic_noise(dtype, precision) == NARROW_NOISE
        cares = self.components != 0 and not self.is_lean
        return self.doubts if is_rounded and cares else NO_DOUBTS

    def _add(
        self, batch: Matrix, backend: Backend, rows: int, precision: Precision, defers: bool = False
    ) -> Array:
        """Straight into the sums."""
        old, doubts = self._place, self._doubts_for(batch.dtype, precision)
        before = old.moved(self._sums, Placement(backend, batch))
        is_double = batch.dtype.itemsize > 1 and working_dtype(batch.dtype, precision) == FLOAT64
        may_wait = self.may_wait or backend is CPU or batch.dtype.itemsize == 8
        if is_double := is_double and may_wait and self.components != 0:
            doubts = self.doubts if self.doubts.needs_double else UNKNOWN
        addition = Addition(backend, before, precision, rows, self.components, is_double)
        with backend.handover(old.like, batch), backend.scope(batch):
            if doubts is NO_DOUBTS or not may_wait:
                total, good = addition.of(batch, doubts)
            else:
                total, good, self.doubts = addition.watched(batch, doubts, defers)
            self._sums, self._place, self._total = total, Placement.of(backend, batch), None
        return good

    def _is_good(self, flag: Array) -> bool:
        with self.scope():
            return bool(flag)  # an update's one wait for the device
