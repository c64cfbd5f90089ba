"""Missing cells: each column's mean without them."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu import threads
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Floats, HostArray, result_dtype
from gpupca.base.ranges import first_true, slices
from gpupca.gather.passes import reduce_batches
from gpupca.inputs import Columns, Matrix, Rows
from gpupca.inputs.matrix import ChangedWhenRead

BLOCK_VALUES = 1 << 17  # on the CPU, so that a block's copies stay in cache
COPIED_VALUES = 1 << 24  # at a time, on a GPU


class Fill(NamedTuple):
    means: Floats  # (d,)
    cells: int  # that were missing in the fit


class _Present(NamedTuple):
    columns: Columns
    rows: int
    counts: HostArray  # (d,), of the values that are not missing
    means: Floats  # (d,), of those

    @classmethod
    def of(cls, batch: Matrix) -> "_Present":
        columns = Columns.of(batch)
        found = reduce(cls.plus, (cls(columns, 0, *part) for part in _present(batch)))
        if not np.isfinite(found.means).all():
            raise inputs.explain_sums(ChangedWhenRead(batch, lambda b: np.where(b == b, b, 0)))
        return found._replace(rows=batch.shape[0])

    @np.errstate(all="ignore")
    def plus(self, other: "_Present") -> "_Present":
        columns, counts = self.columns.join(other.columns, "PCA"), self.counts + other.counts
        means = self.means + (other.means - self.means) * (other.counts / counts.clip(1))
        return _Present(columns, self.rows + other.rows, counts, means)


def find_fill(X: Matrix | Rows) -> Fill:
    """One pass. A column whose values are all alike gets exactly that value."""
    if (found := reduce_batches(X, _Present.of, _Present.plus)) is None:
        raise ValueError("there are no rows (0 samples); at least one is needed")
    columns, rows, counts, means = found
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
