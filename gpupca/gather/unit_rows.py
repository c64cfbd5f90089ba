"""Rows scaled to length 1, for the cosine metric."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend, Step
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import Array, DType, HostArray, result_dtype
from gpupca.base.ranges import first_true, slices
from gpupca.gather.moments import Moments
from gpupca.inputs import ALL, Columns, Matrix
from gpupca.inputs.faults import SEARCH_VALUES
from gpupca.inputs.matrix import ChangedWhenRead

BLOCK_VALUES = 1 << 24
LEAST_SQUARED_LENGTH = 1e-30  # below it, float32 squares have lost digits


def squared_lengths(backend: Backend, block: Array) -> Array:
    """NaN for a row too short to have a direction."""
    squares = backend.squared_lengths(block)
    least = LEAST_SQUARED_LENGTH if block.dtype.itemsize == 4 else 1e-290
    return backend.xp.where(squares >= least, squares, np.nan)


class _Normalising(RowMap):
    def step(self, backend: Backend, source: DType) -> Step:
        dtype = result_dtype(source)

        def normalise(block: Array, into: Array) -> Array:
            block = block if block.dtype == dtype else backend.widen(block, dtype)
            squares = squared_lengths(backend, block)
            backend.xp.multiply(block, (1 / backend.xp.sqrt(squares))[:, None], out=into)
            return squares

        return normalise

    def find_fault(self, rows: Matrix) -> ValueError | None:
        return find_fault(rows)


def unit_rows(rows: Matrix) -> Matrix:
    """A normalised copy, made where the rows are."""
    device = "cpu" if rows.gpu is None else "auto"
    unit = _Normalising(Columns.of(rows), rows.shape[1], "the codec", device).of_batch(rows)
    return unit.labelled_as(rows)


class _ScaledWhenRead(ChangedWhenRead):
    @np.errstate(all="ignore")
    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        block = self._rows.host(rows)
        block = block if block.dtype == self.dtype else CPU.widen(block, self.dtype)
        squares = squared_lengths(CPU, block)
        if not np.isfinite(squares).all():  # an earlier row, on another thread, may be bad too
            raise find_fault(self._rows) or ValueError("the rows changed while they were read")
        # Most embeddings have length 1 already, as nearly as scaling them would make it.
        if (np.abs(squares - 1) <= 4 * np.finfo(self.dtype).eps).all():
            return block[:, columns]
        return np.asarray(block[:, columns] * (1 / np.sqrt(squares))[:, None])

    def pick(self, numbers: Array) -> Array:
        try:
            return _ScaledWhenRead(Matrix(self._rows.pick(numbers))).host(slice(len(numbers)))
        except ValueError as error:
            raise find_fault(self._rows) or error from None


def unit_batches(X: Any) -> Iterator[Matrix]:
    for batch in inputs.batches(X):
        if batch.gpu is None:
            yield _ScaledWhenRead(batch)
            continue
        for rows in slices(batch.shape[0], BLOCK_VALUES // max(batch.shape[1], 1)):
            yield unit_rows(batch.section(rows))


class UnitRows(inputs.Source):
    def __init__(self, source: inputs.Source | Matrix) -> None:
        self._source = source

    @property
    def shape(self) -> tuple[int | None, int]:
        return self._source.shape[0], self._source.shape[1]

    def batches(self) -> Iterator[Matrix]:
        return unit_batches(self._source)


def normalised(X: Any) -> UnitRows | Iterator[Matrix]:
    rows = inputs.as_rows(X)
    return UnitRows(rows) if isinstance(rows, inputs.Source | Matrix) else unit_batches(rows)


def find_fault(rows: Matrix) -> ValueError | None:
    """As `inputs.find_fault`, and also a row whose direction cannot be found."""
    dtype = result_dtype(rows.dtype)
    for span in slices(rows.shape[0], SEARCH_VALUES // rows.shape[1]):
        with np.errstate(all="ignore"):
            block = rows.host(span).astype(dtype)
            usable = np.isfinite(squared_lengths(CPU, block))
        if (index := first_true(~usable)) is not None:
            row = inputs.name_row(rows, at := span.start + index)
            if fault := inputs.find_fault(rows.section(slice(at, at + 1))):
                return fault
            if block[index].any():
                return ValueError(f"the length of {row} is beyond {dtype}; rescale the rows")
            return ValueError(f"{row} is all zeros, so has no cosine; drop it, or use ip or l2")
    return None


def mean_square(moments: Moments) -> float:
    return float(moments.covariance().trace() + moments.mean @ moments.mean)


def are_unit(moments: Moments) -> bool:
    return abs(mean_square(moments) - 1) <= 2e-3
