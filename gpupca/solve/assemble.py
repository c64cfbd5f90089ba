"""From eigenpairs to a basis, whichever solver found them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, Floats
from gpupca.base.ranges import slices
from gpupca.gather.accumulate import Accumulator
from gpupca.inputs import Columns
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options
from gpupca.solve.rank import components_for_share, most_likely_rank

SIGN_TOLERANCE = 1e-4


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
            sums.arithmetic_noise,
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


def assemble(summary: Summary, options: Options, variances: Floats, components: Floats) -> Basis:
    """Choose how many eigenpairs to keep, fix their signs, and mark those that are only noise."""
    scale = summary.scale(options)
    spread, mean = np.sqrt(summary.variance) / scale, summary.mean / scale
    total = summary.total_variance(options)

    variances = np.maximum(variances, 0)
    k = len(variances)
    if options.n_components == "mle":
        k = most_likely_rank(variances, summary.weight)
    elif options.n_components is not None and options.count is None:
        k = components_for_share(variances, total, float(options.n_components))
    kept = components if k >= len(components) else components[:k].copy()
    variances, components = variances[:k].copy(), _with_fixed_signs(np.ascontiguousarray(kept))

    # The noise floor of docs/precision.md: from the products, the stored rows, and the solver.
    tau, u = summary.arithmetic_noise, summary.input_roundoff
    with np.errstate(over="ignore"):
        column_noise = np.minimum((tau + u * u) * spread**2 + (u * mean) ** 2, 1e300)
    floor = np.einsum("kj,kj,j->k", components, components, column_noise)
    floor += 16 * np.finfo(np.float64).eps * variances.max(initial=0)
    return Basis(
        mean=summary.mean if options.center else np.zeros_like(summary.mean),
        scale=scale,
        components=components,
        variances=variances,
        is_noise=variances <= floor,
        total_variance=total,
        max_rank=summary.max_rank,
        count=summary.count,
        divisor=float(summary.divisor),
        **options.whitening,
    )


def _with_fixed_signs(components: Floats) -> Floats:
    """Near-ties go to the first loading, so that rounding cannot flip a sign between backends."""
    for rows in slices(len(components), 64):
        block = components[rows]
        size = np.abs(block)
        leading = (size >= (1 - SIGN_TOLERANCE) * size.max(axis=1, keepdims=True)).argmax(axis=1)
        block *= np.sign(block[np.arange(len(block)), leading])[:, None]
    return components
