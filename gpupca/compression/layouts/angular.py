"""Format 1 for cosine."""

from functools import cached_property
from typing import Self

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, DType, Floats
from gpupca.compression.kernels.tables import Head, HeadCoder, Packing, Unpacking
from gpupca.compression.layouts.base import Layout
from gpupca.compression.layouts.levels import edges, long_tailed_levels
from gpupca.compression.layouts.plain import lead_bits
from gpupca.compression.layouts.spectrum import Metric, Spectrum
from gpupca.gather.preparation import squared_lengths


class Angular(Layout):
    """The lead is the angle to the mean. That also gives the length of the rest of a unit row, so
    the other fields hold only its direction."""

    VERSION, HEAD = 1, 1

    @classmethod
    def design(cls, spectrum: Spectrum, metric: Metric, size: int) -> Self:
        found = spectrum.allocate(size, [bits := lead_bits(size)], has_lead=True)
        found.spreads[1:] /= np.sqrt(found.total or 1)
        angle = float(np.arctan2(np.sqrt(found.total), spectrum.mean_length))
        spread = float(np.clip(spectrum.lead_spread / max(np.sin(angle), 1e-6), 1e-6, 1))
        lead = angle + long_tailed_levels(bits, spread, angle, np.pi - angle)
        return cls.of(metric, size, np.zeros_like(spectrum.mean), found, found.total, lead)

    @cached_property
    def packing(self) -> Packing:
        return self._packing(self.origin, lead_edges=-np.cos(edges(self.lead)), is_angle=True)

    @cached_property
    def unpacking(self) -> Unpacking:
        # The rest is shortened by the part of it that the code is expected to miss.
        angles = np.arctan2(self.agreement * np.sin(self.lead), np.cos(self.lead))
        head = self.HEAD, np.cos(angles) - 1, np.sin(angles)
        return Unpacking(self.bits, self.levels, self.spreads, *head)

    @cached_property
    def centre(self) -> Floats:
        """Unit rows with a large mean are all near this, where float32 would lose their order."""
        centre: Floats = self.origin + self.axes[0]
        return centre

    @property
    def usual_energy(self) -> float:
        return float(np.sin(self.lead[np.diff(self.lead).argmin()]) ** 2)  # the closest levels

    def head_coder(self, backend: Backend, dtype: DType) -> HeadCoder:
        xp, [lead_edges] = backend.xp, self._on_device(backend, dtype, self.packing.lead_edges)

        def head_of(block: Array, cells: Array) -> Head:
            lengths = xp.sqrt(squared_lengths(backend, block))
            lead = -cells[:, 0] / lengths  # normalising after the product touches fewer values
            factors = 1 / (lengths * xp.sqrt(xp.fmax(1 - lead * lead, 1e-12)))
            return Head([xp.searchsorted(lead_edges, lead)], factors, lengths)

        return head_of
