"""Rows to codes and back, a block at a time, on either backend.

Fields are packed in the order of their axes, from the low bit of the first byte.
"""

from collections.abc import Callable

import numpy as np

from gpupca.backends.protocol import Affine, Backend, Step
from gpupca.compression.design import Design
from gpupca.compression.levels import MAX_BITS
from gpupca.dtypes import FLOAT32, Array, DType, Floats

# The nearest level is looked up on a grid, seven cells to the finest step between levels.
GRID_CELLS = 4096
GRID_REACH = 5.0
LEAST_SQUARED_LENGTH = 1e-30  # below it, float32 squares have lost digits


def squared_lengths(backend: Backend, block: Array) -> Array:
    """NaN for a row too short to have a direction."""
    squares = backend.squared_lengths(block)
    least = LEAST_SQUARED_LENGTH if block.dtype == FLOAT32 else 1e-290
    return backend.xp.where(squares >= least, squares, np.nan)


def normaliser(backend: Backend, dtype: DType, source: DType) -> Step:
    def normalise(block: Array, into: Array) -> Array:
        block = block if source == dtype else backend.widen(block, dtype)
        squares = squared_lengths(backend, block)
        backend.xp.multiply(block, (1 / backend.xp.sqrt(squares))[:, None], out=into)
        return squares

    return normalise


def to_grid(design: Design) -> Affine:
    """Rows to the lead's coordinate, and the others' in cells of the grid."""
    units = design.spreads.copy()
    units[design.rest] *= 2 * GRID_REACH / GRID_CELLS
    return Affine(design.origin, (design.axes / units[:, None]).T)


def encoder(design: Design, backend: Backend, dtype: DType) -> Step:
    xp, cosine, m = backend.xp, design.metric == "cosine", len(design.bits)
    project, pack = backend.projector(to_grid(design), dtype), _packer(design, backend)
    nearest = backend.to_device(_nearest_levels(design.levels))
    centres = backend.to_device(design.bits.astype(np.float32) * GRID_CELLS + GRID_CELLS / 2)
    edges = (design.lead[1:] + design.lead[:-1]) / 2
    lead_edges = backend.to_device((-np.cos(edges) if cosine else edges).astype(dtype))

    def encode(block: Array, into: Array) -> Array:
        if cosine and block.dtype != dtype:
            block = backend.widen(block, dtype)
        cells = project(block, xp.empty((len(block), m), dtype))
        if cosine:  # normalising after the product touches fewer values
            witness = squared_lengths(backend, block)
            lengths = xp.sqrt(witness)
            lead = -cells[:, 0] / lengths
            cells *= (1 / (lengths * xp.sqrt(xp.fmax(1 - lead * lead, 1e-12))))[:, None]
        else:
            witness = lead = cells[:, 0].copy() if m else backend.widen(block, dtype)
        # These drop NaN, so that a bad row cannot index outside the table.
        xp.fmax(xp.fmin(cells, GRID_CELLS / 2 - 1, out=cells), -GRID_CELLS / 2, out=cells)
        cells += centres
        fields = nearest.take(cells.astype(np.intp))
        if len(design.lead):
            fields[:, 0] = xp.searchsorted(lead_edges, lead)
        pack(fields, into)
        return witness

    return encode


def coordinates(
    design: Design, backend: Backend, dtype: DType, lead_origin: float = 0.0
) -> Callable[[Array], Array]:
    """A function from codes to the decoded rows' coordinates along the design's axes."""
    xp, bits = backend.xp, design.bits.astype(np.int32)
    starts = np.cumsum(bits) - bits
    low_byte, high_byte, shifts, masks, first_level, levels, spreads = map(
        backend.to_device,
        (
            starts // 8,
            np.minimum(starts // 8 + 1, design.size - 1),
            (starts % 8).astype(np.uint16),
            ((1 << bits) - 1).astype(np.uint16),
            (1 << bits).astype(np.uint16),
            design.levels.astype(dtype),
            design.spreads.astype(dtype),
        ),
    )
    along, across = design.lead, design.lead
    if design.metric == "cosine":
        # The rest is shortened by the part of it that the code is expected to miss.
        angles = np.arctan2(design.agreement * np.sin(design.lead), np.cos(design.lead))
        along, across = np.cos(angles), np.sin(angles)
    along, across = (backend.to_device(t.astype(dtype)) for t in (along - lead_origin, across))

    def decode(codes: Array) -> Array:
        codes = codes.astype(np.uint16)
        words = codes.take(low_byte, axis=1) | (codes.take(high_byte, axis=1) << 8)
        fields = (words >> shifts) & masks
        values = levels.take(fields + first_level)
        values *= spreads
        if design.metric == "cosine":
            values[:, 0] = 0
            lengths = xp.sqrt(xp.fmax(backend.squared_lengths(values), LEAST_SQUARED_LENGTH))
            values *= (across.take(fields[:, 0]) / lengths)[:, None]
        if len(design.lead):
            values[:, 0] = along.take(fields[:, 0])
        return values

    return decode


def _packer(design: Design, backend: Backend) -> Callable[[Array, Array], None]:
    """Packing as an exact float32 product: each field is shifted into the byte where it starts."""
    bits = design.bits.astype(np.intp)
    starts = np.cumsum(bits) - bits
    places = np.zeros((len(bits), design.size))
    places[np.arange(len(bits)), starts // 8] = 1 << (starts % 8)
    multiply = backend.projector(Affine(np.zeros(len(bits)), places), FLOAT32)

    def pack(fields: Array, into: Array) -> None:
        words = multiply(fields, backend.xp.empty(into.shape, np.float32)).astype(np.uint16)
        words[:, 1:] |= words[:, :-1] >> 8
        into[...] = words.astype(np.uint8)

    return pack


def _nearest_levels(levels: Floats) -> Array:
    """For each width in turn, the level nearest to each cell of the grid."""
    cells = ((np.arange(GRID_CELLS) + 0.5) / GRID_CELLS * 2 - 1) * GRID_REACH
    tables = (levels[1 << bits : 2 << bits] for bits in range(MAX_BITS + 1))
    nearest = [np.searchsorted((table[1:] + table[:-1]) / 2, cells) for table in tables]
    return np.concatenate(nearest).astype(np.float32)
