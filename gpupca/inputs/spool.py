"""A stream that can be read only once, copied to a temporary file so that it can be read again."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from gpupca.base.dtypes import DType
from gpupca.inputs.chunks import is_dask
from gpupca.inputs.matrix import Matrix
from gpupca.inputs.streams import Source, as_rows, dense_batches


@contextmanager
def repeatable(X: Any) -> Iterator[Any]:
    """`X`, if it is sure to give the same rows each time. A shuffling loader does not."""
    rows = as_rows(X)
    if isinstance(rows, Matrix | Source | list | tuple) or is_dask(rows):
        yield rows
        return
    with tempfile.TemporaryFile() as file:
        yield _Spool(rows, file)


class _Spool(Source):
    def __init__(self, stream: Any, file: IO[bytes]) -> None:
        self._file, self._names = file, None
        self._blocks: list[tuple[tuple[int, ...], DType]] = []
        for batch in dense_batches(stream):
            file.write(np.ascontiguousarray(batch.data).view(np.uint8).data)
            self._blocks.append((batch.shape, batch.dtype))
            self._names = self._names or batch.names

    @property
    def shape(self) -> tuple[int, int]:
        width = self._blocks[0][0][1] if self._blocks else 0
        return sum(shape[0] for shape, _ in self._blocks), width

    def batches(self) -> Iterator[Matrix]:
        first = self._file.seek(0)
        for (n, d), dtype in self._blocks:
            values = np.frombuffer(self._file.read(n * d * dtype.itemsize), dtype)
            batch = Matrix(values.reshape(n, d))
            batch.names, batch.first_row, first = self._names, first, first + n
            yield batch
