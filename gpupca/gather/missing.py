"""Missing cells: each column's mean without them, and rows that have it in their place."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu import threads
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend, Step
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import Array, DType, Floats, HostArray, is_float, result_dtype
from gpupca.base.ranges import first_true, slices
from gpupca.inputs import ALL, Columns, Matrix, Source
from gpupca.inputs.matrix import ChangedWhenRead

BLOCK_VALUES = 1 << 17  # on the CPU, so that a block's copies stay in cache
COPIED_VALUES = 1 << 24


class Fill(NamedTuple):
    means: Floats  # (d,)
    cells: int  # that were missing in the fit


def find_fill(X: Any) -> Fill:
    """One pass. A column whose values are all alike gets exactly that value."""
    columns, rows, counts, means = None, 0, np.zeros(1), np.zeros(1)
    for batch in inputs.batches(X):
        own = Columns.of(batch)
        columns = columns.join(own, "PCA", batch.source) if columns else own
        rows += batch.shape[0]
        for more, mean in _present(batch):
            if not np.isfinite(mean).all():
                raise inputs.explain_sums(filled_on_host(batch, np.zeros(own.width)), None)
            counts = counts + more
            means = means + (mean - means) * (more / counts.clip(1))
    if not (columns and rows):
        raise ValueError("there are no rows (0 samples); at least one is needed")
    if (empty := first_true(counts == 0)) is not None:
        name = repr(columns.names[empty]) if columns.names else f"{empty:,}"
        raise ValueError(f"column {name} has no value at all, so no mean to fill it with; drop it")
    return Fill(means, int((rows - counts).sum()))


def _present(batch: Matrix) -> Iterator[tuple[HostArray, Floats]]:
    """For each block: how many values each column has, and their mean."""
    n, d = batch.shape
    if batch.is_sparse:
        is_gap, columns = np.isnan(batch.data.data), batch.data.indices
        counts = n - np.bincount(columns, is_gap, d)
        yield counts, np.bincount(columns, np.where(is_gap, 0, batch.data.data), d) / counts.clip(1)
        return
    backend = CPU if batch.gpu is None else dispatch.for_applying("auto", batch, 0)
    xp, dtype = backend.xp, result_dtype(batch.dtype)

    def of_span(span: slice) -> tuple[Floats, Floats]:
        block = backend.widen(backend.fetch(batch, span), np.dtype(np.float64))
        is_present = block == block
        largest = xp.max(xp.fmax(block, float(np.finfo(dtype).min)), axis=0)
        gaps = xp.fmin(block - largest, 0.0)  # which also turns NaN into 0
        counts, totals, top = map(backend.to_host, (is_present.sum(0), gaps.sum(0), largest))
        return counts, np.where(counts > 0, top + totals / counts.clip(1), 0)

    size = max(16, (BLOCK_VALUES if backend is CPU else COPIED_VALUES) // max(d, 1))
    with backend.scope(batch):
        yield from threads.ordered(
            of_span, slices(n, size), threads.available(batch) if backend is CPU else 1
        )


def filling(backend: Backend, means: Floats, dtype: DType) -> Any:
    """A function from a block to its filled copy."""
    own = backend.to_device(means.astype(dtype))

    def fill(block: Array) -> Array:
        block = block if block.dtype == own.dtype else backend.widen(block, dtype)
        return backend.xp.where(block == block, block, own)

    return fill


def filled_sparse(rows: Any, means: Floats) -> Any:
    rows = rows.astype(result_dtype(rows.dtype))
    gaps = np.isnan(rows.data)
    rows.data[gaps] = means[rows.indices[gaps]]
    return rows


def filled_on_host(rows: Matrix, means: Floats) -> Matrix:
    return _FilledWhenRead(rows, means)


class _FilledWhenRead(ChangedWhenRead):
    def __init__(self, rows: Matrix, means: Floats) -> None:
        super().__init__(rows)
        self._fill = filling(CPU, means, self.dtype)

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        return np.asarray(self._fill(self._rows.host(rows))[:, columns])


class _Filling(RowMap):
    def __init__(self, rows: Matrix, means: Floats) -> None:
        super().__init__(Columns.of(rows), len(means), "PCA", "auto")
        self._means = means

    def step(self, backend: Backend, source: DType) -> Step:
        fill = filling(backend, self._means, result_dtype(source))

        def step(block: Array, into: Array) -> Array:
            into[...] = fill(block)
            return into

        return step


class Filled(Source):
    def __init__(self, rows: Any, means: Floats) -> None:
        self._rows, self._means = rows, means

    @property
    def shape(self) -> tuple[int | None, int]:
        return inputs.rows_in(self._rows), len(self._means)

    @property
    def is_sparse(self) -> bool:
        return bool(getattr(self._rows, "is_sparse", False))

    def batches(self) -> Iterator[Matrix]:
        for batch in inputs.batches(self._rows):
            n, d = batch.shape
            if not is_float(batch.dtype):
                yield batch
            elif batch.is_sparse:
                for span in slices(n, COPIED_VALUES * n // (batch.data.nnz + 1)):
                    part = batch.section(span)
                    yield inputs.adapt(filled_sparse(part.data, self._means)).labelled_as(part)
            elif batch.gpu is None:
                yield filled_on_host(batch, self._means)
            else:
                for part in map(batch.section, slices(n, COPIED_VALUES // d)):
                    yield _Filling(part, self._means).of_batch(part).labelled_as(part)
