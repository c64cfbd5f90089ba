"""Eigenpairs that the largest has swamped, as where a time stands beside a concentration."""

from collections.abc import Callable

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.solve.assemble import RESOLVED, RESOLVED_AGAIN


def solved_again(
    times: Callable[[Floats], Floats], values: Floats, vectors: Floats, k: int
) -> tuple[Floats, Floats]:
    """The first k of all the pairs. The small ones are solved within their own span, and so on."""
    count = 0
    while values[count] > RESOLVED_AGAIN * values[0]:
        count += int(np.count_nonzero(values[count:] >= RESOLVED * values[count]))
        if count >= k:
            break
        large, small = vectors[:count], vectors[count:]
        leaks = times(small) @ large.T / values[:count]
        large[...], small[...] = large + leaks.T @ small, small - leaks @ large
        own, turn = np.linalg.eigh(times(small) @ small.T)
        values[count:], small[...] = own[::-1], turn.T[::-1] @ small
    order = np.argsort(-values, kind="stable")[:k]
    return values[order], vectors[order]
