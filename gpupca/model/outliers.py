"""How far each row lies along the components and away from them, and how far is too far."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np

from gpupca.backends.protocol import Affine, Backend, Step
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import (
    DOUBLE_NOISE,
    FLOAT32,
    FLOAT64,
    NARROW_NOISE,
    Array,
    DType,
    Floats,
    HostArray,
    is_narrow,
    result_dtype,
    roundoff,
)
from gpupca.gather.moments import moments_of
from gpupca.inputs import ALL, Matrix
from gpupca.model.fitted import Fitted
from gpupca.solve.basis import Basis
from gpupca.solve.summary import RESOLVED, Summary

# With less of the variance left out than this, ‖x‖² − ‖scores‖² would cancel too many digits.
LEAST_SHARE = 0.02
LEAST_VARIANCE = 1e-20  # of float64 columns', outside the components, that is surely no rounding
MOST_TOLD_APART = 1 << 20  # with more rows, the limits of fitted and of new ones are alike

Powers: TypeAlias = tuple[float, float, float]  # θ₁, θ₂ / θ₁² and θ₃ / θ₁³


class DistanceMap(RowMap):
    """Hotelling's T²; and if `has_error`, the squared reconstruction error beside it."""

    def __init__(self, fitted: Fitted, device: str, has_error: bool) -> None:
        super().__init__(fitted.columns, 1 + has_error, "PCA", device)
        self._basis = basis = _without_noise(fitted.basis)
        if fitted.gathered and (basis.is_constant is not None or not fitted.options.center):
            summary = Summary.of(fitted.gathered, fitted.options)  # earlier files lack these
            self._basis = replace(
                basis,
                is_constant=summary.variance == 0,
                constants=summary.mean,
                input_roundoff=summary.input_roundoff,
            )
        self._least_limit = _rounding_error(fitted, basis) if has_error else 0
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
        units = 1 / np.sqrt(basis.variances)
        shift, remainder, shrink, components, units = (
            backend.to_device(table.astype(dtype))
            for table in (shift, remainder, 1 / basis.scale, basis.components, units)
        )
        constants = [backend.to_device(own.astype(dtype)) for own in self._of_constants(source)]
        rounding = self._forgiven_error(source) if self.width > 1 else 0

        def step(block: Array, into: Array) -> Array:
            centred = (block if block.dtype == shift.dtype else backend.widen(block, dtype)) - shift
            if needs_remainder:
                centred -= remainder
            if is_scaled:
                centred *= shrink
            if constants:
                offset, slack, steepness = constants
                gaps = centred - offset
                centred -= (forgiven := backend.xp.clip(gaps, -slack, slack))
                breaks = backend.xp.clip((gaps - forgiven) * steepness, -1e12, 1e12)
            scores = backend.inner(centred, components) if k else centred[:, :0]
            into[:, 0] = backend.squared_lengths(scores * units) if k else 0
            if constants:
                into[:, 0] += backend.squared_lengths(breaks)
            if self.width > 1 and (self._is_delicate or not k):
                into[:, 1] = backend.squared_lengths(centred - scores @ components) * (k < d)
            elif self.width > 1:
                into[:, 1] = abs(backend.squared_lengths(centred) - backend.squared_lengths(scores))
            if rounding:
                into[:, 1] *= into[:, 1] > rounding
            return into

        return step

    def _forgiven_error(self, source: DType) -> float:
        """Rows that are coarser than the fitted ones may leave an exact model by rounding alone."""
        basis, u = self._basis, roundoff(source)
        if basis.remaining >= _outside(basis, u**2 / 16, u**2 / 16):
            return 0
        rounding = _outside(basis, 4 * u**2, 36 * u**2)
        return rounding if rounding > self._least_limit else 0

    def _of_constants(self, source: DType) -> list[Floats]:
        """Where they lie in centred rows; the gap that rounding may leave; what makes more vast."""
        basis = self._basis
        if (is_constant := basis.is_constant) is None or not is_constant.any():
            return []
        values = (basis.mean if basis.constants is None else basis.constants) * is_constant
        own = max(roundoff(source), basis.input_roundoff)
        slack = 4 * own * np.abs(values) + 1e-12 * np.sqrt(basis.total_variance / len(values) or 1)
        return [(values - basis.mean) * is_constant, slack * is_constant, 1e3 * is_constant / slack]


def t2_limit(fitted: Fitted, confidence: float, values: Any) -> float:
    """For a new Gaussian row: k(n² − 1) / (n(n − k)) times a quantile of F(k, n − k).

    For the fitted rows, whose `values` sum to k(n − 1): (n − 1)²/n times one of a Beta.
    """
    from scipy.special import betaincinv, fdtri

    basis = fitted.basis
    k, n = int(np.count_nonzero(~basis.is_noise)), basis.divisor + fitted.options.ddof
    scale = 1.0
    if n <= k + 1 < basis.count and not fitted.options.ddof:  # weights that are shares, not counts
        scale, n = basis.count / n, basis.count
    if not 0 < k < n - 1:
        return np.inf
    may_be_fitted = values.shape[0] == n < MOST_TOLD_APART
    if may_be_fitted and abs(float(values.sum()) / (k * scale * basis.divisor) - 1) < 1e-4:
        free = n - fitted.options.center
        return float(
            scale * basis.divisor * free / n * betaincinv(k / 2, (free - k) / 2, confidence)
        )
    return float(k * scale * basis.divisor * (n + 1) / (n * (n - k)) * fdtri(k, n - k, confidence))


