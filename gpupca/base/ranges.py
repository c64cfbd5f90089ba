"""Cutting a length into parts, and finding a place in one."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def slices(stop: int, size: int, start: int = 0) -> Iterator[slice]:
    """Consecutive slices of at most `size`, and of at least 1."""
    for first in range(start, stop, max(size, 1)):
        yield slice(first, min(first + max(size, 1), stop))


def first_true(flags: NDArray[np.bool_] | np.bool_) -> int | None:
    return int(flags.argmax()) if flags.any() else None
