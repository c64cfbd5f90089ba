"""Exact search: score every block, and keep the best so far."""

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, DType, Floats
from gpupca.compression import kernels

QUERY_ROWS = 2048
# The best of this many blocks are cut down to one set. CuPy would upload a table to join more.
MOST_PIECES = 8


def block_rows(backend: Backend, queries: int, width: int) -> int:
    return max(1, kernels.costs_at_once(backend) // max(queries, 4 * width, 1))


class Costs:
    """Costs between queries and rows given by coordinates. The nearest row costs the least.

    What is the same for all of a query's rows is left out, where it cannot round their order away.
    """

    def __init__(self, backend: Backend, queries: Floats, is_l2: bool, dtype: DType) -> None:
        self._backend, self._is_l2 = backend, is_l2
        self._queries = backend.to_device((queries * (-2 if is_l2 else -1)).astype(dtype))

    def __call__(self, rows: Array) -> Array:  # (queries, rows)
        if not rows.shape[1]:
            return self._backend.xp.zeros((len(self._queries), len(rows)), rows.dtype)
        costs = self._backend.inner(self._queries, rows)
        if self._is_l2:
            costs += self._backend.squared_lengths(rows)
        return costs


class Best:
    """The k lowest costs of each query, each with a label."""

    def __init__(self, backend: Backend, k: int) -> None:
        self._backend, self._k = backend, k
        self._pieces: list[tuple[Array, Array]] = []

    def add(self, costs: Array, labels: Array | int) -> None:
        """`labels` has the shape of `costs`, or is the number of the first column."""
        self._pieces.append(self._lowest(costs, labels))
        if len(self._pieces) == MOST_PIECES:
            self._pieces = [self._joined()]

    def in_order(self) -> tuple[Array, Array]:
        """On the host. Equal costs go by label."""
        costs, labels = map(self._backend.to_host, self._joined())
        order = np.lexsort((labels, costs))
        return np.take_along_axis(costs, order, 1), np.take_along_axis(labels, order, 1)

    def _joined(self) -> tuple[Array, Array]:
        if len(self._pieces) == 1:
            return self._pieces[0]
        join = self._backend.xp.concatenate
        return self._lowest(*(join(parts, axis=1) for parts in zip(*self._pieces, strict=True)))

    def _lowest(self, costs: Array, labels: Array | int) -> tuple[Array, Array]:
        kept, places = kernels.lowest(self._backend, costs, min(self._k, costs.shape[1]))
        if isinstance(labels, int):
            return kept, places + labels
        return kept, self._backend.xp.take_along_axis(labels, places, axis=1)
