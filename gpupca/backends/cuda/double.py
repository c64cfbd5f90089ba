"""The double path: centre a chunk into float64, and multiply it in short tiles."""

import numpy as np

from gpupca.backends.cuda.blas import lower_products
from gpupca.backends.cuda.card import THREADS, Block, Card, square_grid
from gpupca.base.dtypes import FLOAT64, Array
from gpupca.base.ranges import ceil_div
from gpupca.sums import Sums

MAX_CHUNK_ROWS = 1 << 20
MAX_SEGMENTS = 1024


def chunk_rows(card: Card, d: int, budget: int, copy_bytes: int) -> int:
    """How many rows fit in `budget` bytes, where each also needs `copy_bytes` for a copy."""
    tile, row_bytes = card.tuning.double_tile_rows, 8 * d + copy_bytes + 16
    tiles = budget // (tile * row_bytes + 8 * d * d)
    rows = tiles * tile or min(tile, max(budget - 8 * d * d, budget // 4) // row_bytes)
    return max(1, min(rows, MAX_CHUNK_ROWS))


def chunk_sums(card: Card, rows: Block, weights: Array | None) -> Sums:
    xp, n, d = card.xp, rows.n, rows.d
    with card.stage("range pass"):
        if weights is None:
            weight, anchor_row, root_weights = xp.empty((), np.float64), None, None
        else:
            weights = weights.astype(np.float64, order="C")
            # A row with no weight may lie anywhere, so it cannot be the anchor.
            weight, anchor_row, root_weights = weights.sum(), weights.argmax(), xp.sqrt(weights)
        block, groups = rows.thread_layout()
        segment_rows = max(16 * block[1], ceil_div(n, MAX_SEGMENTS))
        segments = ceil_div(n, segment_rows)
        anchor, partial = xp.empty(d, np.float64), xp.empty((segments, d), np.float64)
        card.kernel("double.cu", "shifted_sums", rows.defines)(
            (segments, groups),
            block,
            (*rows.arguments, segment_rows, weights, anchor_row, anchor, partial),
        )
        offset = xp.empty(d, np.float64)
        card.kernel("double.cu", "mean_offset", rows.defines)(
            (ceil_div(d, THREADS),),
            (THREADS,),
            (partial, segments, n, d, int(weights is not None), weight, offset),
        )
        del partial

    tiles = ceil_div(n, card.tuning.double_tile_rows)
    tile_rows = ceil_div(n, tiles)
    with card.stage("slicing"):
        centred = card.centre(rows, FLOAT64, anchor, offset, root_weights, tiles * tile_rows)
    with card.stage("products"):
        products = xp.empty((tiles, d, d), np.float64)
        stacked = centred.reshape(tiles, tile_rows, d)
        lower_products(xp, stacked, products, card.panel_columns(d, n * d), by_column=False)
        del centred, stacked
    with card.stage("merge"):
        scatter = xp.empty((d, d), np.float64)
        card.kernel("double.cu", "add_tiles", rows.defines)(
            *square_grid(d), (products, tiles, d, scatter)
        )
    return Sums(n, weight, anchor, offset, scatter)
