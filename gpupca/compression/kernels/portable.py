"""Codes by array operations, for a backend that has no kernels for them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpupca.backends.protocol import Affine, Backend, astype
from gpupca.base.dtypes import FLOAT32, Array, DType
from gpupca.compression.kernels.tables import GRID_CELLS, Head, Packing, Unpacking
from gpupca.gather.preparation import LEAST_SQUARED_LENGTH

Packer: TypeAlias = Callable[[Array, Head, Array], None]  # fills codes from cells and their head


def lowest(xp: Any, costs: Array, k: int) -> tuple[Array, Array]:
    """A partition keeps any of those that tie with the kth, so a second one chooses among them."""
    places = xp.argpartition(costs, k - 1, axis=1)[:, :k]
    kth = xp.max(xp.take_along_axis(costs, places, axis=1), axis=1, keepdims=True)
    if xp is not np or np.count_nonzero(costs <= kth) > places.size:
        order = xp.arange(costs.shape[1], dtype=np.int32)
        ranks = xp.where(costs < kth, -1, xp.where(costs == kth, order, costs.shape[1]))
        places = xp.argpartition(ranks, k - 1, axis=1)[:, :k]
    return xp.take_along_axis(costs, places, axis=1), xp.copy(places)


def unpacker(backend: Backend, unpacking: Unpacking, dtype: DType) -> Callable[[Array], Array]:
    xp, bits, head = backend.xp, unpacking.bits.astype(np.int32), unpacking.head
    starts = np.cumsum(bits) - bits
    low_byte, high_byte, shifts, masks, first_level = map(
        backend.to_device,
        (
            starts // 8,
            (starts + bits - 1) // 8,
            (starts % 8).astype(np.uint16),
            ((1 << bits) - 1).astype(np.uint16),
            (1 << bits).astype(np.uint16),
        ),
    )
    levels, spreads, leads, lengths = (
        None if table is None else backend.to_device(table.astype(dtype))
        for table in (unpacking.levels, unpacking.spreads, unpacking.leads, unpacking.lengths)
    )

    def decode(codes: Array) -> Array:
        codes = astype(xp, codes, np.uint16)
        words = xp.take(codes, low_byte, axis=1) | (xp.take(codes, high_byte, axis=1) << 8)
        fields = (words >> shifts) & masks
        places = fields + first_level
        places[:, :head] = 0
        values = xp.take(levels, places)
        values *= spreads
        values[:, :head] = 0
        if lengths is not None:
            found = xp.sqrt(xp.fmax(backend.squared_lengths(values), LEAST_SQUARED_LENGTH))
            values *= (xp.take(lengths, fields[:, head - 1]) / found)[:, None]
        if leads is not None:
            values[:, 0] = xp.take(leads, fields[:, 0])
        return values

    return decode


def packer(backend: Backend, packing: Packing) -> Packer:
    """Packing as an exact float32 product: each field is shifted into the byte where it starts."""
    xp, bits = backend.xp, packing.bits.astype(np.intp)
    starts = np.cumsum(bits) - bits
    places = np.zeros((len(bits), packing.size))
    places[np.arange(len(bits)), starts // 8] = 1 << (starts % 8)
    multiply = backend.projector(Affine(np.zeros(len(bits)), places), FLOAT32)

    nearest = backend.to_device(packing.nearest.astype(np.float32))
    centres = backend.to_device(((bits.clip(0, 8) + 0.5) * GRID_CELLS).astype(np.float32))

    def pack(cells: Array, head: Head, into: Array) -> None:
        if head.factors is not None:
            cells *= head.factors[:, None]
        # These drop NaN, so that a bad row cannot index outside the table.
        xp.fmax(xp.fmin(cells, GRID_CELLS / 2 - 1, out=cells), -GRID_CELLS / 2, out=cells)
        cells += centres
        fields = xp.take(nearest, astype(xp, cells, np.intp))
        for at, field in enumerate(head.fields):
            fields[:, at] = field
        words = astype(xp, multiply(fields, xp.empty(into.shape, np.float32)), np.uint16)
        words[:, 1:] |= words[:, :-1] >> 8
        into[...] = astype(xp, words, np.uint8)

    return pack
