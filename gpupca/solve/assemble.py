"""From eigenpairs to a basis, whichever solver found them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import (
    DOUBLE_NOISE,
    NARROW_NOISE,
    Array,
    Floats,
    is_narrow,
)
from gpupca.base.ranges import first_true, slices
from gpupca.gather.accumulate import Accumulator
from gpupca.inputs import Columns
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options
from gpupca.solve.rank import components_for_share, most_likely_rank

SIGN_TOLERANCE = 1e-4
EPSILON = float(np.finfo(np.float64).eps)
# Of the largest variance. An eigensolver resolves the first; once its small pairs have been solved
# again, where columns differ in scale, the second.
RESOLVED, RESOLVED_AGAIN = 1e-11, 1e-40
ROUNDING_MARGIN = 2.5  # times the variance that storing the rows adds
COMPUTED_NOISE = 1e-12  # of float32 rows' variance, from the sums that made them, as in a network


class Solution(NamedTuple):
    basis: Basis
    columns: Columns
    device: str  # where it was found


@dataclass(frozen=True, eq=False)
class Summary:
    """What a basis needs to know about the rows, besides the eigenpairs."""

    count: int
    weight: float
    divisor: float
    mean: Floats  # (d,)
    variance: Floats  # (d,), over `divisor`
    arithmetic_noise: float
    input_roundoff: float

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
        )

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

    def hides_small_pairs(self, options: Options, variances: Floats, has_root: bool) -> bool:
        """Whether the last of these is lost in the solver's rounding, and yet can be had."""
        if not (len(variances) and variances[-1] < RESOLVED * variances[0]):
            return False
        squares = self.squares(options)
        is_graded = not options.center or squares[squares > 0].min() < 1e-3 * squares.max()
        return bool(has_root or is_graded)

    def noise_along(self, components: Floats, options: Options) -> tuple[Floats, Floats]:
        """The variance that rounding may have added: of the products, and of the stored rows."""
        scale, spread = self.scale(options), np.sqrt(self.variance)
        with np.errstate(over="ignore", divide="ignore"):
            # A value is rounded evenly within a step that goes by its power of two.
            sizes = np.abs(self.mean + np.linspace(-1.7, 1.7, 16)[:, None] * spread)
            steps = 2 * self.input_roundoff * np.exp2(np.floor(np.log2(sizes))) / scale
            stored = np.minimum((steps**2).mean(axis=0) / 12, 1e300) * (spread > 0)
        tau = max(self.arithmetic_noise, COMPUTED_NOISE * is_narrow(self.input_roundoff))
        columns = tau * (spread / scale) ** 2, stored
        products, stored = (np.einsum("kj,kj,j->k", components, components, own) for own in columns)
        return products, stored

    def pairs_needed(self, options: Options) -> int:
        options.check_rank(self.max_rank, f"min(n_samples, n_features)={self.max_rank}")
        if options.n_components == "mle" and self.max_rank < len(self.mean):
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        return self.max_rank if options.count is None else options.count


def scaled_operator(
    backend: Backend, times_scatter: Callable[[Array], Array], summary: Summary, options: Options
) -> tuple[Callable[[Array], Array], float]:
    """Products with the matrix to solve, over its trace so that none overflows; and the trace."""
    unit, scale = summary.total_variance(options) or 1.0, summary.scale(options)
    # A constant column has no scatter, however large a factor its rounding noise would be given.
    factor = backend.to_device(
        (summary.variance > 0) / (scale * np.sqrt(summary.divisor) * np.sqrt(unit))
    )
    mean = summary.mean / scale * np.sqrt(summary.weight / summary.divisor) / np.sqrt(unit)
    mean = None if options.center else backend.to_device(mean[None])

    def multiply(vectors: Array) -> Array:
        product = times_scatter(vectors * factor) * factor
        return product if mean is None else product + (vectors @ mean.T) * mean

    return multiply, unit


