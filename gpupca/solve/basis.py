"""The frozen result of a fit, and the maps that it defines."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import DOUBLE_NOISE, EPSILON, FLOAT32, Floats, roundoff
from gpupca.solve.options import Whiten

FOLDING_LIMIT = 4  # how many deviations of a score the mean may add before it must be subtracted
CANCELLING = 1e-10  # of the columns' variance: float32 would get such a score wrong by about 1%


@dataclass(frozen=True, eq=False)
class Basis:
    """y = V (x − μ) / s, and then y / √λ if whitening, and then Vᵀy for ZCA."""

    mean: Floats  # (d,), μ
    scale: Floats  # (d,), s
    components: Floats  # (k, d), V
    variances: Floats  # (k,), λ
    is_noise: NDArray[np.bool_]  # (k,), directions that hold only rounding error
    total_variance: float
    max_rank: int
    count: int
    divisor: float  # Σw − ddof
    whiten: Whiten
    eps: float = 0.0
    shrinkage: float = 0.0
    # Σ (λ / total)² over the directions left out, where no moments are kept that could tell.
    squares_left: float | None = None
    is_constant: NDArray[np.bool_] | None = None  # (d,), the columns that never varied, if any
    constants: Floats | None = None  # (d,), their values, where those are not `mean`
    input_roundoff: float = roundoff(FLOAT32)  # of the rows, and so of those values
    variance_left: float | None = None  # Σ λ over those left out, where the total would hide it

    @property
    def width(self) -> int:
        """Of the scores."""
        return len(self.mean if self.whiten == "zca" else self.variances)

    @property
    def divisors(self) -> Floats:
        """Of whitened scores. Noise is mapped to 0, unless shrinkage makes that needless."""
        mean_variance = self.total_variance / len(self.mean)
        shrunk = (1 - self.shrinkage) * self.variances + self.shrinkage * mean_variance
        is_dropped = self.is_noise & (self.shrinkage * mean_variance == 0)
        return np.where(is_dropped, np.inf, np.sqrt(shrunk + self.eps))

    @property
    def score_variances(self) -> Floats:
        """Of the fitted rows, before ZCA turns them back."""
        return self.variances / self.divisors**2 if self.whiten else self.variances

    @property
    def score_deviations(self) -> Floats:
        """The same as deviations, with 0 for noise."""
        return np.asarray(np.sqrt(self.score_variances * ~self.is_noise))

    @property
    def shares(self) -> Floats:
        return self.variances / (self.total_variance or 1.0)

    @property
    def remaining(self) -> float:
        """The variance of the directions left out."""
        if self.variance_left is not None:
            return self.variance_left
        difference = self.total_variance - float(self.variances.sum())
        is_shown = difference > DOUBLE_NOISE * self.total_variance
        return difference if is_shown and len(self.variances) < self.max_rank else 0.0

    @property
    def noise_variance(self) -> float:
        """The mean variance of the directions left out."""
        left_out = self.max_rank - len(self.variances)
        return self.remaining / left_out if left_out > 0 else 0.0

    def truncate(self, k: int) -> Self:
        left, dropped = self.squares_left, float(self.variances[k:].sum())
        return replace(
            self,
            squares_left=None if left is None else left + float(np.sum(self.shares[k:] ** 2)),
            variance_left=None if self.variance_left is None else self.variance_left + dropped,
            mean=self.mean.copy(),
            scale=self.scale.copy(),
            components=self.components[:k].copy(),
            variances=self.variances[:k].copy(),
            is_noise=self.is_noise[:k].copy(),
        )

    def projection(self) -> Affine:
        """Rows to scores."""
        matrix = self.components.T
        if (self.scale != 1).any():
            matrix = matrix / self.scale[:, None]
        if self.whiten:
            matrix = matrix / self.divisors
        if self.whiten == "zca":
            matrix = matrix @ self.components
        squares = self.components**2
        with np.errstate(over="ignore", invalid="ignore"):
            mean_parts = np.einsum("kj,j->k", squares, (self.mean / self.scale) ** 2)
            crossed = np.einsum("kj,j->k", squares, np.einsum("k,kj->j", self.variances, squares))
        foldable = bool((mean_parts / FOLDING_LIMIT**2 <= self.variances).all())
        cancels = (self.variances < CANCELLING * crossed) & (self.variances > 0) & ~self.is_noise
        return Affine(self.mean, matrix, foldable=foldable, cancels=bool(cancels.any()))

    def reconstruction(self) -> Affine:
        matrix = self.components * self.scale
        if self.whiten:
            matrix *= np.nan_to_num(self.divisors, posinf=0)[:, None]
        if self.whiten == "zca":
            matrix = self.components.T @ matrix
        return Affine(np.zeros(len(matrix)), matrix, self.mean, foldable=True)

    def covariance(self) -> Floats:
        """Of the probabilistic model: λ along each component, the noise variance elsewhere."""
        kept = np.maximum(self.variances, self.noise_variance)
        return self._spectral(kept, self.noise_variance) * np.outer(self.scale, self.scale)

    def precision(self) -> Floats:
        kept, noise = self.invertible_variances()
        return self._spectral(1 / kept, 1 / noise) / np.outer(self.scale, self.scale)

    def invertible_variances(self) -> tuple[Floats, float]:
        """Zeros are raised to the rounding level, so that a singular model still scores."""
        least = EPSILON * (self.total_variance or 1.0)
        lowest = np.maximum(self.noise_variance, least * (self.is_noise | (self.variances == 0)))
        return np.maximum(self.variances, lowest), self.noise_variance or least

    def _spectral(self, along: Floats, elsewhere: float) -> Floats:
        k, d = self.components.shape
        elsewhere = elsewhere if k < d else 0.0
        if elsewhere > 1e8 * along.min(initial=np.inf):  # a difference would cancel
            outside = np.eye(d) - self.components.T @ self.components
            inside = (self.components.T * along) @ self.components
            return np.asarray(inside + elsewhere * (outside @ outside.T))
        matrix: Floats = (self.components.T * (along - elsewhere)) @ self.components
        matrix[np.diag_indices(d)] += elsewhere
        return matrix
