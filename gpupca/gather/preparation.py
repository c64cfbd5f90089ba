"""What is done to each row before anything else: fill its gaps, then scale it to length 1."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend, Step
from gpupca.backends.row_map import RowMap, scale_to_length_one
from gpupca.base.dtypes import Array, DType, is_float, result_dtype
from gpupca.base.ranges import first_true, slices
from gpupca.gather.missing import COPIED_VALUES, Fill, find_fill
from gpupca.inputs import Columns, Matrix, Needs, Rows
from gpupca.inputs.faults import SEARCH_VALUES
from gpupca.inputs.kinds import is_scipy_sparse
from gpupca.inputs.matrix import ChangedWhenRead
from gpupca.inputs.spool import repeatable

LEAST_SQUARED_LENGTH = 1e-30  # below it, float32 squares have lost digits


@dataclass(frozen=True, eq=False)
class Preparation:
    """A row without a direction is refused by a fit, and stays zeros in a map."""

    fill: Fill | None = None
    normalize: bool = False
    if_zeros: str = "cannot be normalized; drop it, or leave out normalize"

    def __bool__(self) -> bool:
        return self.normalize or self.fill is not None

    def of_rows(self, X: Any) -> Matrix | Rows:
        """To fit on. Sparse rows stay sparse, and all stay on their device or their workers."""
        rows = inputs.as_input(X)
        if not self:
            return rows
        if isinstance(rows, Matrix) and rows.is_sparse:
            return self.of_batch(rows)
        needs = Needs(None, self.fill is not None, self.normalize)
        return inputs.as_rows(rows).suited(needs).map(self._of_batches)

    def of_batch(self, rows: Matrix) -> Matrix:
        if not (self.normalize or is_float(rows.dtype)):
            return rows
        if rows.gpu is not None:
            prepare = _Prepared(self, _Copy(Columns.of(rows), rows.shape[1], "", "auto"), True)
            return prepare.of_batch(rows).labelled_as(rows)
        if rows.is_sparse:
            prepared, are_good = self._of_sparse(rows.data)
            self._check(are_good, rows)
            return inputs.adapt(prepared).labelled_as(rows)
        change = self.step(CPU, result_dtype(rows.dtype), True)

        @np.errstate(all="ignore")
        def checked(block: Array) -> Array:
            block = change(block)
            self._check(not self.normalize or np.isfinite(block[:, :1]).all(), rows)
            return block

        return ChangedWhenRead(rows, checked)

    def before(self, row_map: RowMap) -> RowMap:
        return _Prepared(self, row_map, False) if self else row_map

    def step(self, backend: Backend, dtype: DType, is_strict: bool) -> Callable[[Array], Array]:
        """It leaves its block as it was. If `is_strict`, a row without a direction becomes NaN."""
        means = self.fill and backend.to_device(self.fill.means.astype(dtype))

        def prepare(block: Array) -> Array:
            if is_scipy_sparse(block):
                return self._of_sparse(block)[0]
            if block.dtype != dtype or not (is_strict or self.fill):
                block = backend.widen(block, dtype)
            if self.fill:
                block = backend.xp.where(block == block, block, means)
            if not self.normalize:
                return block
            return directions(backend, block) if is_strict else scale_to_length_one(backend, block)

        return prepare

    def filled(self, rows: Matrix) -> Matrix:
        """On the host, to look for a fault in."""
        fill = Preparation(self.fill).step(CPU, result_dtype(rows.dtype), True)
        return ChangedWhenRead(rows, fill) if self.fill else rows

    @np.errstate(all="ignore")
    def find_fault(self, rows: Matrix) -> ValueError | None:
        """The first row that a fit would refuse."""
        rows, dtype = self.filled(rows), result_dtype(rows.dtype)
        if not self.normalize:
            return inputs.find_fault(rows)
        for span in slices(rows.shape[0], SEARCH_VALUES // rows.shape[1]):
            block = rows.host(span).astype(dtype)
            if (index := first_true(~np.isfinite(squared_lengths(CPU, block)))) is not None:
                row = inputs.name_row(rows, at := span.start + index)
                if fault := inputs.find_fault(rows.section(slice(at, at + 1))):
                    return fault
                if block[index].any():
                    return ValueError(f"the length of {row} is beyond {dtype}; rescale the rows")
                return ValueError(f"{row} is all zeros, so {self.if_zeros}")
        return None

    def _check(self, are_good: object, rows: Matrix) -> None:
        if not are_good:  # an earlier row, on another thread, may be bad too
            raise self.find_fault(rows) or ValueError("the rows changed while they were read")

    def _of_batches(self, batches: Iterator[Matrix]) -> Iterator[Matrix]:
        for batch in batches:
            if batch.gpu is None:
                yield self.of_batch(batch)
                continue
            for span in slices(batch.shape[0], COPIED_VALUES // max(batch.shape[1], 1)):
                yield self.of_batch(batch.section(span))

    @np.errstate(all="ignore")
    def _of_sparse(self, rows: Any) -> tuple[Any, bool]:
        """A copy of SciPy's CSR, and whether each row had a direction."""
        rows = rows.astype(result_dtype(rows.dtype))
        rows.sum_duplicates()
        if self.fill:
            gaps = np.isnan(rows.data)
            rows.data[gaps] = self.fill.means[rows.indices[gaps]]
        if not self.normalize:
            return rows, True
        counts = np.diff(rows.indptr)
        starts = rows.indptr[:-1][counts > 0]
        lengths = np.sqrt(np.add.reduceat(np.square(rows.data, dtype=np.float64), starts))
        if not (
            (lengths > 1e-140) & (lengths < 1e140)
        ).all():  # this is slower, but cannot overflow
            lengths = np.hypot.reduceat(abs(rows.data), starts, dtype=np.float64)
        rows.data /= (lengths + (lengths == 0)).repeat(counts[counts > 0])
        return rows, bool(counts.all() and lengths.all() and np.isfinite(lengths).all())


