"""Adding two `Sums` in one launch."""

import numpy as np

from gpupca.backends.cuda.card import THREADS, Card
from gpupca.base.dtypes import Array
from gpupca.sums import ARRAYS, Sums, with_arrays

MAX_BLOCKS = 1024  # each reads the whole diagonal


def merged(card: Card, first: Sums | None, second: Sums, good: Array = None) -> Sums:
    """With the flag `good`, as `Backend.add_if_finite`; without it, as `sums.add`."""
    if first is None and good is None:
        return second
    d = len(second.anchor)
    arrays = [card.xp.empty(shape, np.float64) for shape in ((), d, d, (d, d))]
    given = [side and getattr(side, name) for side in (first, second) for name in ARRAYS]
    with card.stage("merge"):
        card.kernel("merge.cu", "merge")(
            (min(d, MAX_BLOCKS),), (THREADS,), (d, *given, *arrays, good)
        )
    return with_arrays(first, second, *arrays)
