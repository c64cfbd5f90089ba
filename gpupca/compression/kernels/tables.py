"""A layout as the tables that the kernels pack and unpack codes by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import Array, Floats, HostArray

GRID_CELLS = 4096  # the nearest level is looked up on a grid, seven cells to the finest step


@dataclass(frozen=True, eq=False)
class Packing:
    """Rows to codes: a field of `bits[j]` bits for each coordinate, from the low bit of a byte.

    The first fields, the head, have levels of their own. CUDA finds those by the last four here.
    """

    grid: Affine  # rows to the lead's coordinate, and the others' in cells of the grid
    bits: HostArray  # (m,)
    size: int  # bytes a row
    nearest: HostArray  # uint8: for each width in turn, the level nearest to each of GRID_CELLS
    lead_edges: Floats | None = None  # between the first field's levels
    gain_weights: Floats | None = None  # (m,): the second field is ‖cells · weights‖
    gain_edges: Floats | None = None
    is_angle: bool = False  # if so, the lead is −cos of the angle to the first axis


@dataclass(frozen=True, eq=False)
class Unpacking:
    """Codes to coordinates: a value v in field j is `levels[2^bits[j] + v] · spreads[j]`."""

    bits: HostArray  # (m,)
    levels: Floats
    spreads: Floats  # (m,)
    head: int  # the number of first fields that are read by the tables below instead
    leads: Floats | None = None  # the first coordinate, by the first field
    lengths: Floats | None = None  # of the other coordinates, by the head's last field


class Centroids(NamedTuple):
    """Each is `steps · scale` from the layout's origin."""

    steps: HostArray  # (clusters, d), int16
    scales: Floats  # (clusters,)
    stretches: Floats  # by which each, from 0, is made as long as its rows are; for l2, ones
    unit_step: int  # as in `Clustered`


class Head(NamedTuple):
    """Of a block of rows."""

    fields: list[Array]
    factors: Array | None  # by which each row's other cells are multiplied
    finite_if_good: Array


HeadCoder: TypeAlias = Callable[[Array, Array], Head]  # from rows, and their cells
