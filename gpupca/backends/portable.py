"""Codes by array operations, for a backend that has no kernels for them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpupca.backends.protocol import GRID_CELLS, Affine, Backend, Packing, Step, Unpacking
from gpupca.dtypes import FLOAT32, Array, DType

# Fills codes from cells, a factor for each row of them if any, and the fields of the head.
Packer: TypeAlias = Callable[[Array, Array | None, list[Array], Array], None]

LEAST_SQUARED_LENGTH = 1e-30  # below it, float32 squares have lost digits


def squared_lengths(backend: Backend, block: Array) -> Array:
    """NaN for a row too short to have a direction."""
    squares = backend.squared_lengths(block)
    least = LEAST_SQUARED_LENGTH if block.dtype.itemsize == 4 else 1e-290
    return backend.xp.where(squares >= least, squares, np.nan)


def lowest(xp: Any, costs: Array, k: int) -> tuple[Array, Array]:
    places = costs.argpartition(k - 1, axis=1)[:, :k].copy()
    return xp.take_along_axis(costs, places, axis=1), places


def encoder(backend: Backend, packing: Packing, dtype: DType, pack: Packer | None = None) -> Step:
    xp, cosine, m = backend.xp, packing.is_cosine, len(packing.bits)
    project, pack = backend.projector(packing.grid, dtype), pack or _packer(backend, packing)
    lead_edges = backend.to_device(packing.lead_edges.astype(dtype))
    gain = [backend.to_device(table.astype(dtype)) for table in packing.gain or ()]

    def encode(block: Array, into: Array) -> Array:
        if cosine and block.dtype != dtype:
            block = backend.widen(block, dtype)
        cells, factors = project(block, xp.empty((len(block), m), dtype)), None
        if cosine:  # normalising after the product touches fewer values
            witness = squared_lengths(backend, block)
            lengths = xp.sqrt(witness)
            lead = -cells[:, 0] / lengths
            factors = 1 / (lengths * xp.sqrt(xp.fmax(1 - lead * lead, 1e-12)))
        else:
            witness = lead = xp.copy(cells[:, 0]) if m else backend.widen(block, dtype)
        heads = [xp.searchsorted(lead_edges, lead)] if len(lead_edges) else []
        if gain:
            lengths = xp.sqrt(backend.squared_lengths(cells * gain[0]))
            factors = 1 / xp.fmax(lengths, gain[1][0])
            heads.append(xp.searchsorted(gain[1], lengths))
        pack(cells, factors, heads, into)
        return witness

    return encode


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
    levels, spreads, along, across = (
        None if table is None else backend.to_device(table.astype(dtype))
        for table in (unpacking.levels, unpacking.spreads, unpacking.along, unpacking.across)
    )

    def decode(codes: Array) -> Array:
        codes = xp.astype(codes, np.uint16)
        words = xp.take(codes, low_byte, axis=1) | (xp.take(codes, high_byte, axis=1) << 8)
        fields = (words >> shifts) & masks
        places = fields + first_level
        places[:, :head] = 0
        values = xp.take(levels, places)
        values *= spreads
        values[:, :head] = 0
        if across is not None:
            lengths = xp.sqrt(xp.fmax(backend.squared_lengths(values), LEAST_SQUARED_LENGTH))
            values *= (xp.take(across, fields[:, head - 1]) / lengths)[:, None]
        if along is not None:
            values[:, 0] = xp.take(along, fields[:, 0])
        return values

    return decode


def _packer(backend: Backend, packing: Packing) -> Packer:
    """Packing as an exact float32 product: each field is shifted into the byte where it starts."""
    xp, bits = backend.xp, packing.bits.astype(np.intp)
    starts = np.cumsum(bits) - bits
    places = np.zeros((len(bits), packing.size))
    places[np.arange(len(bits)), starts // 8] = 1 << (starts % 8)
    multiply = backend.projector(Affine(np.zeros(len(bits)), places), FLOAT32)

    nearest = backend.to_device(packing.nearest.astype(np.float32))
    centres = backend.to_device(((bits.clip(0, 8) + 0.5) * GRID_CELLS).astype(np.float32))

    def pack(cells: Array, factors: Array | None, heads: list[Array], into: Array) -> None:
        if factors is not None:
            cells *= factors[:, None]
        # These drop NaN, so that a bad row cannot index outside the table.
        xp.fmax(xp.fmin(cells, GRID_CELLS / 2 - 1, out=cells), -GRID_CELLS / 2, out=cells)
        cells += centres
        fields = xp.take(nearest, xp.astype(cells, np.intp))
        for at, head in enumerate(heads):
            fields[:, at] = head
        words = xp.astype(multiply(fields, xp.empty(into.shape, np.float32)), np.uint16)
        words[:, 1:] |= words[:, :-1] >> 8
        into[...] = xp.astype(words, np.uint8)

    return pack
