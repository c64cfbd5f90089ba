"""The sliced path: float32 accuracy from exact int8 products. docs/cuda.md has the method."""

from typing import NamedTuple

import numpy as np

from gpupca.backends.cuda.blas import lower_products
from gpupca.backends.cuda.card import THREADS, Block, Card, square_grid
from gpupca.base.dtypes import Array
from gpupca.base.ranges import ceil_div
from gpupca.sums import Sums

BLOCK = 128  # the rows and the columns of one thread block of `slice`
MAX_TILE_ROWS = 65536
MAX_TILES = 1024
FEW_ROWS = 256  # as in sliced.cu
ONE_PLANE_NOISE = 1e-3
# By planes: a tile's column is rounded only if the column's scatter is so many times the square of
# its range there. docs/cuda.md derives the chance of missing the contract from these.
SHARES = {1: 8, 2: 32}


class Unmasked(NamedTuple):
    """What a mask keeps. Without one, each of these is None."""

    mask: Array = None  # (n,), bool
    counts: Array = None  # (tiles + 1,): of each tile, and then of all
    listed: Array = None  # (FEW_ROWS,): the first rows


class Ranges(NamedTuple):
    """What the range pass finds. Bytes need none, so for them each of these is None."""

    middles: Array = None  # (tiles, d)
    factors: Array = None  # (tiles, d)
    steps: Array = None  # (tiles, d): what one integer is worth
    tile_sums: Array = None  # (tiles, d): Σ (x − anchor)
    tile_squares: Array = None  # (tiles, d): Σ (x − anchor)²


class Slices(NamedTuple):
    planes: Array  # (tiles, planes · padded d, tile rows), int8
    q_sums: Array  # (tiles, d), int32
    anchor: Array  # (d,)
    ranges: Ranges
    kept: Unmasked


