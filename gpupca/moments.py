"""The weight, mean and covariance of rows seen so far."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu import CPU
from gpupca.backends.matrix import Matrix
from gpupca.backends.pool import Pool
from gpupca.backends.protocol import Backend
from gpupca.dtypes import (
    FLOAT64,
    DType,
    Floats,
    Precision,
    check_precision,
    roundoff,
    working_dtype,
)
from gpupca.inputs import Columns
from gpupca.sums import Sums, add

NARROW_NOISE, DOUBLE_NOISE = 4e-6, 1e-14
SQUARES_HELD = 6  # d × d float64 arrays alive at once, counting the eigensolver's


class Moments:
    """Gathers C = (1/n) Σ (xᵢ−μ)(xᵢ−μ)ᵀ in one pass, in O(d²) memory.

    Use it to stream, to resume, or to fit parts in different places: `a + b` is the moments of
    both sets of rows, and `PCA.fit_moments` solves from them. NumPy's equivalent is `np.cov`.
    """

    def __init__(self, device: str = "auto", precision: Precision = "auto") -> None:
        check_precision(precision)
        self._device = dispatch.check_device(device)
        self._precision = precision
        self._columns: Columns | None = None
        self._backend: Backend = CPU
        self._like: Matrix | None = None  # no rows, but the stream and allocator of the last ones
        self._sums: Sums | None = None
        self._pool: Pool | None = None  # rows accepted, but not yet in `_sums`
        self._with_pool: Sums | None = None  # a cache of the two together

    def update(self, X: Any, sample_weight: Any = None) -> Self:
        """Add an array of rows, or an iterable of them. If this raises, nothing was added."""
        self._update(X, sample_weight)
        return self

    def __add__(self, other: "Moments") -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        result, theirs = copy.copy(self), other._total()
        if theirs is None or other._columns is None:
            return result
        result._columns = self._joined(other._columns, "the second operand")
        if result._sums is None:
            result._backend = dispatch.for_fitting(self._device, None, 0, other._backend)
            result._like = other._like
        if other._backend is not result._backend:
            theirs = other._to_host(theirs)
        with result._scope():
            if other._backend is not result._backend:
                theirs = theirs.map(result._backend.to_device)
            result._sums = add(result._sums, theirs)
            if not result._sums.finite():
                raise ValueError("the sum of these moments overflows float64")
        return result

    @property
    def count(self) -> int:
        """The number of rows, whatever their weights."""
        return (self._sums.count if self._sums else 0) + (self._pool.count if self._pool else 0)

    @property
    def weight(self) -> float:
        """Σ wᵢ, which is `count` without weights."""
        return float(self._read(lambda sums: sums.weight)) if self.count else 0.0

    @property
    def mean(self) -> Floats:
        self._divisor(0)
        return self._read(lambda sums: sums.mean)

    def covariance(self, ddof: float = 0) -> Floats:
        """The scatter over Σw − ddof."""
        divisor = self._divisor(ddof)
        return self._read(lambda sums: sums.scatter / divisor)

    def correlation(self) -> Floats:
        """Pearson's correlations. A constant column has 0 with every column, itself included."""
        covariance = self.covariance()
        spread = np.sqrt(covariance.diagonal())
        inverse = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        correlation: Floats = np.clip(covariance * np.outer(inverse, inverse), -1, 1)
        np.fill_diagonal(correlation, spread > 0)
        return correlation

    def __repr__(self) -> str:
        width = self._columns.width if self._columns else 0
        return f"<Moments of {self.count:,} rows × {width:,} on {self._backend.name}>"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _sums=self._total(), _pool=None, _with_pool=None)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Host arrays and plain values, so that a pickle opens without a GPU."""
        sums = self._on_host()
        return {
            "device": self._device,
            "precision": self._precision,
            "names": self._columns and self._columns.names,
            "sums": sums and dict(vars(sums)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Moments.__init__(self, state["device"], state["precision"])
        if state["sums"]:
            self._adopt(Sums(**state["sums"]), state["names"])

    def _adopt(self, host_sums: Sums, names: tuple[str, ...] | None) -> Self:
        self._sums, self._columns = host_sums, Columns(len(host_sums.anchor), names)
        return self

    def _near(self, data: Matrix) -> Self:
        """A copy on the device that holds `data`."""
        twin, sums = copy.copy(self), self._on_host()
        twin._backend, twin._like = dispatch.for_applying(self._device, data, 0), data
        with twin._scope():
            twin._sums = sums and sums.map(twin._backend.to_device)
        return twin

    def _update(
        self, X: Any, sample_weight: Any, check: Callable[[Matrix], None] | None = None
    ) -> None:
        # One batch goes in whole or not at all; a stream has to be tried on a copy.
        target = copy.copy(self) if inputs.is_stream(X) else self
        expected = self.count + inputs.known_rows(X)
        for batch, weights in inputs.weighted_batches(X, sample_weight):
            if batch.shape[0]:
                if check:
                    check(batch)
                target._add(batch, weights, expected)
        self.__dict__ = target.__dict__

    def _add(self, batch: Matrix, weights: Matrix | None, expected_rows: int) -> None:
        n, d = batch.shape
        columns = self._joined(Columns.of(batch), batch.source)
        products = max(expected_rows, self.count + n) * d * d
        backend = dispatch.for_fitting(self._device, batch, products, self._backend)
        if self._columns is None or backend is not self._backend:
            backend = self._with_room(backend, batch)

        if not (weights is None and backend is self._backend and self._pooled(batch)):
            moving = backend is not self._backend
            before = self._on_host() if moving else self._total()
            with backend.scope(batch):
                if moving and before:
                    before = before.map(backend.to_device)
                part = backend.sums(batch, weights, self._precision, before, expected_rows)
                part = self._stamped(part, batch.dtype)
                self._sums = self._checked(before, part, backend, batch, weights)
                self._like = None if batch.gpu is None else batch.empty((0, d), FLOAT64)
            self._backend, self._pool = backend, None
        self._columns, self._with_pool = columns, None

    def _checked(
        self,
        before: Sums | None,
        part: Sums,
        backend: Backend,
        batch: Matrix,
        weights: Matrix | None,
    ) -> Sums:
        total = add(before, part)
        if not total.finite():  # an update's one wait for the device
            raise inputs.explain_sums(batch, weights)
        return total

    def _pooled(self, batch: Matrix) -> bool:
        is_bytes = batch.dtype.itemsize == 1  # kept so, since they are multiplied exactly
        working = batch.dtype if is_bytes else working_dtype(batch.dtype, self._precision)
        capacity = self._backend.pools(batch, working)
        if not capacity:
            return False
        pool = self._pool
        if pool is not None and not pool.has_room(batch, working):
            self._sums, self._with_pool, pool.count = self._total(), None, 0
        if pool is None or not pool.has_room(batch, working):
            pool = Pool(capacity, batch.shape[1], batch.dtype, working)
        with self._backend.scope():
            taken = pool.take(batch)
        if taken:
            self._pool = pool
        return taken

    def _total(self) -> Sums | None:
        """All the sums. The pool is left as it is, so that reading changes no later bits."""
        pool = self._pool
        if pool is None or not pool.count:
            return self._sums
        if self._with_pool is None:
            with self._backend.scope():
                part = self._backend.sums(pool.rows(), None, self._precision, self._sums, 0)
                self._with_pool = add(self._sums, self._stamped(part, pool.source))
        return self._with_pool

    def _on_host(self) -> Sums | None:
        sums = self._total()
        return sums and self._to_host(sums)

    def _to_host(self, sums: Sums) -> Sums:
        with self._scope():
            return sums.map(self._backend.to_host)

    def _scope(self) -> AbstractContextManager[object]:
        return self._backend.scope(self._like)

    def _read(self, quantity: Callable[[Sums], Any]) -> Floats:
        sums = self._total()
        assert sums is not None
        with self._scope():
            return np.asarray(self._backend.to_host(quantity(sums)))

    def _stamped(self, part: Sums, dtype: DType) -> Sums:
        """Record the noise that the contract allows, so that every backend whitens alike."""
        noise = max(arithmetic_noise(dtype, self._precision), part.arithmetic_noise)
        return replace(part, arithmetic_noise=noise, input_roundoff=roundoff(dtype))

    def _joined(self, columns: Columns, label: str | None) -> Columns:
        if not columns.width:
            raise ValueError("X has no columns")
        return self._columns.join(columns, "Moments", label) if self._columns else columns

    def _with_room(self, backend: Backend, batch: Matrix) -> Backend:
        d = batch.shape[1]
        needed = SQUARES_HELD * 8 * d * d
        if needed > backend.memory() and dispatch.is_optional(self._device, batch):
            backend = CPU
        inputs.check_memory(needed, backend.memory(), f"a {d:,} × {d:,} covariance", backend.name)
        return backend

    def _divisor(self, ddof: float) -> float:
        return divisor(self.count, self.weight, ddof)


def covariance(X: Any, ddof: float = 0) -> Floats:
    """(1/n) Σ (xᵢ−μ)(xᵢ−μ)ᵀ of an array or an iterable of batches; 1/(n − ddof) if given."""
    return Moments().update(X).covariance(ddof)


def divisor(count: int, weight: float, ddof: float) -> float:
    if not ddof >= 0:
        raise ValueError(f"ddof must not be negative, got {ddof!r}")
    if not count:
        raise ValueError("there are no rows (0 samples); at least one is needed")
    if not weight:
        raise ValueError("every sample weight is zero; at least one must be positive")
    if ddof and weight < ddof + 1:
        have = f"{count} sample(s)" if weight == count else f"weights that total {weight:g}"
        raise ValueError(f"ddof={ddof} needs {ddof + 1} samples, but got {have}; use ddof=0")
    return weight - ddof


def arithmetic_noise(dtype: DType, precision: Precision) -> float:
    return DOUBLE_NOISE if working_dtype(dtype, precision) == FLOAT64 else NARROW_NOISE
