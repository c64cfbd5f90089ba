"""Eigenpairs that the largest has swamped, as where a time stands beside a concentration."""

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.solve.krylov import Operator
from gpupca.solve.summary import RESOLVED, RESOLVED_AGAIN


def solved_again(
    times: Operator, noise: Floats, values: Floats, vectors: Floats
) -> tuple[Floats, Floats]:
    """Of all the pairs. The small ones are solved within their own span, and so on.

    `noise` is what the rounding of `times` may add to a value, along each column.
    """
    count, is_real = 0, values > 0
    while is_real[count:].any() and values[count] > RESOLVED_AGAIN * values[0]:
        count += int(np.count_nonzero(values[count:] >= RESOLVED * values[count]))
        if count == len(values):
            break
        large, small = vectors[:count], vectors[count:]
        leaks = times(small) @ large.T / np.where(is_real, values, np.inf)[:count]
        large[...], small[...] = large + leaks.T @ small, small - leaks @ large
        own, turn = np.linalg.eigh(times(small) @ small.T)
        values[count:], small[...] = own[::-1], turn.T[::-1] @ small
        is_real = values > vectors**2 @ noise
    order = np.argsort(-values, kind="stable")
    return values[order], vectors[order]
