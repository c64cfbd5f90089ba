"""Packing, unpacking and choosing the lowest costs, each by one CUDA kernel."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpupca.backends.cuda.card import THREADS, Block, Card, output_defines
from gpupca.backends.cuda.projection import CheckedStep, Projector
from gpupca.base.dtypes import Array, DType
from gpupca.base.ranges import ceil_div, slices
from gpupca.compression.kernels import portable
from gpupca.compression.kernels.tables import Packing, Unpacking

CODES, LOWEST = (str(Path(__file__).with_name(name)) for name in ("codes.cu", "lowest.cu"))
BLOCK = (32, 8)  # lanes and rows, as in codes.cu
SEGMENT = 64 * THREADS  # of costs, for one thread block
MAX_K = 512  # the kernel takes one round for each, so beyond this a sort is better
SORTED_VALUES = 1 << 23  # for one such sort, which needs some 40 bytes for each


class Encoder(CheckedStep):
    def __init__(self, card: Card, packing: Packing, dtype: DType) -> None:
        def tables() -> tuple[Array, ...]:
            starts = _starts(packing.bits)
            first_fields = np.searchsorted(starts[1:], 8 * np.arange(packing.size), side="right")
            head = packing.lead_edges, packing.gain_weights, packing.gain_edges
            narrowed = (table if table is None else table.astype(dtype) for table in head)
            return starts, first_fields.astype(np.int32), packing.nearest, *narrowed

        self._card, self._packing, self._dtype = card, packing, dtype
        self._projection = Projector(card, packing.grid, dtype)
        self._tables = card.tables(packing, dtype, tables)

    def run(self, block: Array, into: Array, good: Array) -> None:
        card, packing = self._card, self._packing
        rows, m = Block(card.xp, block), len(packing.bits)
        cells = card.xp.empty((rows.n, m), self._dtype)
        bias = self._projection.multiply(block, cells)
        *tables, weights, edges = self._tables
        count = 0 if packing.lead_edges is None else len(packing.lead_edges)
        settings = count, weights, edges, int(packing.is_angle), packing.size
        card.kernel(CODES, "pack", (rows.defines[0], *output_defines(self._dtype)))(
            (ceil_div(rows.n, BLOCK[1]),),
            BLOCK,
            (*rows.arguments, cells, bias, m, *tables, *settings, into, good),
        )


def unpacker(card: Card, unpacking: Unpacking, dtype: DType) -> Callable[[Array], Array]:
    def build() -> tuple[Array, ...]:
        parts = (unpacking.levels, unpacking.spreads, unpacking.leads, unpacking.lengths)
        return _starts(unpacking.bits), *(p if p is None else p.astype(dtype) for p in parts)

    tables, m = card.tables(unpacking, dtype, build), len(unpacking.bits)

    def unpack(codes: Array) -> Array:
        rows, out = Block(card.xp, codes), card.xp.empty((len(codes), m), dtype)
        card.kernel(CODES, "unpack", (rows.defines[0], *output_defines(dtype)))(
            (ceil_div(rows.n, BLOCK[1]),), BLOCK, (*rows.arguments, m, unpacking.head, *tables, out)
        )
        return out

    return unpack


def lowest(card: Card, costs: Array, k: int) -> tuple[Array, Array]:
    """Each pass keeps k of every segment, until there is only one. CuPy's `argpartition` would
    sort them all, and wait for the card."""
    xp, places = card.xp, None
    if k > MAX_K:
        spans = slices(len(costs), SORTED_VALUES // costs.shape[1])
        kept, places = (xp.empty((len(costs), k), t) for t in (costs.dtype, np.int64))
        for span in spans:
            kept[span], places[span] = portable.lowest(xp, costs[span], k)
        return kept, places
    costs = xp.ascontiguousarray(costs)
    while True:
        rows, width = costs.shape
        segments = ceil_div(width, SEGMENT)
        kept = xp.empty((rows, segments * k), costs.dtype), xp.empty((rows, segments * k), np.int64)
        card.kernel(LOWEST, "lowest", output_defines(costs.dtype))(
            (segments, rows), (THREADS,), (costs, places, width, SEGMENT, k, *kept)
        )
        if segments == 1:
            return kept
        costs, places = kept


def _starts(bits: Array) -> Array:
    return np.r_[0, np.cumsum(bits)].astype(np.int32)