def error_limit(fitted: Fitted, confidence: float) -> float:
    """Jackson and Mudholkar's, from the sums θᵢ of the ith powers of the variances left out."""
    from scipy.special import ndtri

    check_confidence(confidence)
    basis = _without_noise(fitted.basis)
    (k, d), rank = basis.components.shape, basis.count - fitted.options.center
    if k >= min(d, rank):  # nothing is left out; or nothing that the rows could tell of
        return np.inf
    first, second, third = _powers_left(fitted, basis)
    h = max(1 - 2 * third / (3 * second**2), 1e-3)  # below 0, the power would turn the tails over
    base = 1 + ndtri(confidence) * h * np.sqrt(2 * second) + second * h * (h - 1)
    limit = first * max(base, 0) ** (1 / h)
    # The components took up some of the fitted rows' noise, but take none of a new row's.
    if first and (excess := _excess_of_new_rows(basis, rank, first, second)) - 1 > np.sqrt(
        second / 8
    ):
        limit *= excess  # as that is over a quarter of the error's deviation
    return float(max(limit, _rounding_error(fitted, basis)))


def _excess_of_new_rows(basis: Basis, rank: int, first: float, second: float) -> float:
    """Their variance outside the components, over the fitted rows'.

    By Ledoit and Péché's formula, with the variances left out taken to follow a gamma distribution.
    """
    from scipy.special import gammaincinv

    k, d = basis.components.shape
    if rank <= d:
        return float(rank / (rank - k)) ** 2
    shape = 1 / np.clip((d - k) * second - 1, 1e-3, 20)
    left = gammaincinv(shape, (np.arange(d - k) + 0.5) / (d - k))
    left = np.maximum(left / left.sum(), 1e-30)
    every, points = np.r_[basis.variances / first, left], left * (1 - 1j / np.sqrt(rank))
    pulls = np.array([np.sum(point / (point - every)) for point in points])
    return float(np.sum(left / np.abs(1 + (pulls - d) / rank) ** 2) * (1 + 1 / rank))


def _powers_of_basis(basis: Basis) -> Powers:
    first, left_out = basis.remaining, max(basis.max_rank - len(basis.variances), 1)
    if first < 1e-12 * basis.total_variance and basis.squares_left and not basis.variance_left:
        # A difference cancels.
        first = basis.total_variance * (left_out * basis.squares_left) ** 0.5
        return first, 1 / left_out, left_out**-2
    # The variances left out are at best equal, and at worst as large as the last one kept.
    most = min(basis.variances.min(initial=np.inf) / first, 1) if first else 1
    if first and basis.squares_left is not None:
        most = min(most, basis.squares_left * (basis.total_variance / first) ** 2)
    return first, (second := max(most, 1 / left_out)), second**2


def _powers_left(fitted: Fitted, basis: Basis) -> Powers:
    if fitted.gathered is None:
        return _powers_of_basis(basis)
    components = basis.components
    moments = moments_of(fitted.gathered)
    gap, weight = moments.mean - basis.mean, moments.weight
    rest = moments.covariance(fitted.options.ddof) + np.outer(gap, gap) * weight / basis.divisor
    rest /= np.outer(basis.scale, basis.scale)
    rest -= components.T @ (components @ rest)
    rest -= (rest @ components.T) @ components
    first = rest.trace()
    if _is_below_scatter(basis) and abs(first / basis.remaining - 1) > 0.01:
        return _powers_of_basis(basis)
    if not first > 0:
        return 0, 1, 1
    rest /= first
    second = np.clip(np.vdot(rest, rest.T), 1 / len(rest), 1)  # as rounding may leave any sign
    return first, second, np.clip(np.vdot(rest @ rest, rest.T), second**2, second**1.5)


def _is_below_scatter(basis: Basis) -> bool:
    """Whether the solve found what is left out, and the covariance's rounding may hide that."""
    return bool(basis.variance_left) and basis.remaining < RESOLVED * basis.total_variance


def _rounding_error(fitted: Fitted, basis: Basis) -> float:
    """What a row that lies within the components can show, by the model's rounding."""
    sums = fitted.gathered and fitted.gathered.total()
    known = DOUBLE_NOISE if basis.squares_left is not None else NARROW_NOISE
    noise = (sums.noise_for(fitted.options.kept) if sums else known) + (10 * roundoff(FLOAT32)) ** 2
    if sums and not is_narrow(sums.input_roundoff) and _is_below_scatter(basis):
        noise = LEAST_VARIANCE
    least = 1e-28 * basis.total_variance + float(np.finfo(np.float32).tiny)
    return _outside(basis, 0, noise) + least


def _outside(basis: Basis, of_mean: float, of_variance: float) -> float:
    """What the components leave of noise that has these shares of each column's squares."""
    squares = basis.components**2
    outside, variance = (1 - squares.sum(axis=0)).clip(0), basis.variances @ squares
    mean = np.where(False if basis.is_constant is None else basis.is_constant, 0, basis.mean)
    with np.errstate(over="ignore"):
        columns = of_variance * variance + (of_mean**0.5 * mean / basis.scale) ** 2
    return float(outside @ np.minimum(columns, 1e300))


def _without_noise(basis: Basis) -> Basis:
    """The fitted rows did not vary along the others, so a row that does has left the components."""
    live, left = ~basis.is_noise, basis.squares_left
    return replace(
        basis,
        components=basis.components[live],
        variances=basis.variances[live],
        is_noise=basis.is_noise[live],
        squares_left=None if left is None else left + float(np.sum(basis.shares[~live] ** 2)),
    )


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
        return cls(values, np.array([t2, error_limit(fitted, confidence)]), confidence)

    def excess(self) -> HostArray:
        """The larger of each row's two distances, over its limit."""
        return np.asarray(np.fmax(*(self.values / self.limits).T))
