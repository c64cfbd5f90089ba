"""Asking rows whether they vary where their scatter shows nothing but rounding.

Such a direction is most often null, as with a redundant column. If it is not, its variance is
faint, or a few long rows dwarf the rest. A probe answers 0 for null, and else how many times.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.backends.protocol import Affine, Backend
from gpupca.backends.row_map import AffineMap
from gpupca.base.dtypes import DOUBLE_NOISE, EPSILON, FLOAT64, Array, Floats, is_narrow, roundoff
from gpupca.gather.dwarfing import dwarfing_of, sample_of
from gpupca.inputs import ALL, Columns, Matrix
from gpupca.sums import Sums

FAINT = 1e-11  # of the columns' variance; which leaves room for them to grow before the next look
# A root made from a scatter leaks ε², over the least variance that it shows, into null directions.
# As many columns as there are rows are ill-conditioned by nature, so those have a lower bar.
LEAKY, LEAKY_IN_FEW = 1e-5, 1e-8
STEEP = 1e-9  # a column with less of the largest one's variance may be lost in its rounding
SHORT = 1e-3  # rows of this share of their columns' size are dwarfed, and not short by chance
MIXTURES = 4  # one alone may be nearly at right angles to what varies


@dataclass(frozen=True, eq=False)
class Probe:
    mean: Floats
    axes: Floats  # (d, m): each is a column less what the others explain of it
    plain: Floats  # the same, without the entries that may be only their error
    mixtures: Affine  # of the axes, along which all the rows can be scored
    leak: Floats  # (d,), what an axis's error may add to a score, for a unit of each column
    is_faint: bool  # if not, only the rounding of half-precision rows would hide the axes
    has_few_rows: bool
    may_leak: bool
    is_steep: bool  # whether the axes' rounding may count beside the smallest column

    @classmethod
    def of(cls, sums: Sums, backend: Backend) -> Self | None:
        """None if there are no such directions, but for those that too few rows leave."""
        diagonal, u = backend.to_host(sums.scatter.diagonal()), sums.input_roundoff
        varying, rounding = np.flatnonzero(diagonal > 0), 10 * u * u
        largest = np.sort(varying[np.argsort(-diagonal[varying])[: sums.count - 1]])
        shown, has_few_rows = correlation(sums, backend, largest), len(largest) < len(varying)
        faint = LEAKY_IN_FEW if has_few_rows and not is_narrow(u) else FAINT
        # The scatter of two rows always looks whole, even if one dwarfs the other.
        if sums.count != 2 and backend.is_definite(shown, max(faint, rounding)):
            return None
        matrix = backend.to_host(correlation(sums, backend, varying))
        groups = [np.arange(len(varying)), *[np.searchsorted(varying, largest)] * has_few_rows]
        with threads.for_factoring(len(matrix)):
            each, least = zip(*(_residuals(matrix, own, rounding) for own in groups), strict=True)
        if not (m := (found := np.concatenate(each, axis=2)).shape[2]):
            return None
        units, both = np.zeros(len(diagonal)), np.zeros((2, len(diagonal), m))
        units[varying], both[:, varying] = np.sqrt(float(sums.weight) / diagonal[varying]), found
        (axes, plain), mean = both * units[:, None], backend.to_host(sums.mean)
        mixtures = Affine(mean, axes @ np.random.default_rng(0).standard_normal((m, MIXTURES)))
        is_faint = rounding < faint or has_few_rows or not backend.is_definite(shown, faint)
        leak, may_leak = 10 * EPSILON * units, least[0] < LEAKY and not is_narrow(u)
        is_steep = is_narrow(u) and STEEP * units.max() ** 2 > np.vecdot(plain.T, plain.T).min()
        may_leak |= is_steep
        return cls(mean, axes, plain, mixtures, leak, is_faint, has_few_rows, may_leak, is_steep)

    def of_rows(self, rows: Matrix, backend: Backend) -> float:
        """Narrow rows have faint variances only where most are dwarfed, so a sample will do."""
        points, u = sample_of(rows), roundoff(rows.stored_dtype)
        if not is_narrow(u):
            columns = Columns.of(rows)
            along = AffineMap(self.mixtures, columns, backend.name, "double", dtype=FLOAT64)
            scores = along.of_batch(rows).host(ALL)
            extremes = np.unique([scores.argmin(axis=0), scores.argmax(axis=0)])
            points = np.vstack([points, rows.pick(extremes)])
        return max(self._of_points(points, u), float(self.is_steep))

    def of_sums(self, sums: Sums) -> float:
        """Of a part, on the host. Its scatter may show what that of the whole has swamped."""
        squares, u = sums.scatter.diagonal(), sums.input_roundoff

        def shows(axes: Floats) -> Array:
            if sums.root is None:
                along = np.vecdot(axes.T, axes.T @ sums.scatter)
                noise = max(sums.arithmetic_noise, DOUBLE_NOISE, _rounding(u) ** 2)
            else:
                along, noise = np.sum((sums.root @ axes) ** 2, axis=0), (_rounding(u) / 10) ** 2
            return along > noise * (squares @ axes**2)

        sizes = np.sqrt((squares / sums.weight + sums.mean**2) @ self.plain**2)
        size = sizes[shows(self.plain)].min(initial=1)
        found = dwarfing_of(size) if size < SHORT or shows(self.axes).any() else 0
        if sums.most_dwarfing > 1:  # which among few rows may have been chance
            is_kept = self.has_few_rows or sums.count > len(squares)
            found = max(found, sums.most_dwarfing if is_kept else 1)
        return max(found, self._of_points(sums.mean[None], u))

    def _of_points(self, points: Floats, u: float) -> float:
        points = np.vstack([points, self.mean])
        # The origin stands in for a second short row, where only one is at hand.
        differ, pairs = _differences(np.vstack([points, 0 * self.mean]), self.plain, u)
        # The lower quartile: fill values may be many, and a few rows are short by chance.
        ranked = np.sort(np.where(differ, pairs, np.inf), axis=0)
        size = np.take_along_axis(ranked, differ.sum(axis=0, keepdims=True) // 4, 0).min() / 2
        leaks = np.linalg.norm((points - self.mean) * self.leak, axis=1, keepdims=True)
        varies = size < SHORT or _differences(points, self.axes, u, leaks)[0].any()
        return dwarfing_of(size) if varies else 0


def _differences(
    points: Floats, axes: Floats, u: float, leaks: Floats | float = 0
) -> tuple[Array, Floats]:
    """For each pair of points and each axis: whether more than rounding parts them; their size."""
    first, second = np.triu_indices(len(points), 1)
    scores, sizes = points @ axes, np.sqrt(points**2 @ axes**2)
    noise = _rounding(u) * sizes + leaks
    differ = np.abs(scores[first] - scores[second]) > noise[first] + noise[second]
    return differ, sizes[first] + sizes[second]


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


def _residuals(matrix: Floats, group: Array, rounding: float) -> tuple[Floats, float]:
    """Within these columns of a correlation: `axes` and `plain`, stacked; and the least pivot."""
    from scipy.linalg import lapack, solve_triangular

    if not (size := len(group)):
        return np.zeros((2, len(matrix), 0)), 1
    own = matrix[np.ix_(group, group)].T
    factor, order, rank, _ = lapack.dpstrf(own, tol=max(FAINT * size, rounding), overwrite_a=True)
    explained = solve_triangular(factor[:rank, :rank], factor[:rank, rank:])
    axes = np.zeros((len(matrix), size - rank))
    axes[group[order - 1]] = np.r_[-explained, np.eye(size - rank)]
    axes /= np.linalg.norm(axes, axis=0)
    least = factor[rank - 1, rank - 1] ** 2
    sizes, error = np.abs(axes), 10 * (rounding / least) ** 0.5 + 1000 * EPSILON / least
    return np.stack([axes, axes * (sizes > np.minimum(error, sizes.max(axis=0) / 30))]), least


def _rounding(u: float) -> float:
    """Of a row, with a wide margin. Narrow ones bear that of the sums that made them, too."""
    return max(10 * u, 1e-5 if is_narrow(u) else 1e-14)
