"""A stream, copied to a temporary file so that it can be read again, or by columns."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from gpupca.base.dtypes import DType, HostArray, result_dtype
from gpupca.inputs.columns import Columns
from gpupca.inputs.matrix import ALL, Matrix
from gpupca.inputs.rows import Rows
from gpupca.inputs.streams import numbered


@contextmanager
def repeatable(rows: Matrix | Rows) -> Iterator[Matrix | Rows]:
    if isinstance(rows, Matrix) or rows.is_steady:
        yield rows
        return
    with tempfile.TemporaryFile() as file:
        spool = Spool(rows.dense_batches(), file)
        yield Rows(spool.batches, (spool.shape[0], spool.shape[1]))


class Spool(Matrix):
    """NumPy batches, of any dtypes, one after another in a file."""

    def __init__(self, batches: Iterator[Matrix], file: IO[bytes]) -> None:
        self._file, columns, weights = file, None, []
        self._parts: list[tuple[int, int, DType]] = []  # each batch's place, rows and dtype
        for batch in batches:
            columns = (columns or Columns.of(batch)).join(Columns.of(batch), "PCA", batch.source)
            self._parts.append((file.tell(), batch.shape[0], batch.dtype))
            file.write(np.ascontiguousarray(batch.data).view(np.uint8).data)
            weights += [np.array(batch.weights.host(ALL), np.float64)] if batch.weights else []
        d, self.names = (columns.width, columns.names) if columns else (0, None)
        self.shape, dtypes = (sum(n for _, n, _ in self._parts), d), {p[2] for p in self._parts}
        self.dtype = (
            dtypes.pop() if len(dtypes) == 1 else np.result_type("f4", *map(result_dtype, dtypes))
        )
        self.weights = Matrix(np.concatenate(weights)) if weights else None

    def batches(self) -> Iterator[Matrix]:
        d = self.shape[1]
        blocks = (self._read(at, n * d, dtype).reshape(n, d) for at, n, dtype in self._parts)
        for batch in numbered(blocks, self.names):
            yield batch.labelled_as(self, slice(batch.first_row, batch.first_row + batch.shape[0]))

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        d = self.shape[1]
        first, stop, _ = columns.indices(d)
        starts = [(at + row * d * t.itemsize, t) for at, n, t in self._parts for row in range(n)]
        starts = [starts[row] for row in np.arange(len(starts))[rows]]
        block = np.empty((len(starts), stop - first), self.dtype)
        for line, (start, dtype) in zip(block, starts, strict=True):
            line[:] = self._read(start + first * dtype.itemsize, len(line), dtype)
        return block

    def _read(self, at: int, count: int, dtype: DType) -> HostArray:
        self._file.seek(at)
        return np.frombuffer(self._file.read(count * dtype.itemsize), dtype)
