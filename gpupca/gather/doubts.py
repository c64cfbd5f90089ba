"""Keeping small variances right where products are rounded.

Rounding moves the variance along v by a small share of Σ vⱼ²σⱼ². A direction with less variance
than `DOUBTFUL` of that is in doubt. Its scores are multiplied as one more column, which has a scale
of its own. If many are in doubt, the products are float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, TypeAlias

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import (
    DOUBLE_NOISE,
    FLOAT32,
    FLOAT64,
    UNPROBED_NOISE,
    Array,
    DType,
    Floats,
    HostArray,
    Precision,
    arithmetic_noise,
    is_narrow,
    roundoff,
)
from gpupca.base.memo import remembered
from gpupca.base.ranges import slices
from gpupca.gather.probe import FAINT, Probe, correlation
from gpupca.inputs import ALL, Matrix
from gpupca.inputs.matrix import ChangedWhenRead
from gpupca.sums import Sums, add

# What must be right: all the variances, the first so many, or those that make up such a share.
Components: TypeAlias = int | float | None

DOUBTFUL = 1e-3
GROWTH = 8  # of a column's scatter, before the sums are looked at again
MOST_SHARE = 1 / 8  # of the directions; the scores of more would cost about what float64 does
CACHED_ROWS, DEVICE_VALUES = 128, 1 << 24


def count_of(components: Components, d: int) -> int:
    """One more than are kept, since the noise variance and the error's limit rest on the next."""
    if isinstance(components, float):  # no more than such a share of them make up that share
        components = int(components * d) + 1
    return d if components is None else min(components + 1, d)


