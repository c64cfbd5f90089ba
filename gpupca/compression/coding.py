"""A design as the tables that a backend packs and unpacks codes by."""

import numpy as np

from gpupca.backends.protocol import GRID_CELLS, Affine, Gain, Packing, Unpacking
from gpupca.compression.design import Design
from gpupca.compression.levels import MAX_BITS
from gpupca.dtypes import Array, Floats
from gpupca.memo import remembered

GRID_REACH = 5.0  # in deviations, each side of 0


def packing(design: Design) -> Packing:
    def build() -> Packing:
        units, is_cosine = design.spreads.copy(), design.metric == "cosine"
        units[design.rest] *= 2 * GRID_REACH / GRID_CELLS
        # With no origin to subtract, the rows can be multiplied as they are.
        foldable = not design.origin.any()
        grid = Affine(design.origin, (design.axes / units[:, None]).T, foldable=foldable)
        edges = (design.lead[1:] + design.lead[:-1]) / 2
        edges, nearest = -np.cos(edges) if is_cosine else edges, _nearest_levels(design.levels)
        gain = None
        if design.gains is not None:
            usual = np.linalg.norm(design.spreads[design.rest])
            edges_of_gain = (design.gains[1:] + design.gains[:-1]) / (2 * usual)
            gain = Gain(np.r_[0, 0, units[design.rest] / usual], edges_of_gain)
        return Packing(grid, design.bits, design.size, nearest, edges, is_cosine, gain)

    return remembered(design, "packing", build)


def unpacking(design: Design, lead_origin: float = 0.0) -> Unpacking:
    """To the decoded rows' coordinates along the axes, the first of them less `lead_origin`."""

    def build() -> Unpacking:
        along, across = design.lead, None
        if design.metric == "cosine":
            # The rest is shortened by the part of it that the code is expected to miss.
            angles = np.arctan2(design.agreement * np.sin(design.lead), np.cos(design.lead))
            along, across = np.cos(angles), np.sin(angles)
        spreads = design.spreads
        if (
            design.gains is not None
        ):  # they give only a direction, so their squares need not overflow
            across = design.agreement * design.gains
            spreads = spreads / np.linalg.norm(spreads[design.rest])
            spreads[: design.head] = 0
        lead = along - lead_origin if len(along) else None
        return Unpacking(design.bits, design.levels, spreads, design.head, lead, across)

    return remembered(design, ("unpacking", lead_origin), build)


def to_rows(design: Design) -> Affine:
    """From coordinates along the axes."""
    zeros = np.zeros(len(design.axes))
    return remembered(design, "to rows", lambda: Affine(zeros, design.axes, design.origin, True))


def _nearest_levels(levels: Floats) -> Array:
    """For each width in turn, the level nearest to each cell of the grid."""
    cells = ((np.arange(GRID_CELLS) + 0.5) / GRID_CELLS * 2 - 1) * GRID_REACH
    tables = (levels[1 << bits : 2 << bits] for bits in range(MAX_BITS + 1))
    nearest = [np.searchsorted((table[1:] + table[:-1]) / 2, cells) for table in tables]
    return np.concatenate(nearest).astype(np.uint8)
