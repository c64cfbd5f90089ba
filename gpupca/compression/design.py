"""From moments to a code: which axes are kept, and how finely. docs/compression.md says why."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpupca.accumulate import Accumulator
from gpupca.compression.levels import MAX_BITS, gaussian_levels, long_tailed_levels, share_bits
from gpupca.dtypes import Floats

Metric: TypeAlias = Literal["cosine", "ip", "l2"]

LEAD_REACH = 64  # in deviations, for inner products


@dataclass(frozen=True, eq=False)
class Design:
    """A row is `origin + Σ cⱼ·axes[j]`, and each cⱼ is stored as one of 2^bits[j] levels.

    Unless the metric is l2, the first axis is the direction of the mean. Every query is long in
    that direction, so it has its own levels, `lead`. For cosine these are angles, which also
    give the length of the rest of a unit row; the other axes then hold only its direction.
    """

    metric: Metric
    size: int  # bytes a row
    origin: Floats  # (d,)
    axes: Floats  # (m, d), orthonormal
    bits: NDArray[np.uint8]  # (m,)
    spreads: Floats  # (m,), the unit of each axis's levels
    levels: Floats  # (512,), those for b bits at [2ᵇ, 2ᵇ⁺¹)
    lead: Floats  # (2^bits[0],) or empty
    agreement: float  # the expected cosine between the rest of a row and its code

    @property
    def rest(self) -> slice:
        """The axes that use `levels`."""
        return slice(1 if len(self.lead) else 0, None)


class Spectrum:
    """The part of a design that is the same for every size."""

    def __init__(self, gathered: Accumulator, metric: Metric) -> None:
        weight, backend = gathered.divisor(0), gathered.backend
        self.metric, self._mean = metric, gathered.read(lambda sums: sums.mean)
        covariance, d = gathered.read(lambda sums: sums.scatter / weight), len(self._mean)
        floor = 1e-13 * covariance.trace()
        self._length = float(np.linalg.norm(self._mean))
        self._lead = self._mean / self._length if self._length else np.eye(1, d)[0]
        along = covariance @ self._lead
        self._lead_spread = float(np.sqrt(max(self._lead @ along, 0)))
        if metric != "l2":  # project the mean's direction out
            cross = np.outer(along - self._lead * (self._lead @ along) / 2, self._lead)
            covariance -= cross + cross.T
        with gathered.scope():
            variances, axes = backend.eigh(backend.to_device(covariance), d)
        self._variances, self._axes = variances[variances > floor], axes[variances > floor]

    def design(self, size: int) -> Design:
        lead_bits = 0 if self.metric == "l2" else min(MAX_BITS, 4 * size)
        total = self._variances.sum()
        variances = self._variances / total if self.metric == "cosine" else self._variances
        shared = share_bits(variances, 8 * size - lead_bits)
        axes, spreads = [self._lead[None][:lead_bits]], [np.ones(1)[:lead_bits]]
        random, kept = np.random.default_rng(0), 0.0
        for bits in range(MAX_BITS, 0, -1):
            # Mixing the components of a width evens their variances and makes them more Gaussian.
            group = shared == bits
            rotation = np.linalg.qr(random.standard_normal((group.sum(), group.sum())))[0]
            axes.append(rotation @ self._axes[group])
            spreads.append(np.sqrt(rotation**2 @ variances[group]))
            kept += variances[group].sum() * (1 - gaussian_levels(bits)[1])
        widths = np.r_[lead_bits, np.sort(shared)[::-1]]
        return Design(
            self.metric,
            size,
            np.zeros_like(self._mean) if self.metric == "cosine" else self._mean,
            np.concatenate(axes),
            widths[widths > 0].astype(np.uint8),
            np.concatenate(spreads),
            np.concatenate([[0.0], *(gaussian_levels(bits)[0] for bits in range(MAX_BITS + 1))]),
            self._lead_levels(lead_bits),
            float(np.sqrt(kept / (variances.sum() or 1))),
        )

    def _lead_levels(self, bits: int) -> Floats:
        if self.metric == "l2":
            return np.empty(0)
        if self.metric == "ip":
            spread = self._lead_spread or 1e-16 * (self._length or 1)
            return long_tailed_levels(bits, spread, LEAD_REACH * spread, LEAD_REACH * spread)
        angle = float(np.arctan2(np.sqrt(self._variances.sum()), self._length))
        spread = float(np.clip(self._lead_spread / max(np.sin(angle), 1e-6), 1e-6, 1))
        return angle + long_tailed_levels(bits, spread, angle, np.pi - angle)