COSINE = Preparation(None, True, "has no cosine; drop it, or use ip or l2")


def for_metric(metric: str) -> Preparation:
    return COSINE if metric == "cosine" else Preparation()


@contextmanager
def prepared(
    rows: Matrix | Rows, fills: bool, normalize: bool
) -> Iterator[tuple[Matrix | Rows, Preparation]]:
    """The means take a pass of their own, so a stream that cannot repeat is copied to disk."""
    if not fills:
        yield (found := Preparation(None, normalize)).of_rows(rows), found
        return
    rows = rows.suited(Needs(None, True, normalize)) if isinstance(rows, Rows) else rows
    with repeatable(rows) as again:
        yield (found := Preparation(find_fill(again), normalize)).of_rows(again), found


def squared_lengths(backend: Backend, block: Array) -> Array:
    """NaN for a row too short to have a direction."""
    squares = backend.squared_lengths(block)
    least = LEAST_SQUARED_LENGTH if block.dtype.itemsize == 4 else 1e-290
    return backend.xp.where(squares >= least, squares, np.nan)


def directions(backend: Backend, block: Array) -> Array:
    """All NaN for a row whose length is beyond its dtype."""
    squares = squared_lengths(backend, block)
    # Most embeddings have length 1 already, as nearly as scaling them would make it.
    if backend is CPU and (np.abs(squares - 1) <= 4 * np.finfo(block.dtype).eps).all():
        return block
    return block * (backend.xp.sqrt(squares) / squares)[:, None]


class _Copy(RowMap):
    def step(self, backend: Backend, source: DType) -> Step:
        def copy(block: Array, into: Array) -> Array:
            into[...] = block
            return into

        return copy


class _Prepared(RowMap):
    def __init__(self, preparation: Preparation, then: RowMap, is_strict: bool) -> None:
        super().__init__(then.columns, then.width, then.owner, then.device)
        self._preparation, self._then, self._is_strict = preparation, then, is_strict
        self.takes_sparse, self.fills = then.takes_sparse, preparation.fill is not None

    def result_dtype(self, source: DType) -> DType:
        return self._then.result_dtype(source)

    def step_dtype(self, source: DType) -> DType:
        return self._then.step_dtype(source)

    def products(self, rows: int) -> int:
        return self._then.products(rows)

    def find_fault(self, rows: Matrix) -> ValueError | None:
        if self._is_strict:
            return self._preparation.find_fault(rows)
        return self._then.find_fault(self._preparation.filled(rows))

    def step(self, backend: Backend, source: DType) -> Step:
        prepare = self._preparation.step(backend, result_dtype(source), self._is_strict)
        then = self._then.step(backend, result_dtype(source))
        return lambda block, into: then(prepare(block), into)
