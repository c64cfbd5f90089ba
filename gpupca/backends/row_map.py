"""Run a function of each row over any input, and answer in its kind and on its device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Affine, Backend, Step
from gpupca.base.dtypes import Array, DType, Precision, result_dtype, working_dtype
from gpupca.base.ranges import slices
from gpupca.inputs import Columns, Matrix, Needs, Rows, result_like

PIECE_VALUES = 1 << 25
FEW_ROWS = 256


@dataclass(eq=False)
class RowMap(ABC):
    """A function of each row, to `width` values. A subclass gives the arithmetic."""

    columns: Columns
    width: int
    owner: str  # for error messages
    device: str
    _steps: dict[DType, tuple[Step, DType, DType]] = field(default_factory=dict, init=False)
    takes_sparse = False
    fills = needs_length = False  # as in `Needs`

    @abstractmethod
    def step(self, backend: Backend, source: DType) -> Step:
        """What fills a block of `step_dtype` from a block of rows of dtype `source`."""

    def result_dtype(self, source: DType) -> DType:
        return result_dtype(source)

    def step_dtype(self, source: DType) -> DType:
        return self.result_dtype(source)

    def products(self, rows: int) -> int:
        """The multiplications that so many take, by which a device is chosen."""
        return rows * self.columns.width * self.width

    def find_fault(self, rows: Matrix) -> ValueError | None:
        """Why a result was not finite."""
        return inputs.find_fault(rows)

    def __call__(self, X: Any, out: Any = None) -> Any:
        if out is not None:
            self._fill(X, inputs.writable(out, self.width))
            return out
        if not inputs.is_stream(X):
            return self.of_batch(inputs.as_matrix(X)).result()
        return self._joined(list(self.of_batches(X))).result()

    def rows_of(self, X: Any) -> Rows:
        return inputs.as_rows(X).suited(Needs(self.columns.names, self.fills, self.needs_length))

    def of_batches(self, X: Any, see: Callable[[Matrix], None] | None = None) -> Iterator[Matrix]:
        """The results, in pieces of bounded size even if they are far wider than the rows.

        `see` is shown each batch that has been mapped.
        """
        rows = self.rows_of(X)
        for batch in rows.batches():
            for span in slices(batch.shape[0] or 1, PIECE_VALUES // max(self.width, 1)):
                yield self.of_batch(batch.section(span), expected_rows=rows.shape[0] or 0)
            if see:
                see(batch)

    def of_batch(self, rows: Matrix, out: Matrix | None = None, expected_rows: int = 0) -> Matrix:
        n, d = rows.shape
        if d != self.columns.width or rows.names:
            self.columns.join(Columns.of(rows), self.owner, rows.source)
        backend = dispatch.for_applying(self.device, rows, self.products(max(n, expected_rows)))
        with backend.scope(rows):
            step, working, result = self._prepared(backend, rows.dtype, n)
            out = out or result_like(rows, (n, self.width), result)
            if n and self.width and not backend.map(step, rows, out, working, self.takes_sparse):
                too_large = f"the results overflow {out.dtype}; pass a wider dtype or rescale"
                raise self.find_fault(rows) or ValueError(too_large)
        return out

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": {}}  # for a cluster's workers, which make their own

    def _prepared(self, backend: Backend, source: DType, n: int) -> tuple[Step, DType, DType]:
        """Kept for a few rows on the CPU, where making it takes longer than using it."""
        kept = self._steps if backend is CPU and n <= FEW_ROWS else {}
        if source not in kept:
            dtypes = self.step_dtype(source), self.result_dtype(source)
            kept[source] = self.step(backend, source), *dtypes
        return kept[source]

    def _fill(self, X: Any, out: Matrix) -> None:
        done, rows = 0, self.rows_of(X)
        for batch in rows.batches():
            span = slice(done, done + batch.shape[0])
            done = span.stop
            if done > out.shape[0] or (done < out.shape[0] and not inputs.is_stream(X)):
                break
            if batch.shares_memory(out):
                raise ValueError("out overlaps X, which must not be changed; pass another array")
            self.of_batch(batch, out.section(span), rows.shape[0] or 0)
        if done != out.shape[0]:
            raise ValueError(f"out has {out.shape[0]:,} rows, which is not one for each row of X")

    def _joined(self, pieces: list[Matrix]) -> Matrix:
        if not pieces:
            raise ValueError("there are no batches")
        stop = sum(piece.shape[0] for piece in pieces)
        dtype = np.result_type(*{piece.dtype for piece in pieces})
        joined = result_like(pieces[0], (stop, self.width), dtype)
        while pieces:  # freeing each as it is copied
            piece = pieces.pop()
            joined.assign(slice(stop - piece.shape[0], stop), piece)
            stop -= piece.shape[0]
        return joined


class AffineMap(RowMap):
    """Rows to scores, or back. `normalize` scales each result to length 1, unless it is 0."""

    takes_sparse = True

    def __init__(
        self,
        affine: Affine,
        columns: Columns,
        device: str,
        precision: Precision,
        *,
        dtype: DType | None = None,
        normalize: bool = False,
    ) -> None:
        super().__init__(columns, affine.matrix.shape[1], "PCA", device)
        self._affine, self._precision = affine, precision
        self._dtype, self._normalize = dtype, normalize

    def result_dtype(self, source: DType) -> DType:
        return result_dtype(source) if self._dtype is None else self._dtype

    def step_dtype(self, source: DType) -> DType:
        return self._affine.safe_dtype(working_dtype(source, self._precision))

    def step(self, backend: Backend, source: DType) -> Step:
        project = backend.projector(self._affine, self.step_dtype(source))
        if not self._normalize:
            return project
        return lambda block, into: scale_to_length_one(backend, project(block, into))


def scale_to_length_one(backend: Backend, block: Array) -> Array:
    """In place. Zeros stay zeros."""
    xp = backend.xp
    largest = xp.max(abs(block), axis=1, keepdims=True)  # first, so that no square overflows
    block /= largest + (largest == 0)
    block /= xp.sqrt(xp.fmax(backend.squared_lengths(block), 1))[:, None]
    return block
