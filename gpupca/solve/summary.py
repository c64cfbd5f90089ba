"""What a solve needs to know about the rows, besides their scatter."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpupca.base.dtypes import (
    FLOAT32,
    Floats,
    roundoff,
)
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.dwarfing import by_column, dwarfing_of, sample_of, typical_sizes
from gpupca.inputs import Matrix
from gpupca.solve.options import Options

# Of the largest variance. An eigensolver resolves the first; once its small pairs have been solved
# again, where columns differ in scale, the second.
RESOLVED, RESOLVED_AGAIN = 1e-11, 1e-280
COMPUTED_NOISE = 1e-12  # of float32 rows' variance, from the sums that made them, as in a network
LEAST_STEPS = {2.0**-11: 2.0**-24}  # by roundoff: float16 is subnormal from 6e-5
LIKE = 1e4  # a column with under so many times a direction's variance has hardly cancelled in it


class Noise(NamedTuple):
    """The variance that rounding may have added along some directions."""

    products: Floats
    stored: Floats  # of the rows
    sampled: Floats  # the most that a sample shows of that


@dataclass(frozen=True, eq=False)
class Summary:
    count: int
    weight: float
    divisor: float
    mean: Floats  # (d,)
    variance: Floats  # (d,), over `divisor`
    arithmetic_noise: float
    input_roundoff: float
    dwarfing: float | Floats = 1.0

    @classmethod
    def of(cls, gathered: Accumulator, options: Options) -> "Summary":
        divisor, sums = gathered.divisor(options.ddof), gathered.total()
        assert sums is not None
        return cls(
            gathered.count,
            gathered.weight,
            divisor,
            gathered.read(lambda sums: sums.mean),
            gathered.read(lambda sums: sums.scatter.diagonal() / divisor),
            sums.noise_for(options.kept),
            sums.input_roundoff,
            sums.dwarfing,
        )

    def beside(self, rows: Matrix, options: Options) -> "Summary":
        """With the dwarfing that some of the rows show, where no sums were probed for it."""
        gaps = np.linalg.norm(np.diff(sample_of(rows), axis=0) / self.scale(options), axis=1)
        whole = np.linalg.norm(np.sqrt(self.variance) / self.scale(options))
        size = np.quantile(gaps[gaps > 0], 0.25) / whole if gaps.any() and whole else 0
        if (most := dwarfing_of(size)) == 1:
            return self
        sizes = np.hypot(np.sqrt(self.variance), self.mean)
        return replace(self, dwarfing=by_column(most, sizes, typical_sizes([], rows)))

    @property
    def most_dwarfing(self) -> float:
        return float(np.max(self.dwarfing))

    @property
    def max_rank(self) -> int:
        return min(len(self.mean), max(self.count, int(self.weight)))

    def scale(self, options: Options) -> Floats:
        return np.sqrt(np.where((self.variance > 0) & options.standardize, self.variance, 1.0))

    def total_variance(self, options: Options) -> float:
        """The trace of the matrix to be solved."""
        scale = self.scale(options)
        with np.errstate(over="ignore"):
            spread, mean = np.sqrt(self.variance) / scale, self.mean / scale
            about_origin = 0.0 if options.center else mean @ mean * (self.weight / self.divisor)
        if not np.isfinite(about_origin):
            raise ValueError("the squares of the mean overflow float64; scale the values down")
        return float(spread @ spread + about_origin)

    def squares(self, options: Options) -> Floats:
        """The diagonal of the matrix to be solved."""
        mean = 0.0 if options.center else self.mean * np.sqrt(self.weight / self.divisor)
        return np.asarray((np.hypot(np.sqrt(self.variance), mean) / self.scale(options)) ** 2)

    def leaves_little(self, options: Options, variances: Floats) -> bool:
        """Whether the variance that these leave out is lost in the rounding of the total."""
        is_all = len(variances) >= self.max_rank
        return not is_all and variances.sum() > (1 - RESOLVED) * self.total_variance(options) > 0

    def hides_small_pairs(self, options: Options, variances: Floats, has_root: bool) -> bool:
        """Whether the last of these, or the rest, is lost in rounding, and yet can be had."""
        is_lost = len(variances) and variances[-1] < RESOLVED * variances[0]
        if not (is_lost or self.leaves_little(options, variances)):
            return False
        squares = self.squares(options)
        is_graded = not options.center or squares[squares > 0].min() < 1e-3 * squares.max()
        # The solver's rounding goes by the largest variance, which many columns may add up to.
        return bool(has_root or is_graded or variances.max(initial=0) > 100 * squares.max())

    def noise_along(self, variances: Floats, components: Floats, options: Options) -> Noise:
        scale, spread = self.scale(options), np.sqrt(self.variance)
        u = self.input_roundoff / self.dwarfing
        with np.errstate(over="ignore", divide="ignore"):
            # A value is rounded evenly within a step that goes by its power of two.
            sizes = np.abs(self.mean + np.linspace(-1.7, 1.7, 16)[:, None] * spread)
            steps = 2 * u * np.exp2(np.floor(np.log2(sizes))) / scale
            np.maximum(steps, LEAST_STEPS.get(self.input_roundoff, 0) / scale, out=steps)
            stored = np.minimum((steps**2).mean(axis=0) / 12, 1e300) * (spread > 0)
        narrow_share = (min(self.input_roundoff / roundoff(FLOAT32), 1) / self.dwarfing) ** 2
        tau = np.maximum(self.arithmetic_noise, COMPUTED_NOISE * narrow_share)
        columns = tau * (squares := (spread / scale) ** 2), stored
        products, along = (np.einsum("kj,kj,j->k", components, components, own) for own in columns)
        # A sample's largest variance of pure noise is this many times the true one.
        chance = (1 + (len(scale) / self.count) ** 0.5) ** 2
        near = np.flatnonzero((variances < 10 * (products + chance * along)) & (variances > 0))
        if not len(near):
            return Noise(products, along, chance * along)

        def lie_along(limits: Floats) -> NDArray[np.intp]:
            """Those that are mostly along columns whose limits their variances pass."""
            shares = components[near] ** 2 * (limits < variances[near, None])
            return near.compress(shares.sum(axis=1) > 0.5)

        # Such a one has only a little of a far larger column's noise mixed in.
        apart = lie_along(self.squares(options) / LIKE)
        products[apart] = components[apart] ** 2 @ (self.arithmetic_noise * squares)
        largest = chance * along
        largest[lie_along(10 * chance * stored)] /= chance
        return Noise(products, along, largest)

    def pairs_needed(self, options: Options) -> int:
        options.check_rank(self.max_rank, f"min(n_samples, n_features)={self.max_rank}")
        if options.n_components == "mle" and self.max_rank < len(self.mean):
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        return self.max_rank if options.count is None else options.count
