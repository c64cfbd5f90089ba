"""How far each row lies along the components and away from them, and how far is too far."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from gpupca.backends.protocol import Affine, Backend, Step
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import FLOAT64, Array, DType, Floats, HostArray, result_dtype
from gpupca.gather.moments import moments_of
from gpupca.inputs import ALL, Matrix, adapt
from gpupca.model.fitted import Fitted

# With less of the variance left out than this, ‖x‖² − ‖scores‖² would cancel too many digits.
LEAST_SHARE = 0.02
MOST_TOLD_APART = 1 << 20  # with more rows, the limits of fitted and of new ones are alike


class DistanceMap(RowMap):
    """Hotelling's T²; and if `has_error`, the squared reconstruction error beside it."""

    def __init__(self, fitted: Fitted, device: str, has_error: bool) -> None:
        super().__init__(fitted.columns, 1 + has_error, "PCA", device)
        self._basis = basis = fitted.basis
        self._is_delicate = has_error and basis.shares.sum() > 1 - LEAST_SHARE
        self._is_delicate |= not 1e-20 < basis.total_variance < 1e20

    @classmethod
    def of(cls, fitted: Fitted, device: str, has_error: bool) -> RowMap:
        return fitted.preparation.before(cls(fitted, device, has_error))

    def products(self, rows: int) -> int:
        return rows * self._basis.components.size

    def step_dtype(self, source: DType) -> DType:
        return FLOAT64 if self._is_delicate else result_dtype(source)

    def step(self, backend: Backend, source: DType) -> Step:
        basis, dtype = self._basis, self.step_dtype(source)
        (k, d), is_scaled = basis.components.shape, (basis.scale != 1).any()
        shift, remainder = Affine(basis.mean, basis.components.T).split_shift(dtype)
        needs_remainder = (
            np.abs(remainder) > 1e-7 * np.sqrt(basis.total_variance / d) * basis.scale
        ).any()
        units = 1 / np.where(basis.is_noise, np.inf, np.sqrt(basis.variances))
        shift, remainder, shrink, components, units = (
            backend.to_device(table.astype(dtype))
            for table in (shift, remainder, 1 / basis.scale, basis.components, units)
        )

        def step(block: Array, into: Array) -> Array:
            centred = (block if block.dtype == shift.dtype else backend.widen(block, dtype)) - shift
            if needs_remainder:
                centred -= remainder
            if is_scaled:
                centred *= shrink
            scores = backend.inner(centred, components) if k else centred[:, :0]
            into[:, 0] = backend.squared_lengths(scores * units) if k else 0
            if self.width > 1 and (self._is_delicate or not k):
                into[:, 1] = backend.squared_lengths(centred - scores @ components) * (k < d)
            elif self.width > 1:
                into[:, 1] = abs(backend.squared_lengths(centred) - backend.squared_lengths(scores))
            return into

        return step


def t2_limit(fitted: Fitted, confidence: float, values: Any) -> float:
    """For a new Gaussian row: k(n² − 1) / (n(n − k)) times a quantile of F(k, n − k).

    For the fitted rows, whose `values` sum to k(n − 1): (n − 1)²/n times one of a Beta.
    """
    from scipy.special import betaincinv, fdtri

    basis = fitted.basis
    k, n = int(np.count_nonzero(~basis.is_noise)), basis.divisor + fitted.options.ddof
    if not 0 < k < n - 1:
        return np.inf
    may_be_fitted = values.shape[0] == basis.count == n < MOST_TOLD_APART
    if may_be_fitted and abs(float(values.sum()) / (k * basis.divisor) - 1) < 1e-4:
        free = n - fitted.options.center
        return float(basis.divisor * free / n * betaincinv(k / 2, (free - k) / 2, confidence))
    return float(k * basis.divisor * (n + 1) / (n * (n - k)) * fdtri(k, n - k, confidence))


def error_limit(fitted: Fitted, confidence: float, errors: Any) -> float:
    """Jackson and Mudholkar's, from the sums θᵢ of the ith powers of the variances left out.

    A model without moments lacks those, so a scaled χ² is matched to `errors` instead.
    """
    from scipy.special import chdtri, ndtri

    check_confidence(confidence)
    basis, components = fitted.basis, fitted.basis.components
    if not basis.noise_variance > 1e-13 * basis.total_variance:
        return np.inf
    if fitted.gathered is None:
        errors = adapt(errors).host(ALL).astype(np.float64)
        if len(errors) < 2 or not (variance := errors.var(ddof=1)):
            return np.nan
        mean = errors.mean()
        return float(variance / (2 * mean) * chdtri(2 * mean**2 / variance, 1 - confidence))
    moments = moments_of(fitted.gathered)
    gap, weight = moments.mean - basis.mean, moments.weight
    rest = moments.covariance(fitted.options.ddof) + np.outer(gap, gap) * weight / basis.divisor
    rest /= np.outer(basis.scale, basis.scale)
    rest -= components.T @ (components @ rest)
    rest /= (first := rest.trace())
    second, third = np.vdot(rest, rest.T), np.vdot(rest @ rest, rest.T)
    h = max(1 - 2 * third / (3 * second**2), 1e-3)  # below 0, the power would turn the tails over
    base = 1 + ndtri(confidence) * h * np.sqrt(2 * second) + second * h * (h - 1)
    return float(first * max(base, 0) ** (1 / h))


def check_confidence(confidence: object) -> None:
    if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise ValueError(f"confidence must be between 0 and 1, such as 0.99; not {confidence!r}")


@dataclass(frozen=True)
class Survey:
    """Both distances of some rows, on the host."""

    values: HostArray  # (n, 2)
    limits: Floats  # (2,)
    confidence: float

    @classmethod
    def of(cls, fitted: Fitted, X: Any, device: str, confidence: float) -> Self:
        check_confidence(confidence)
        batches: Iterable[Matrix] = DistanceMap.of(fitted, device, True).of_batches(X)
        values = np.concatenate([np.empty((0, 2), np.float32), *(b.host(ALL) for b in batches)])
        t2 = t2_limit(fitted, confidence, values[:, 0])
        return cls(
            values, np.array([t2, error_limit(fitted, confidence, values[:, 1])]), confidence
        )

    def excess(self) -> HostArray:
        """The larger of each row's two distances, over its limit."""
        return np.asarray(np.fmax(*(self.values / self.limits).T))
