"""Packing and unpacking codes, each by one kernel."""

from collections.abc import Callable

import numpy as np

from gpupca.backends.cuda.card import Card, Rows, output_defines
from gpupca.backends.cuda.projection import CheckedStep, Projection
from gpupca.backends.protocol import Packing, Unpacking
from gpupca.dtypes import Array, DType
from gpupca.ranges import ceil_div

BLOCK = (32, 8)  # lanes and rows, as in codes.cu


class Encoder(CheckedStep):
    def __init__(self, card: Card, packing: Packing, dtype: DType) -> None:
        def tables() -> tuple[Array, ...]:
            starts = _starts(packing.bits)
            first_fields = np.searchsorted(starts[1:], 8 * np.arange(packing.size), side="right")
            gain: list[Array] = [table.astype(dtype) for table in packing.gain or ()]
            gain = gain or [None, None]
            return (
                starts,
                first_fields.astype(np.int32),
                packing.nearest,
                edges.astype(dtype),
                *gain,
            )

        edges = packing.lead_edges
        self._card, self._packing, self._dtype = card, packing, dtype
        self._projection = Projection(card, packing.grid, dtype)
        self._tables = card.tables(packing, dtype, tables)

    def run(self, block: Array, into: Array, good: Array) -> None:
        card, packing = self._card, self._packing
        rows, m = Rows(card.xp, block), len(packing.bits)
        cells = card.xp.empty((rows.n, m), self._dtype)
        bias = self._projection.multiply(block, cells)
        *tables, weights, edges = self._tables
        settings = len(packing.lead_edges), weights, edges, int(packing.is_cosine), packing.size
        card.kernel("codes.cu", "pack", (rows.defines[0], *output_defines(self._dtype)))(
            (ceil_div(rows.n, BLOCK[1]),),
            BLOCK,
            (*rows.arguments, cells, bias, m, *tables, *settings, into, good),
        )


def unpacker(card: Card, unpacking: Unpacking, dtype: DType) -> Callable[[Array], Array]:
    def build() -> tuple[Array, ...]:
        parts = (unpacking.levels, unpacking.spreads, unpacking.along, unpacking.across)
        return _starts(unpacking.bits), *(p if p is None else p.astype(dtype) for p in parts)

    tables, m = card.tables(unpacking, dtype, build), len(unpacking.bits)

    def unpack(codes: Array) -> Array:
        rows, out = Rows(card.xp, codes), card.xp.empty((len(codes), m), dtype)
        card.kernel("codes.cu", "unpack", (rows.defines[0], *output_defines(dtype)))(
            (ceil_div(rows.n, BLOCK[1]),), BLOCK, (*rows.arguments, m, unpacking.head, *tables, out)
        )
        return out

    return unpack


def _starts(bits: Array) -> Array:
    return np.r_[0, np.cumsum(bits)].astype(np.int32)
