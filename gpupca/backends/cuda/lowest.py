"""The k lowest of each row. CuPy's `argpartition` sorts all of them, and waits for the card."""

import numpy as np

from gpupca.backends.cuda.card import THREADS, Card, output_defines
from gpupca.dtypes import Array
from gpupca.ranges import ceil_div

SEGMENT = 64 * THREADS  # for one thread block
MAX_K = 512  # the kernel takes one round for each, so beyond this a sort is better
SORTED_VALUES = 1 << 23  # for one such sort, which needs some 40 bytes for each


def lowest(card: Card, costs: Array, k: int) -> tuple[Array, Array]:
    """Each pass keeps k of every segment, until there is only one."""
    xp, places = card.xp, None
    costs = xp.ascontiguousarray(costs)
    while True:
        rows, width = costs.shape
        segments = ceil_div(width, SEGMENT)
        kept = xp.empty((rows, segments * k), costs.dtype), xp.empty((rows, segments * k), np.int64)
        card.kernel("lowest.cu", "lowest", output_defines(costs.dtype))(
            (segments, rows), (THREADS,), (costs, places, width, SEGMENT, k, *kept)
        )
        if segments == 1:
            return kept
        costs, places = kept
