"""Passes over rows that can be read again, for solving without a d × d matrix. All is float64."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu import compiled_sums, products, sparse, threads
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import FLOAT64, Floats, roundoff
from gpupca.base.ranges import slices
from gpupca.inputs import Columns, Matrix, Rows
from gpupca.sums import Sums, add

Result = TypeVar("Result")

BLOCK_VALUES = 1 << 21
MIN_BLOCK_ROWS = 64  # fewer would leave the time to adding up each block's result
# A sparse column is shifted first if its mean is this many deviations. Otherwise taking the mean
# off afterwards costs under two digits.
LARGE_MEAN = 64


class ColumnSums(NamedTuple):
    sums: Sums  # on the host, with only the diagonal of the scatter
    columns: Columns
    device: str


class Passes:
    def __init__(self, rows: Matrix | Rows, device: str) -> None:
        self._rows, self._device = rows, device

    def column_sums(self) -> ColumnSums:
        """The first pass, which also checks every row."""
        found = reduce_batches(self._rows, partial(_column_sums, device=self._device), _join)
        if found is None:
            raise ValueError("there are no rows (0 samples); at least one is needed")
        return found

    def times_scatter(self, sums: Sums) -> Callable[[Floats], Floats]:
        """V ↦ V Σ wᵢ (xᵢ−μ)(xᵢ−μ)ᵀ, for vectors as rows on the host."""
        is_large = np.abs(sums.mean) > LARGE_MEAN * np.sqrt(sums.scatter.clip(0) / sums.weight)
        shift = np.where(is_large, sums.anchor, 0.0)
        rows = self._rows
        if isinstance(rows, Matrix) and _stays_sparse(rows, self._device):
            prepared = list(_pieces(rows, shift))  # once, for all passes
            return partial(_sparse_product, prepared, sums, shift)

        def multiply(vectors: Floats) -> Floats:
            of_batch = partial(_product, self._device, sums, shift, vectors)
            found = reduce_batches(rows, of_batch, lambda a, b: (a[0] + b[0], a[1] + b[1]))
            if found is None or found[0] != sums.count:
                raise ValueError(
                    f"X gave {sums.count:,} rows, and then {found[0] if found else 0:,}; without "
                    "moments it is read many times, and must be the same each time"
                )
            return found[1]

        return multiply


def reduce_batches(
    rows: Matrix | Rows,
    of_batch: Callable[[Matrix], Result],
    join: Callable[[Result, Result], Result],
) -> Result | None:
    """One pass, where the rows are. None if there are none."""

    def both(*parts: Result | None) -> Result | None:
        present = [part for part in parts if part is not None]
        return reduce(join, present) if present else None

    def of_part(part: Rows) -> Result | None:
        found = (of_batch(batch) for batch in part.batches() if batch.shape[0])
        return reduce(both, found, None)

    return inputs.as_rows(rows).reduce(of_part, both)


def _join(first: ColumnSums, second: ColumnSums) -> ColumnSums:
    with CPU.scope():
        sums = add(first.sums, second.sums)
        if not sums.finite(np):
            raise ValueError("the sum of these rows' squares overflows float64; scale them down")
    return ColumnSums(sums, first.columns.join(second.columns, "PCA"), second.device)


def _stays_sparse(batch: Matrix, device: str) -> bool:
    return batch.is_sparse and dispatch.for_fitting(device, batch, 0) is CPU


def _column_sums(batch: Matrix, device: str) -> ColumnSums:
    backend, weights = dispatch.for_fitting(device, batch, 0), batch.weights

    def of_block(block: Any, own: Any) -> Sums:
        weight, anchor = own.sum(), backend.xp.copy(block[int(own.argmax())])
        block -= anchor
        offset = (own @ block) / (weight + (weight == 0))
        block -= offset
        block *= backend.xp.sqrt(own)[:, None]
        block *= block
        return Sums(len(block), weight, anchor, offset, block.sum(axis=0)).map(backend.to_host)

    with backend.scope(batch), CPU.scope():
        if _stays_sparse(batch, device):
            sums = sparse.row_sums(batch, weights, diagonal_only=True)
        elif backend is CPU and weights is None and compiled_sums.can_sum(batch, "auto"):
            sums = compiled_sums.column_sums(batch)
        else:
            sums = reduce(add, _over_blocks(backend, of_block, batch))
        if not sums.finite(np):
            raise inputs.explain_sums(batch)
    sums = replace(sums, input_roundoff=roundoff(batch.stored_dtype))
    return ColumnSums(sums, Columns.of(batch), backend.name)


def _product(
    device: str, sums: Sums, shift: Floats, vectors: Floats, batch: Matrix
) -> tuple[int, Floats]:
    if _stays_sparse(batch, device):
        pieces = list(_pieces(batch, shift))
        return batch.shape[0], _sparse_product(pieces, sums, shift, vectors)
    backend, n = dispatch.for_fitting(device, batch, 0), batch.shape[0]
    if backend is CPU and products.suits_dense(vectors):
        rest, own = (sums.anchor - sums.mean) + sums.offset, sparse.host_weights(batch.weights, n)
        return n, products.of_dense(batch, own, sums.mean, rest, vectors)
    with backend.scope(batch):
        anchor, offset, across = map(backend.to_device, (sums.anchor, sums.offset, vectors))

        def of_block(block: Any, own: Any) -> Any:
            block -= anchor
            block -= offset
            return ((across @ block.T) * own) @ block

        total = sum(_over_blocks(backend, of_block, batch))
        return n, backend.to_host(total)


def _over_blocks(
    backend: Backend, of_block: Callable[[Any, Any], Result], batch: Matrix
) -> Iterator[Result]:
    """`of_block` is given a float64 copy, and its weights."""
    n, d = batch.shape
    spans = list(slices(n, max(MIN_BLOCK_ROWS, BLOCK_VALUES // d)))
    all_weights = backend.to_device(sparse.host_weights(batch.weights, n))

    def of_span(span: slice) -> Result:
        return of_block(backend.widen(backend.fetch(batch, span), FLOAT64), all_weights[span])

    workers = threads.available(batch) if backend is CPU else 1
    return threads.ordered(of_span, spans, min(workers, len(spans)))


def _pieces(batch: Matrix, shift: Floats) -> Iterable[sparse.Piece]:
    return sparse.pieces(batch, sparse.host_weights(batch.weights, batch.shape[0]), shift)


def _sparse_product(
    pieces: list[sparse.Piece], sums: Sums, shift: Floats, vectors: Floats
) -> Floats:
    return products.of_sparse(pieces, (sums.anchor - shift) + sums.offset, vectors)