def assemble(
    summary: Summary,
    options: Options,
    variances: Floats,
    components: Floats,
    solved_again: bool = False,
) -> Basis:
    """Choose how many eigenpairs to keep, fix their signs, and mark those that are only noise."""
    scale, total = summary.scale(options), summary.total_variance(options)
    variances = np.maximum(variances, 0)
    k = len(variances)
    if options.n_components == "mle":
        k = most_likely_rank(variances, summary.weight)
    elif options.n_components is not None and options.count is None:
        k = components_for_share(variances, total, float(options.n_components))
    kept = components if k >= len(components) else components[:k].copy()
    variances, components = variances[:k].copy(), _with_fixed_signs(np.ascontiguousarray(kept))

    # The noise floor of docs/precision.md: from the products, the stored rows, and the solver.
    products, stored = summary.noise_along(components, options)
    # A sample's largest variance of pure noise is this many times the true one.
    margin = ROUNDING_MARGIN * (1 + (len(scale) / summary.count) ** 0.5) ** 2
    is_constant = (summary.variance == 0) & (options.center | (summary.mean == 0))
    largest = variances.max(initial=0)
    solver = 16 * EPSILON * largest
    if solved_again:
        own = np.einsum("kj,j->k", np.abs(components), np.sqrt(summary.variance) / scale) ** 2
        share = min(16 * EPSILON, summary.arithmetic_noise)
        solver = np.minimum(solver, share * own + RESOLVED_AGAIN * largest)
    return Basis(
        mean=summary.mean if options.center else np.zeros_like(summary.mean),
        scale=scale,
        components=components,
        variances=variances,
        is_noise=variances <= products + margin * stored + solver,
        is_constant=is_constant if is_constant.any() else None,
        total_variance=total,
        max_rank=summary.max_rank,
        count=summary.count,
        divisor=float(summary.divisor),
        **options.whitening,
    )


def check_resolved(gathered: Accumulator, options: Options, basis: Basis) -> None:
    """Refuse variances that are smaller than these moments were gathered for."""
    sums = gathered.total()
    if sums is None or sums.sound is None or sums.noise_for(options.kept) <= DOUBLE_NOISE:
        return
    products, stored = Summary.of(gathered, options).noise_along(basis.components, options)
    products *= min(1, NARROW_NOISE / sums.arithmetic_noise)  # "fast" was asked for
    # The true errors are some tenths of the bound. Directions past the rows' count are null.
    is_lost = (basis.variances < 10 * products) & (stored < products / 10)
    if (first := first_true(is_lost[: basis.count - options.center])) is not None:
        raise ValueError(
            f"the variance of component {first + 1:,} is too small for these moments, which were "
            f"gathered for fewer components; keep at most {first:,}, gather the rows "
            "again for all the components, or pass precision='fast' to accept rough small variances"
        )


def squares_left(multiply: Callable[[Floats], Floats], vectors: Floats, probes: int) -> float:
    """The sum of the squares of the eigenvalues that `vectors` leave out of an operator.

    Exact with as many probes as columns; else Hutchinson's estimate.
    """
    d = vectors.shape[1]
    signs = np.eye(d) if probes >= d else np.random.default_rng(0).choice([-1, 1], (probes, d))
    block = signs / np.sqrt(1 if probes >= d else probes)
    block = multiply(block - (block @ vectors.T) @ vectors)
    return float(np.sum((block - (block @ vectors.T) @ vectors) ** 2))


def with_squares_left(basis: Basis, gathered: Accumulator, options: Options) -> Basis:
    """For a model that is about to lose its moments."""
    summary = Summary.of(gathered, options)
    with gathered.scope():
        times, _ = on_the_host(gathered, summary, options)
        return replace(basis, squares_left=squares_left(times, basis.components, 128))


def on_the_host(
    gathered: Accumulator, summary: Summary, options: Options
) -> tuple[Callable[[Floats], Floats], float]:
    """`scaled_operator` of the sums, for vectors on the host."""
    sums, backend = gathered.total(), gathered.backend
    assert sums is not None
    multiply, unit = scaled_operator(backend, lambda V: V @ sums.scatter, summary, options)
    return lambda V: backend.to_host(multiply(backend.to_device(V))), unit


def _with_fixed_signs(components: Floats) -> Floats:
    """Near-ties go to the first loading, so that rounding cannot flip a sign between backends."""
    for rows in slices(len(components), 64):
        block = components[rows]
        size = np.abs(block)
        leading = (size >= (1 - SIGN_TOLERANCE) * size.max(axis=1, keepdims=True)).argmax(axis=1)
        block *= np.sign(block[np.arange(len(block)), leading])[:, None]
    return components
