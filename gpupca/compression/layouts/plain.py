"""Format 1 for l2 and ip: coordinates as they are."""

from functools import cached_property
from typing import Self

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, DType, Floats
from gpupca.compression.kernels.tables import Head, HeadCoder, Packing, Unpacking
from gpupca.compression.layouts.base import Layout
from gpupca.compression.layouts.levels import MAX_BITS, edges, long_tailed_levels
from gpupca.compression.layouts.spectrum import Metric, Spectrum

LEAD_REACH = 64  # in deviations


class Plain(Layout):
    VERSION, HEAD = 1, 0

    @classmethod
    def design(cls, spectrum: Spectrum, metric: Metric, size: int) -> Self:
        found = spectrum.allocate(size, [], has_lead=False)
        return cls.of(metric, size, spectrum.mean, found, found.total, np.empty(0))

    @cached_property
    def packing(self) -> Packing:
        return self._packing(self.origin)

    @cached_property
    def unpacking(self) -> Unpacking:
        return Unpacking(self.bits, self.levels, self.spreads, self.HEAD)

    def head_coder(self, backend: Backend, dtype: DType) -> HeadCoder:
        def head_of(block: Array, cells: Array) -> Head:
            return Head([], None, backend.xp.copy(cells[:, 0]) if cells.shape[1] else block)

        return head_of


class WithLead(Layout):
    """The first axis is the direction of the mean. Every query is long in that direction, so it
    has levels of its own."""

    VERSION, HEAD = 1, 1

    @classmethod
    def design(cls, spectrum: Spectrum, metric: Metric, size: int) -> Self:
        found = spectrum.allocate(size, [bits := lead_bits(size)], has_lead=True)
        lead = lead_levels(spectrum, bits, LEAD_REACH)
        return cls.of(metric, size, spectrum.mean, found, found.total, lead)

    @cached_property
    def packing(self) -> Packing:
        return self._packing(self.origin, lead_edges=edges(self.lead))

    @cached_property
    def unpacking(self) -> Unpacking:
        return Unpacking(self.bits, self.levels, self.spreads, self.HEAD, self.lead)

    def head_coder(self, backend: Backend, dtype: DType) -> HeadCoder:
        xp, [lead_edges] = backend.xp, self._on_device(backend, dtype, self.packing.lead_edges)

        def head_of(block: Array, cells: Array) -> Head:
            lead = xp.copy(cells[:, 0])
            return Head([xp.searchsorted(lead_edges, lead)], None, lead)

        return head_of


def lead_bits(size: int) -> int:
    return min(MAX_BITS, 4 * size)


def lead_levels(spectrum: Spectrum, bits: int, reach: float) -> Floats:
    spread = spectrum.lead_spread or 1e-16 * (spectrum.mean_length or 1)
    return long_tailed_levels(bits, spread, spread * reach, spread * reach)
