"""Format 2, for ip and l2: a row's length apart from its direction."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, DType, Floats, HostArray
from gpupca.compression.kernels.tables import Head, HeadCoder, Packing, Unpacking
from gpupca.compression.layouts.base import Layout
from gpupca.compression.layouts.levels import bit_gains, edges
from gpupca.compression.layouts.plain import lead_levels
from gpupca.compression.layouts.spectrum import Metric, Spectrum
from gpupca.io.container import Contents

LEAD_REACH = 1024  # in deviations
GAIN_LOGS = (-9.0, 7.0)  # of a row's length over the usual one; each step is 0.4%


@dataclass(frozen=True, eq=False)
class GainShape(Layout):
    """The lead is the coordinate along the mean. The second field is the length of the rest, and
    has no axis. The others hold only a direction."""

    VERSION, HEAD, HEAD_BITS = 2, 2, 12

    gains: Floats  # (2^bits[1],), the lengths that the rest may have

    @classmethod
    def design(cls, spectrum: Spectrum, metric: Metric, size: int) -> Self:
        found = spectrum.allocate(size, [cls.HEAD_BITS] * 2, has_lead=True)
        logs = np.linspace(*GAIN_LOGS, (1 << cls.HEAD_BITS) - 1)
        gains = np.concatenate([[0.0], np.sqrt(found.described) * np.exp(logs)])
        lead = lead_levels(spectrum, cls.HEAD_BITS, LEAD_REACH)
        # A gain is the length along the kept axes alone, so only they count in the agreement.
        return cls.of(metric, size, spectrum.mean, found, found.described, lead, gains)

    @cached_property
    def packing(self) -> Packing:
        return self._packing(
            self.origin,
            lead_edges=edges(self.lead),
            gain_weights=np.r_[0, 0, self._cell_sizes[self.rest] / self._usual_gain],
            gain_edges=edges(self.gains) / self._usual_gain,
        )

    @cached_property
    def unpacking(self) -> Unpacking:
        spreads = self.spreads / self._usual_gain  # so that their squares do not overflow
        spreads[: self.HEAD] = 0
        head = self.HEAD, self.lead, self.agreement * self.gains
        return Unpacking(self.bits, self.levels, spreads, *head)

    def head_coder(self, backend: Backend, dtype: DType) -> HeadCoder:
        xp, packing = backend.xp, self.packing
        tables = packing.lead_edges, packing.gain_weights, packing.gain_edges
        lead_edges, weights, gain_edges = self._on_device(backend, dtype, *tables)

        def head_of(block: Array, cells: Array) -> Head:
            lead, gains = xp.copy(cells[:, 0]), xp.sqrt(backend.squared_lengths(cells * weights))
            fields = [xp.searchsorted(lead_edges, lead), xp.searchsorted(gain_edges, gains)]
            return Head(fields, 1 / xp.fmax(gains, gain_edges[0]), lead)

        return head_of

    @property
    def expected_loss(self) -> float:
        """An upper estimate. An axis with no bits has too little variance to have won one."""
        gains = bit_gains()[self.bits[self.rest] - 1] * self.spreads[self.rest] ** 2
        dropped = (len(self.origin) + 1 - len(self.axes)) * gains.min() / bit_gains()[0]
        share = self._usual_gain**2 / (self._usual_gain**2 + dropped)
        return float(2 * (1 - self.agreement * np.sqrt(share)))

    def described(self) -> list[str]:
        return ["each row's length is stored"]

    @classmethod
    def _read_head(cls, file: Contents, bits: HostArray) -> dict[str, Any]:
        file.require(file.settings["design"]["metric"] != "cosine", "cosine has no gains")
        file.require((bits[:2] == cls.HEAD_BITS).all(), "its first two fields are not 12 bits")
        return super()._read_head(file, bits) | {"gains": read_gains(file, bits)}

    @property
    def _usual_gain(self) -> float:
        return float(np.linalg.norm(self.spreads[self.rest]))


def read_gains(file: Contents, bits: HostArray) -> Floats:
    """The levels of the second field."""
    file.require(len(bits) > 2, "it has no axes")
    gains = file.tensor("gains", (1 << int(bits[1]),))
    file.require(gains[0] >= 0 and (np.diff(gains) > 0).all(), "its gains do not rise")
    return gains