def chunk_rows(card: Card, d: int, budget: int, copy_bytes: int, planes: int) -> int:
    """How many rows fit in `budget` bytes, where each also needs `copy_bytes` for a copy."""
    width, tile = planes * _padded(d), _tile_limit(card)
    row_bytes = width + copy_bytes + ceil_div(24 * d, card.tuning.segment_rows)
    product_bytes = 4 * width * width
    tiles = min(budget // (tile * row_bytes + product_bytes), MAX_TILES)
    rows = tiles * tile or min(tile, max(budget - product_bytes, budget // 4) // row_bytes)
    return max(BLOCK, rows // BLOCK * BLOCK)


def chunk_sums(
    card: Card,
    rows: Block,
    planes: int,
    mask: Array = None,
    earlier: tuple[Sums | None, Sums | None] = (None, None),
) -> Sums:
    """`earlier` are the sums that these will join: of the calls before, and of this call so far."""
    xp, n, d, defines = card.xp, rows.n, rows.d, _defines(rows, planes)
    first_row = sum(sums.count for sums in earlier if sums)
    stacked, q_sums, anchor, ranges, kept = slices_of(card, rows, planes, first_row, mask)
    tiles, width, tile_rows = stacked.shape
    with card.stage("products"):
        products = xp.empty((tiles, width, width), np.int32)
        lower_products(xp, stacked, products, card.panel_columns(width, n * d), by_column=True)
        del stacked
    with card.stage("merge"):
        weight, offset, gaps, scatter = (
            xp.empty(shape, np.float64) for shape in ((), d, (tiles, d), (d, d))
        )
        diagonal = None if planes == 2 or _is_exact(rows) else xp.empty(d, np.float64)
        coarse = None if _is_exact(rows) else xp.empty((tiles, d), np.bool_)
        given = ranges.steps, ranges.tile_sums, ranges.tile_squares, q_sums, kept.counts
        rule = *(sums and sums.scatter for sums in earlier), SHARES[planes]
        card.kernel("sliced.cu", "means", defines)(
            (ceil_div(d, THREADS),),
            (THREADS,),
            (*given, *rule, n, d, tile_rows, weight, anchor, offset, gaps, diagonal, coarse),
        )
        terms = products, q_sums, ranges.steps, coarse, gaps, diagonal, *kept, anchor, offset
        card.kernel("sliced.cu", "combine", defines)(
            *square_grid(d), (*rows.arguments, tile_rows, _padded(d), *terms, scatter)
        )
    return Sums(n, weight, anchor, offset, scatter, 0.0 if diagonal is None else ONE_PLANE_NOISE)


def slices_of(card: Card, rows: Block, planes: int, first_row: int, mask: Array = None) -> Slices:
    """Round each tile to integers. `first_row` keeps the dither of different chunks apart."""
    xp, d, defines = card.xp, rows.d, _defines(rows, planes)
    tile_rows = BLOCK * ceil_div(rows.n, BLOCK * ceil_div(rows.n, _tile_limit(card)))
    tiles = ceil_div(rows.n, tile_rows)
    anchor, kept, ranges = xp.empty(d, np.float64), Unmasked(), Ranges()
    q_sums = (xp.zeros if _is_exact(rows) else xp.empty)((tiles, d), np.int32)
    with card.stage("range pass"):
        if mask is not None:
            counts, listed = xp.empty(tiles + 1, np.int64), xp.empty(FEW_ROWS, np.int64)
            kept = Unmasked(xp.ascontiguousarray(mask), counts, listed)
            card.kernel("sliced.cu", "tally", defines)(
                (tiles + 1,), (THREADS,), (kept.mask, rows.n, tile_rows, counts, listed)
            )
        if not _is_exact(rows):
            ranges = _measure(card, rows, planes, tile_rows, kept, anchor, q_sums)
    with card.stage("slicing"):
        stacked = xp.empty((tiles, planes * _padded(d), tile_rows), np.int8)
        scaling = kept.mask, ranges.middles, ranges.factors
        card.kernel("sliced.cu", "slice", defines)(
            (ceil_div(d, BLOCK), tile_rows // BLOCK, tiles),
            (32, 8),
            (*rows.arguments, tile_rows, _padded(d), first_row, *scaling, stacked, q_sums),
        )
    return Slices(stacked, q_sums, anchor, ranges, kept)


def _measure(
    card: Card,
    rows: Block,
    planes: int,
    tile_rows: int,
    kept: Unmasked,
    anchor: Array,
    q_sums: Array,
) -> Ranges:
    """Also fills `anchor`, and clears `q_sums`."""
    xp, (tiles, d), defines = card.xp, q_sums.shape, _defines(rows, planes)
    segment_rows = card.tuning.segment_rows
    segments = ceil_div(tile_rows, segment_rows)
    lows, highs = (xp.empty((tiles * segments, d), np.int32) for _ in range(2))
    sums, squares = (xp.empty((tiles * segments, d), np.float64) for _ in range(2))
    found = anchor, lows, highs, sums, squares
    card.kernel("sliced.cu", "ranges", defines)(
        (ceil_div(d, BLOCK), segments, tiles),
        (32, 8),
        (*rows.arguments, tile_rows, segment_rows, kept.mask, kept.listed, *found),
    )
    ranges = Ranges(*(xp.empty((tiles, d), np.float64) for _ in Ranges._fields))
    card.kernel("sliced.cu", "scales", defines)(
        (ceil_div(d, THREADS), tiles),
        (THREADS,),
        (lows, highs, sums, squares, segments, d, *ranges, q_sums),
    )
    return ranges


def _is_exact(rows: Block) -> bool:
    return rows.dtype.itemsize == 1


def _defines(rows: Block, planes: int) -> tuple[str, ...]:
    return (*rows.defines, f"PLANES {planes}", *(["EXACT"] if _is_exact(rows) else []))


def _padded(d: int) -> int:
    return 16 * ceil_div(d, 16)


def _tile_limit(card: Card) -> int:
    return min(card.tuning.sliced_tile_rows, MAX_TILE_ROWS)
