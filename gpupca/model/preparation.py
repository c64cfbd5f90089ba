"""What a model does to each row before anything else: fill its gaps, then scale it to length 1."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends.protocol import Backend, Step
from gpupca.backends.row_map import RowMap, scale_to_length_one
from gpupca.base.dtypes import Array, DType, result_dtype
from gpupca.gather import missing, unit_rows
from gpupca.inputs import Matrix, as_rows, is_source
from gpupca.inputs.kinds import is_scipy_sparse
from gpupca.inputs.spool import repeatable


@dataclass(frozen=True, eq=False)
class Preparation:
    fill: missing.Fill | None = None
    normalize: bool = False

    def __bool__(self) -> bool:
        return self.normalize or self.fill is not None

    def of_rows(self, X: Any) -> Any:
        """To fit on."""
        X = missing.Filled(X, self.fill.means) if self.fill else X
        return unit_rows.normalised(X) if self.normalize else X

    def before(self, row_map: RowMap) -> RowMap:
        return _Prepared(self, row_map) if self else row_map


@contextmanager
def prepared(rows: Any, fills: bool, normalize: bool) -> Iterator[tuple[Any, Preparation]]:
    """The means take a pass of their own, so a stream that cannot repeat is copied to disk."""
    if not fills:
        yield (found := Preparation(None, normalize)).of_rows(rows), found
        return
    with repeatable(_with_gaps(rows)) as again:
        yield (found := Preparation(missing.find_fill(again), normalize)).of_rows(again), found


def _with_gaps(X: Any) -> Any:
    return as_rows(X).with_gaps() if is_source(X) else X


class _Prepared(RowMap):
    def __init__(self, preparation: Preparation, then: RowMap) -> None:
        super().__init__(then.columns, then.width, then.owner, then.device)
        self._gaps, self._normalize, self._then = preparation.fill, preparation.normalize, then
        self.takes_sparse = then.takes_sparse

    def result_dtype(self, source: DType) -> DType:
        return self._then.result_dtype(source)

    def step_dtype(self, source: DType) -> DType:
        return self._then.step_dtype(source)

    def products(self, rows: int) -> int:
        return self._then.products(rows)

    def find_fault(self, rows: Matrix) -> ValueError | None:
        rows = missing.filled_on_host(rows, self._gaps.means) if self._gaps else rows
        return self._then.find_fault(rows)

    def __call__(self, X: Any, out: Any = None) -> Any:
        return super().__call__(_with_gaps(X) if self._gaps else X, out)

    def of_batches(self, X: Any, see: Callable[[Matrix], None] | None = None) -> Iterator[Matrix]:
        return super().of_batches(_with_gaps(X) if self._gaps else X, see)

    def step(self, backend: Backend, source: DType) -> Step:
        dtype = result_dtype(source)
        then = self._then.step(backend, dtype)
        fill = self._gaps and missing.filling(backend, self._gaps.means, dtype)

        def step(block: Array, into: Array) -> Array:
            if is_scipy_sparse(block):
                return then(self._of_sparse(block), into)
            block = fill(block) if fill else backend.widen(block, dtype)
            return then(scale_to_length_one(backend, block) if self._normalize else block, into)

        return step

    def _of_sparse(self, block: Any) -> Any:
        block = missing.filled_sparse(block, self._gaps.means) if self._gaps else block
        if not self._normalize:
            return block
        block = block.astype(np.float64)
        block.sum_duplicates()
        lengths = np.sqrt(np.asarray(block.multiply(block).sum(axis=1)).ravel())
        block.data /= (lengths + (lengths == 0)).repeat(np.diff(block.indptr))
        return block
