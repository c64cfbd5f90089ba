"""Variances too faint for a float64 scatter, which ends at about 1e-15 of its diagonal.

A direction in which it shows nothing is most often null, as with a redundant column. So the rows
are asked. If they vary along it, the sums carry a root R, with RᵀR the scatter. QR builds it,
which squares nothing and so reaches twice as many decades, but is several times slower.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from gpupca.backends.protocol import Affine, Backend
from gpupca.backends.row_map import AffineMap
from gpupca.base.dtypes import DOUBLE_NOISE, EPSILON, FLOAT64, Array, Floats, is_narrow, roundoff
from gpupca.base.ranges import slices
from gpupca.inputs import ALL, Columns, Matrix
from gpupca.sums import Sums

FAINT = 1e-11  # of the columns' variance; which leaves room for them to grow before the next look
BLOCK_VALUES = 1 << 21


@dataclass(frozen=True, eq=False)
class Probe:
    """A random one of the directions in which a scatter shows nothing."""

    scores: Affine  # along it, about the mean
    leak: Floats  # (d,), what its own error may add to a score, for a unit of each column

    @classmethod
    def of(cls, sums: Sums, backend: Backend) -> Self | None:
        """None if there are no such directions, but for those that too few rows leave."""
        diagonal = backend.to_host(sums.scatter.diagonal())
        varying = np.flatnonzero(diagonal > 0)
        largest = np.sort(varying[np.argsort(-diagonal[varying])[: sums.count - 1]])
        if backend.is_definite(correlation(sums, backend, largest), FAINT):
            return None
        from scipy.linalg import lapack, solve_triangular

        matrix, m = backend.to_host(correlation(sums, backend, varying)), len(varying)
        factor, order, rank, _ = lapack.dpstrf(matrix.T, tol=FAINT * m, overwrite_a=True)
        if rank == m:
            return None
        free = np.random.default_rng(0).standard_normal(m - rank)
        own = np.r_[-solve_triangular(factor[:rank, :rank], factor[:rank, rank:] @ free), free]
        (direction, leak), columns = np.zeros((2, len(diagonal))), varying[order - 1]
        spread = np.sqrt(diagonal[columns] / float(sums.weight))
        direction[columns] = own / np.linalg.norm(own) / spread
        # Bounded, since a false alarm costs only time.
        leak[columns] = 10 * EPSILON / max(factor[rank - 1, rank - 1], 1e-3) / spread
        return cls(Affine(backend.to_host(sums.mean), direction[:, None]), leak)

    def meets_rows(self, rows: Matrix, backend: Backend) -> bool:
        """The extremes show a few rows that vary; the quartiles, many beside a far longer one."""
        along = AffineMap(self.scores, Columns.of(rows), backend.name, "double", dtype=FLOAT64)
        scores = along.of_batch(rows).host(ALL)[:, 0]
        order = np.argsort(scores[:: (step := len(scores) // 1024 + 1)]) * step
        quartiles = order[[len(order) // 4, 3 * len(order) // 4]]
        some = rows.pick(np.unique([scores.argmin(), scores.argmax(), *quartiles]))
        points = np.vstack([some.astype(np.float64), self.scores.before])
        return self._tells_apart(points, roundoff(rows.stored_dtype))

    def meets_sums(self, sums: Sums) -> bool:
        """Of a part, on the host. Its scatter may show what that of the whole has swamped."""
        direction, u = self.scores.matrix[:, 0], sums.input_roundoff
        noise = max(sums.arithmetic_noise, DOUBLE_NOISE, _rounding(u) ** 2)
        floor = noise * (direction**2 @ sums.scatter.diagonal())
        shows = sums.root is not None or direction @ sums.scatter @ direction > floor
        return bool(shows or self._tells_apart(np.stack([sums.mean, self.scores.before]), u))

    def _tells_apart(self, points: Floats, u: float) -> bool:
        direction, gaps = self.scores.matrix[:, 0], points[:, None] - points
        sizes = _rounding(u) * np.linalg.norm(points * direction, axis=1)
        noise = sizes[:, None] + sizes + np.linalg.norm(gaps * self.leak, axis=2)
        return bool((np.abs(gaps @ direction) > noise).any())


def rooted(
    total: Sums,
    backend: Backend,
    probe: Probe | None,
    parts: Iterable[Sums | None],
    rows: Matrix | None = None,
) -> Sums:
    """`total`, the sum of `parts` and `rows`, with a root if any of those meets `probe`."""
    if probe is None:
        return replace(total, root=None)
    known = [part.map(backend.to_host) for part in parts if part and float(part.weight)]
    if not (any(map(probe.meets_sums, known)) or (rows and probe.meets_rows(rows, backend))):
        return total
    return replace(total, root=joined_root(total.map(backend.to_host), known, rows))


def joined_root(total: Sums, parts: list[Sums], rows: Matrix | None = None) -> Floats:
    """All are on the host. Of `total`, only the mean is read."""
    d = len(total.anchor)

    def of_part(part: Sums) -> Floats:
        gap = (part.anchor - total.anchor) + (part.offset - total.offset)
        return np.vstack([root_of(part), np.sqrt(part.weight) * gap])

    def of_rows(rows: Matrix) -> Iterator[Floats]:
        for span in slices(rows.shape[0], max(4 * d, BLOCK_VALUES // d)):
            block = (rows.host(span).astype(np.float64) - total.anchor) - total.offset
            weights = rows.weights.host(span).astype(np.float64) if rows.weights else np.ones(1)
            yield block * np.sqrt(weights)[:, None]

    root = np.empty((0, d))
    for block in chain(map(of_part, parts), of_rows(rows) if rows else ()):
        root = np.asarray(np.linalg.qr(np.vstack([root, block]), "r"))
    return root


def root_of(sums: Sums) -> Floats:
    """Of sums on the host. Without a root of their own, what their scatter cannot show is null."""
    if sums.root is not None:
        return sums.root
    spread = np.sqrt(sums.scatter.diagonal().clip(0))
    divisors = spread + (spread == 0)
    values, vectors = np.linalg.eigh(sums.scatter / divisors / divisors[:, None])
    is_shown = values > max(DOUBLE_NOISE, 4 * EPSILON * values[-1])
    return np.asarray(np.sqrt(values[is_shown, None]) * vectors.T[is_shown] * spread)


def correlation(sums: Sums, backend: Backend, columns: Array) -> Array:
    """Of these rising columns, on the device of the sums."""
    places = None if len(columns) == len(sums.scatter) else backend.to_device(columns)
    matrix = (
        backend.xp.copy(sums.scatter) if places is None else sums.scatter[places[:, None], places]
    )
    spread = backend.xp.sqrt(matrix.diagonal())
    matrix /= spread
    matrix /= spread[:, None]
    return matrix


def _rounding(u: float) -> float:
    """Of a row, with a wide margin. Narrow ones bear that of the sums that made them, too."""
    return max(10 * u, 1e-5 if is_narrow(u) else 1e-14)
