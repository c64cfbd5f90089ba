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
# Where rows' lengths are stored, three bytes hold the lead and the gain. In a shorter code they
# would take too much from the rest.
HEAD_BITS, MIN_GAIN_BYTES = 12, 16
LONG_LEAD_REACH = 1024
GAIN_LOGS = (-9.0, 7.0)  # of a row's length over the usual one; each step is 0.4%


@dataclass(frozen=True, eq=False)
class Design:
    """A row is `origin + Σ cⱼ·axes[j]`, and each cⱼ is stored as one of 2^bits[j] levels.

    Unless the metric is l2, the first axis is the direction of the mean. Every query is long in
    that direction, so it has its own levels, `lead`. For cosine these are angles, which also
    give the length of the rest of a unit row; the other axes then hold only its direction.

    With `gains`, for ip and l2, the first axis is that direction too. The second field is the
    length of the rest, and has no axis; again the others hold only a direction.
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
    gains: Floats | None = None  # (2^bits[1],), the lengths that the rest may have

    @property
    def head(self) -> int:
        """The number of fields with levels of their own."""
        return bool(len(self.lead)) + (self.gains is not None)

    @property
    def rest(self) -> slice:
        """The axes that use `levels`."""
        return slice(self.head, None)


class Spectrum:
    """The part of a design that is the same for every size."""

    def __init__(self, gathered: Accumulator, metric: Metric) -> None:
        self.metric, self._gathered = metric, gathered
        self._weight, self._mean = gathered.divisor(0), gathered.read(lambda sums: sums.mean)
        self._length = float(np.linalg.norm(self._mean))
        self._lead = self._mean / self._length if self._length else np.eye(1, len(self._mean))[0]
        self._pairs: dict[bool, tuple[Floats, Floats]] = {}
        self._lead_spread = 0.0

    def _eigenpairs(self, has_lead: bool) -> tuple[Floats, Floats]:
        """Of the covariance, with the mean's direction projected out if that is stored apart."""
        if has_lead not in self._pairs:
            gathered, backend = self._gathered, self._gathered.backend
            covariance = gathered.read(lambda sums: sums.scatter / self._weight)
            floor, along = 1e-13 * covariance.trace(), covariance @ self._lead
            self._lead_spread = float(np.sqrt(max(self._lead @ along, 0)))
            if has_lead:
                cross = np.outer(along - self._lead * (self._lead @ along) / 2, self._lead)
                covariance -= cross + cross.T
            with gathered.scope():
                variances, axes = backend.eigh(backend.to_device(covariance), len(along))
            self._pairs[has_lead] = variances[variances > floor], axes[variances > floor]
        return self._pairs[has_lead]

    def design(self, size: int) -> Design:
        has_gain = self.metric != "cosine" and size >= MIN_GAIN_BYTES
        has_gain = has_gain and len(self._eigenpairs(True)[0]) > 0
        head = [] if self.metric == "l2" else [min(MAX_BITS, 4 * size)]
        head = [HEAD_BITS, HEAD_BITS] if has_gain else head
        variances, components = self._eigenpairs(bool(head))
        total = variances.sum()
        variances = variances / total if self.metric == "cosine" else variances
        shared = share_bits(variances, 8 * size - sum(head))
        axes = [np.array([self._lead, 0 * self._lead])[: len(head)]]
        spreads = [np.ones(len(head))]
        random, kept = np.random.default_rng(0), 0.0
        for bits in range(MAX_BITS, 0, -1):
            # Mixing the components of a width evens their variances and makes them more Gaussian.
            group = shared == bits
            rotation = np.linalg.qr(random.standard_normal((group.sum(), group.sum())))[0]
            axes.append(rotation @ components[group])
            spreads.append(np.sqrt(rotation**2 @ variances[group]))
            kept += variances[group].sum() * (1 - gaussian_levels(bits)[1])
        widths = np.r_[head, np.sort(shared)[::-1]]
        # A gain is the length along the kept axes alone, so only they count in the agreement.
        described = variances[shared > 0].sum() if has_gain else variances.sum()
        return Design(
            self.metric,
            size,
            np.zeros_like(self._mean) if self.metric == "cosine" else self._mean,
            np.concatenate(axes),
            widths[widths > 0].astype(np.uint8),
            np.concatenate(spreads),
            np.concatenate([[0.0], *(gaussian_levels(bits)[0] for bits in range(MAX_BITS + 1))]),
            self._lead_levels(head[0], total) if head else np.empty(0),
            float(np.sqrt(kept / (described or 1))),
            _gain_levels(float(np.sqrt(described))) if has_gain else None,
        )

    def _lead_levels(self, bits: int, other_variance: float) -> Floats:
        if self.metric != "cosine":
            spread = self._lead_spread or 1e-16 * (self._length or 1)
            reach = spread * (LONG_LEAD_REACH if bits == HEAD_BITS else LEAD_REACH)
            return long_tailed_levels(bits, spread, reach, reach)
        angle = float(np.arctan2(np.sqrt(other_variance), self._length))
        spread = float(np.clip(self._lead_spread / max(np.sin(angle), 1e-6), 1e-6, 1))
        return angle + long_tailed_levels(bits, spread, angle, np.pi - angle)


def _gain_levels(usual: float) -> Floats:
    return np.concatenate([[0.0], usual * np.exp(np.linspace(*GAIN_LOGS, (1 << HEAD_BITS) - 1))])
