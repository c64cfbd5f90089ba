"""From moments to axes, and the bits that each gets. docs/compression.md says why."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gpupca.base.dtypes import Floats, HostArray
from gpupca.compression.layouts.levels import MAX_BITS, gaussian_levels, share_bits
from gpupca.gather.accumulate import Accumulator

Metric: TypeAlias = Literal["cosine", "ip", "l2"]

ENOUGH_ROWS = 4  # for each column


class Allocation(NamedTuple):
    """The fields of a code, with the head's first. Those have no axis, but for the lead."""

    axes: Floats
    bits: HostArray
    spreads: Floats
    total: float  # of the variance that the head leaves
    described: float  # the part of that along axes that have bits
    kept: float  # the part that their levels are expected to keep


class Spectrum:
    """The part of a design that is the same for every size."""

    def __init__(self, gathered: Accumulator) -> None:
        self._gathered, weight = gathered, gathered.divisor(0)
        self.mean = gathered.read(lambda sums: sums.mean)
        covariance = gathered.read(lambda sums: sums.scatter / weight)
        self._covariance, self.mean = _shrunk(covariance, self.mean, gathered.count)
        self.mean_length = length = float(np.linalg.norm(self.mean))
        self._lead = self.mean / length if length else np.eye(1, len(self.mean))[0]
        self.lead_spread = float(np.sqrt(max(self._lead @ (self._covariance @ self._lead), 0)))
        self._pairs: dict[bool, tuple[Floats, Floats]] = {}

    def eigenpairs(self, has_lead: bool) -> tuple[Floats, Floats]:
        """Of the covariance, with the mean's direction projected out if that is stored apart."""
        if has_lead not in self._pairs:
            covariance, backend = self._covariance, self._gathered.backend
            floor, along = 1e-13 * covariance.trace(), covariance @ self._lead
            if has_lead:
                cross = np.outer(along - self._lead * (self._lead @ along) / 2, self._lead)
                covariance = covariance - (cross + cross.T)
            with self._gathered.scope():
                variances, axes = backend.eigh(backend.to_device(covariance), len(along))
            self._pairs[has_lead] = variances[variances > floor], axes[variances > floor]
        return self._pairs[has_lead]

    def second_moments(self, axes: Floats) -> Floats:
        """The rows' mean square along each axis."""
        return np.asarray(np.vecdot(axes @ self._covariance, axes) + (axes @ self.mean) ** 2)

    def allocate(
        self, size: int, head: list[int], has_lead: bool, weights: Floats | float = 1.0
    ) -> Allocation:
        """`head` is the widths of the first fields. `weights` are of each component's error."""
        variances, components = self.eigenpairs(has_lead)
        shared = share_bits(variances * weights, 8 * size - sum(head))
        axes, spreads = [np.zeros((len(head), len(self.mean)))], [np.ones(len(head))]
        axes[0][:has_lead] = self._lead
        random, kept = np.random.default_rng(0), 0.0
        for bits in range(MAX_BITS, 0, -1):
            # Mixing the components of a width evens their variances and makes them more Gaussian.
            group = shared == bits
            rotation = np.linalg.qr(random.standard_normal((group.sum(), group.sum())))[0]
            axes.append(rotation @ components[group])
            spreads.append(np.sqrt(rotation**2 @ variances[group]))
            kept += variances[group].sum() * (1 - gaussian_levels(bits)[1])
        widths = np.r_[head, np.sort(shared)[::-1]]
        return Allocation(
            np.concatenate(axes),
            widths[widths > 0].astype(np.uint8),
            np.concatenate(spreads),
            float(variances.sum()),
            float(variances[shared > 0].sum()),
            float(kept),
        )


def _shrunk(covariance: Floats, mean: Floats, n: int) -> tuple[Floats, Floats]:
    """Few rows miss directions that later ones will have, so some variance is spread over all.

    The share is the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero (2010), fading
    to nothing at `ENOUGH_ROWS`. It assumes a fair sample, which a first few rows seldom are, so
    with fewer rows than columns the share is large in any case.
    """
    d, trace = len(covariance), covariance.trace()
    if n >= ENOUGH_ROWS * d:
        return covariance, mean
    if trace <= 1e-14 * (mean @ mean):  # the rows are one, and give only a scale
        return (mean @ mean or 1) / d * np.eye(d), 0 * mean
    squares = np.square(covariance / trace).sum()
    share = min(1, (squares + 1) / max((n + 1) * (squares - 1 / d), 1e-300))
    share = max(share * (1 - n / (ENOUGH_ROWS * d)), 1 - np.sqrt(n / d))
    # Later rows lie further from the mean of a few than those few do.
    shrunk = (1 - share) * covariance + share * trace / d * np.eye(d)
    return shrunk * (n + 1) / max(n - 1, 1), mean
