"""A stream of rows: its batches, and what else it can do."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.ranges import slices
from gpupca.inputs.matrix import Matrix

Result = TypeVar("Result")
Change: TypeAlias = Callable[[Iterator[Matrix]], Iterator[Matrix]]  # called anew for each pass
Picked: TypeAlias = Iterator[tuple[HostArray, HostArray]]  # NumPy blocks, each after its numbers

DENSE_VALUES = 1 << 22


class Kept(NamedTuple):
    """Columns that travel with the rows: their Arrow schema, and a pass over them."""

    schema: Any
    read: Callable[[], Iterator[Any]]


class Needs(NamedTuple):
    """What a job can take. Files are read accordingly."""

    features: tuple[str, ...] | None = None  # these columns, in this order
    fills: bool = False  # a missing cell is NaN, and no fault
    needs_length: bool = False  # a row of zeros is a bad one


@dataclass(frozen=True, eq=False)
class Rows:
    batches: Callable[[], Iterator[Matrix]]
    shape: tuple[int | None, int] = None, 0  # as far as it is known without reading
    is_sparse: bool = False  # whether its batches mostly are
    is_steady: bool = True  # whether each pass is sure to give the same rows, unlike a loader's
    is_once: bool = False  # whether there is only one pass
    kept: Kept | None = None
    # Each of the rest is None unless it does better than the method that calls it.
    pick: Callable[[HostArray], Picked] | None = None
    reopen: Callable[[Needs], "Rows"] | None = None
    on_workers: Callable[[Callable[["Rows"], Any], Callable[..., Any]], Any] | None = None

    @classmethod
    def of(cls, batch: Matrix) -> "Rows":
        return cls(lambda: iter([batch]), (batch.shape[0], batch.shape[1]), batch.is_sparse)

    def map(self, change: Change) -> "Rows":
        """It must give as many rows and columns, and be picklable if they are on a cluster."""
        reopen, on_workers = self.reopen, self.on_workers
        return replace(
            self,
            batches=lambda: change(self.batches()),
            pick=None,
            reopen=reopen and (lambda needs: reopen(needs).map(change)),
            on_workers=on_workers
            and (lambda job, join: on_workers(partial(_changed_first, change, job), join)),
        )

    def suited(self, needs: Needs) -> "Rows":
        return self.reopen(needs) if self.reopen and any(needs) else self

    def reduce(self, job: Callable[["Rows"], Result], join: Callable[..., Result]) -> Result:
        """`job(self)`; or on a cluster, its results for the parts, joined in a fixed order."""
        return self.on_workers(job, join) if self.on_workers else job(self)

    def picked(self, numbers: HostArray) -> Picked:
        """The rows of these rising numbers."""
        return self.pick(numbers) if self.pick else picked_from(self.batches(), numbers)

    def counted(self) -> "Rows":
        """With all of its shape, for which it may have to be read."""
        if self.shape[0] is not None:
            return self
        shapes = [batch.shape for batch in self.batches()]
        width = self.shape[1] or (shapes[0][1] if shapes else 0)
        return replace(self, shape=(sum(shape[0] for shape in shapes), width))

    def dense_batches(self) -> Iterator[Matrix]:
        """As NumPy arrays, of bounded size if they have to be built."""
        for batch in self.batches():
            n, d = batch.shape
            for span in slices(n, n if batch.is_dense else DENSE_VALUES // d):
                yield Matrix(batch.host(span)).labelled_as(batch, span)


def picked_from(batches: Iterable[Matrix], numbers: HostArray) -> Picked:
    first = 0
    for batch in batches:
        start, stop = np.searchsorted(numbers, [first, first + batch.shape[0]])
        for span in slices(stop, DENSE_VALUES // max(batch.shape[1], 1), start):
            yield numbers[span], batch.pick(numbers[span] - first)
        if stop == len(numbers):
            return
        first += batch.shape[0]


def _changed_first(change: Change, job: Callable[[Rows], Result], part: Rows) -> Result:
    return job(part.map(change))
