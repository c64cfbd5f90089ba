"""The sliced path: float32 accuracy from exact int8 products. docs/cuda.md has the method."""

from typing import NamedTuple

import numpy as np

from gpupca.backends.cuda.blas import lower_products
from gpupca.backends.cuda.card import THREADS, Card, Rows, square_grid
from gpupca.dtypes import Array
from gpupca.ranges import ceil_div
from gpupca.sums import Sums

BLOCK = 128  # the rows and the columns of one thread block of `slice`
MAX_TILE_ROWS = 65536
MAX_TILES = 1024
ONE_PLANE_NOISE = 1e-3


class Slices(NamedTuple):
    planes: Array  # (tiles, planes · padded d, tile rows), int8
    q_sums: Array  # (tiles, d), int32
    steps: Array  # (tiles, d): what one integer is worth
    anchor: Array  # (d,)
    tile_sums: Array  # (tiles, d): Σ (x − anchor)
    squares: Array | None  # (d,): Σ (x − anchor)², where one plane is too coarse for the diagonal


def chunk_rows(card: Card, d: int, budget: int, copy_bytes: int, planes: int) -> int:
    """How many rows fit in `budget` bytes, where each also needs `copy_bytes` for a copy."""
    width, tile = planes * _padded(d), _tile_limit(card)
    row_bytes = width + copy_bytes + ceil_div(24 * d, card.tuning.segment_rows)
    product_bytes = 4 * width * width
    tiles = min(budget // (tile * row_bytes + product_bytes), MAX_TILES)
    rows = tiles * tile or min(tile, max(budget - product_bytes, budget // 4) // row_bytes)
    return max(BLOCK, rows // BLOCK * BLOCK)


def chunk_sums(card: Card, rows: Rows, planes: int, first_row: int) -> Sums:
    xp, n, d = card.xp, rows.n, rows.d
    stacked, q_sums, steps, anchor, tile_sums, squares = cut(card, rows, planes, first_row)
    tiles, width, tile_rows = stacked.shape
    with card.stage("products"):
        products = xp.empty((tiles, width, width), np.int32)
        lower_products(xp, stacked, products, card.tuning.panel_columns, by_column=True)
        del stacked
    with card.stage("merge"):
        counts = xp.minimum(n - tile_rows * xp.arange(tiles, dtype=np.float64), tile_rows)[:, None]
        offset = tile_sums.sum(axis=0) / n
        gaps = (tile_sums / counts - offset) * xp.sqrt(counts)
        diagonal = None if squares is None else squares - n * offset * offset
        scatter = xp.empty((d, d), np.float64)
        card.kernel("sliced.cu", "combine", _defines(rows, planes))(
            *square_grid(d),
            (products, q_sums, steps, gaps, diagonal, n, d, tile_rows, _padded(d), scatter),
        )
    noise = 0.0 if squares is None else ONE_PLANE_NOISE
    return Sums(n, xp.full((), n, np.float64), anchor, offset, scatter, noise)


def cut(card: Card, rows: Rows, planes: int, first_row: int) -> Slices:
    """Round each tile to integers. `first_row` keeps the dither of different chunks apart."""
    xp, d = card.xp, rows.d
    tile_rows = BLOCK * ceil_div(rows.n, BLOCK * ceil_div(rows.n, _tile_limit(card)))
    tiles = ceil_div(rows.n, tile_rows)
    middles = factors = squares = None
    if not _is_exact(rows):
        with card.stage("range pass"):
            anchor, tile_sums, squares, middles, factors, steps = _measure(
                card, rows, planes, tiles, tile_rows
            )
    with card.stage("slicing"):
        stacked = xp.empty((tiles, planes * _padded(d), tile_rows), np.int8)
        q_sums = xp.zeros((tiles, d), np.int32)
        card.kernel("sliced.cu", "slice", _defines(rows, planes))(
            (ceil_div(d, BLOCK), tile_rows // BLOCK, tiles),
            (32, 8),
            (*rows.arguments, tile_rows, _padded(d), first_row, middles, factors, stacked, q_sums),
        )
        if _is_exact(rows):
            anchor = xp.full(d, 128 if rows.dtype == np.uint8 else 0, np.float64)
            tile_sums, steps = q_sums.astype(np.float64), xp.full((tiles, d), 1, np.float64)
    return Slices(stacked, q_sums, steps, anchor, tile_sums, squares)


def _measure(card: Card, rows: Rows, planes: int, tiles: int, tile_rows: int) -> tuple[Array, ...]:
    xp, d, defines = card.xp, rows.d, _defines(rows, planes)
    segment_rows = card.tuning.segment_rows
    segments = ceil_div(tile_rows, segment_rows)
    anchor = xp.empty(d, np.float64)
    lows, highs = (xp.empty((tiles * segments, d), np.int32) for _ in range(2))
    sums = xp.empty((tiles * segments, d), np.float64)
    squares = xp.empty((tiles * segments, d), np.float64) if planes == 1 else None
    card.kernel("sliced.cu", "ranges", defines)(
        (ceil_div(d, BLOCK), segments, tiles),
        (32, 8),
        (*rows.arguments, tile_rows, segment_rows, anchor, lows, highs, sums, squares),
    )
    middles, factors, steps, tile_sums = (xp.empty((tiles, d), np.float64) for _ in range(4))
    card.kernel("sliced.cu", "scales", defines)(
        (ceil_div(d, THREADS), tiles),
        (THREADS,),
        (lows, highs, sums, segments, d, middles, factors, steps, tile_sums),
    )
    if squares is not None:
        # In two steps, since CuPy sums a tall array's columns with very few threads.
        squares = squares.reshape(tiles, segments, d).sum(axis=1).sum(axis=0)
    return anchor, tile_sums, squares, middles, factors, steps


def _is_exact(rows: Rows) -> bool:
    return rows.dtype.itemsize == 1


def _defines(rows: Rows, planes: int) -> tuple[str, ...]:
    return (*rows.defines, f"PLANES {planes}", *(["EXACT"] if _is_exact(rows) else []))


def _padded(d: int) -> int:
    return 16 * ceil_div(d, 16)


def _tile_limit(card: Card) -> int:
    return min(card.tuning.sliced_tile_rows, MAX_TILE_ROWS)