@dataclass(frozen=True, eq=False)
class Doubts:
    """What a look at some sums found, and so how the next rows are to be multiplied."""

    limits: Floats | None = None  # (d,), the diagonal of the scatter up to which this holds
    count: int = 0  # of the rows that were looked at
    needs_double: bool = True
    sound: Components = None  # those that it holds for
    # A row's scores are W (x − mean). U Wᵀ is the identity.
    directions: Floats | None = None  # (m, d), W
    duals: Floats | None = None  # (m, d), U
    shift: Floats | None = None  # (m,), W mean
    probe: Probe | None = None  # for the next rows, if the sums show nothing in some direction

    @classmethod
    def of(
        cls, sums: Sums, backend: Backend, components: Components, least: float = DOUBTFUL
    ) -> Self:
        """For rounded products. This waits for the device, and belongs inside its scope."""
        found = replace(cls.of_double(sums, backend, components, least), needs_double=False)
        if found.sound is not None:
            return found
        varying = np.flatnonzero((diagonal := backend.to_host(sums.scatter.diagonal())) > 0)
        if backend.is_definite(correlation(sums, backend, varying), least):
            return found
        with threads.for_factoring(len(varying)):
            axes = _doubtful_axes(backend.to_host(correlation(sums, backend, varying)))
        if axes is None:
            return replace(found, needs_double=True)
        spread = np.sqrt(diagonal[varying] / float(sums.weight))
        directions, duals = np.zeros((2, len(axes), len(diagonal)))
        directions[:, varying], duals[:, varying] = axes / spread, axes * spread
        shift = directions @ backend.to_host(sums.mean)
        return replace(found, directions=directions, duals=duals, shift=shift)

    @classmethod
    def of_double(
        cls, sums: Sums, backend: Backend, components: Components, least: float = FAINT
    ) -> Self:
        """For rows whose products are float64 anyway."""
        diagonal = backend.to_host(sums.scatter.diagonal())
        found, k = cls(GROWTH * diagonal.clip(0), sums.count), count_of(components, len(diagonal))
        if k < np.count_nonzero(diagonal > 0):
            # The kth variance is at least the least one of any k columns.
            largest = np.sort(np.argsort(-diagonal, kind="stable")[:k])
            if backend.is_definite(correlation(sums, backend, largest), least):
                return replace(found, sound=components)
        return found

    @property
    def are_none(self) -> bool:
        return not self.needs_double and self.directions is None

    def decayed(self, keep: float) -> Self:
        return self if self.limits is None else replace(self, limits=self.limits * keep)

    def allow(self, diagonal: Floats) -> bool:
        """Whether they still hold for a scatter with this diagonal."""
        return self.limits is not None and bool((diagonal <= self.limits).all())

    def were_enough(self, sums: Sums, backend: Backend, found: "Doubts") -> bool:
        """Whether rows multiplied as these doubts say have left every variance of `sums` right.

        What is `found` in them is no guide to scores: a column that has grown spreads its rounding
        through those into the others.
        """
        if self.directions is None or self.duals is None:
            return self.needs_double or found.are_none
        if ((diagonal := backend.to_host(sums.scatter.diagonal())) < 0).any():
            return False
        varying = np.flatnonzero(diagonal > 0)
        matrix, spread = correlation(sums, backend, varying), np.sqrt(diagonal[varying])
        w, u = self.directions[:, varying] * spread, self.duals[:, varying] / spread
        # The error along v scales as |v − WᵀUv|², and each score's variance times its part of v.
        own = np.vecdot(backend.to_host(backend.to_device(w) @ matrix), w).clip(0)
        spilt = (w @ w.T + np.diag(own)) @ u
        if (np.vecdot(u.T, spilt.T) > GROWTH).any():  # so an entry might miss the contract
            return False
        half = backend.to_device(u).T @ backend.to_device(spilt / 2 - w)
        share = DOUBTFUL / (2 * GROWTH)
        return backend.is_definite(matrix - share * (half + half.T), share - 1e-13)

    def sums(
        self, backend: Backend, rows: Matrix, precision: Precision, before: Sums | None, job: int
    ) -> Sums:
        """As `backend.sums`."""
        if self.are_none:
            return backend.sums(rows, rows.weights, precision, before, job)
        if self.needs_double or not rows.is_dense or rows.dtype.itemsize == 1:  # bytes are exact
            return backend.sums(rows, rows.weights, "double", before, job)
        is_there = backend is not CPU and backend.name == f"cuda:{rows.gpu}"
        parts = (
            backend.sums(wide, wide.weights, precision, before if backend is CPU else None, job)
            for wide in (self._widened_on(backend, rows) if is_there else [self.widened(rows)])
        )
        total = reduce(lambda first, second: add(first, second, backend.xp, overwrite=True), parts)
        return self.narrowed(total, backend)

    def noted(self, part: Sums, dtype: DType, precision: Precision) -> Sums:
        """With the noise that may be in it on any backend, so that all of them whiten alike."""
        noise = DOUBLE_NOISE if self.sound is None else arithmetic_noise(dtype, precision)
        is_unprobed = self.sound is not None and not is_narrow(roundoff(dtype))
        noise = max(noise, part.arithmetic_noise, UNPROBED_NOISE * is_unprobed)
        return replace(
            part, arithmetic_noise=noise, input_roundoff=roundoff(dtype), sound=self.sound
        )

    def widened(self, rows: Matrix) -> Matrix:
        """With their scores as more columns, which the thread that reads a block works out."""
        directions, shift = self.directions, self.shift
        if directions is None or shift is None:
            return rows
        (n, d), m = rows.shape, len(directions)

        @np.errstate(all="ignore")
        def with_scores(block: HostArray) -> HostArray:
            wide, exact = np.empty((len(block), d + m), FLOAT32), np.empty((CACHED_ROWS, d))
            for span in slices(len(block), CACHED_ROWS):
                wide[span, :d] = block[span]
                (own := exact[: span.stop - span.start])[...] = wide[span, :d]
                wide[span, d:] = own @ directions.T - shift
            return wide

        wide = ChangedWhenRead(rows, with_scores)
        wide.shape = n, d + m
        return wide

    def narrowed(self, sums: Sums, backend: Backend = CPU) -> Sums:
        """Of the rows alone. Along the directions, the scatter is that of the scores."""
        if self.directions is None:
            return sums
        w, u, _ = self._on(backend)
        d = w.shape[1]
        own, cross, scores = sums.scatter[:d, :d], sums.scatter[d:, :d], sums.scatter[d:, d:]
        error = cross + (scores - cross @ w.T) @ u - w @ own
        half = u.T @ (error - (error @ w.T) @ u / 2)
        scatter = own + (half + half.T)
        return replace(sums, anchor=sums.anchor[:d], offset=sums.offset[:d], scatter=scatter)

    def _widened_on(self, backend: Backend, rows: Matrix) -> Iterator[Matrix]:
        (n, d), (directions, _, shift) = rows.shape, self._on(backend)
        for span in slices(n, DEVICE_VALUES // d):
            wide = rows.empty((span.stop - span.start, d + len(directions)), FLOAT32)
            block, into = (
                backend.widen(backend.fetch(rows, span), FLOAT64),
                backend.fetch(wide, ALL),
            )
            into[:, :d], into[:, d:] = block, backend.inner(block, directions) - shift
            yield wide.labelled_as(rows, span)

    def _on(self, backend: Backend) -> list[Array]:
        tables = self.directions, self.duals, self.shift
        return remembered(self, backend, lambda: list(map(backend.to_device, tables)))


NO_DOUBTS, UNKNOWN = Doubts(needs_double=False, sound=0), Doubts()


def _doubtful_axes(matrix: Floats) -> Floats | None:
    """Of a correlation: orthonormal rows whose complement is beyond doubt, or None if too many.

    Pivoting finds columns that are beyond doubt together. The axes span the others' residuals.
    """
    from scipy.linalg import lapack

    d = len(matrix)
    _, order, rank, _ = lapack.dpstrf(matrix - DOUBTFUL * np.eye(d), tol=DOUBTFUL / 8)
    rank = min(rank, d - 1)
    if d - rank > MOST_SHARE * d:
        return None
    sound, rest = order[:rank] - 1, order[rank:] - 1
    residuals = np.zeros((d, d - rank))
    residuals[rest, np.arange(d - rank)] = 1
    inner, cross = matrix[np.ix_(sound, sound)], matrix[np.ix_(sound, rest)]
    residuals[sound] = -np.linalg.solve(inner, cross)
    axes = np.linalg.qr(residuals)[0]
    return np.asarray((axes @ np.linalg.eigh(axes.T @ matrix @ axes)[1]).T)
