"""Going on past bad rows, and saying where they were."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.inputs import Matrix, Source, adapt
from gpupca.io.kept import in_step
from gpupca.io.readers.arrow_types import taken
from gpupca.io.readers.shard import Kept

MOST_NAMED = 10


class GoodRows(Source):
    """A source without its rows of NaN or infinity; and if `needs_length`, those of all zeros."""

    def __init__(self, source: Source, needs_length: bool, fills: bool) -> None:
        """If it `fills`, NaN is no fault."""
        self._source, self._needs_length, self._fills = source, needs_length, fills
        self._masks: list[tuple[int, HostArray]] = []  # each batch's size, and its bad rows
        self._counts: dict[str | None, int] = {}  # of the last pass, by file
        self._first: dict[str | None, list[int]] = {}

    @property
    def shape(self) -> tuple[None, int]:
        return None, self._source.shape[1]

    @property
    def is_sparse(self) -> bool:
        return self._source.is_sparse

    def batches(self) -> Iterator[Matrix]:
        self._counts, self._first, self._masks = {}, {}, []
        for batch in self._source.batches():
            is_good = self._are_good(batch)
            self._masks.append((len(is_good), np.flatnonzero(~is_good)))
            if not is_good.all():
                bad = batch.first_row + np.flatnonzero(~is_good)
                self._counts[batch.source] = self._counts.get(batch.source, 0) + len(bad)
                first = self._first.setdefault(batch.source, [])
                first += bad[: MOST_NAMED - len(first)].tolist()
                batch = adapt(batch.data[is_good]).labelled_as(batch)
            if batch.shape[0]:
                yield batch

    def kept(self, columns: Kept | None) -> Kept | None:
        """Of the good rows. They can be read as far as the last pass has gone."""
        if columns is None:
            return None

        def read() -> Iterator[Any]:
            take = in_step(columns)
            for count, bad in self._masks:
                yield from taken(take(count), np.delete(np.arange(count), bad)).to_batches()

        return Kept(columns.schema, read)

    def report(self) -> list[str]:
        lines = [f"skipped {sum(self._counts.values()):,} bad row(s)"]
        for source, count in self._counts.items():
            more = f" and {count - MOST_NAMED:,} more" if count > MOST_NAMED else ""
            lines.append(f"{source}: skipped row {', '.join(map(str, self._first[source]))}{more}")
        return lines

    @np.errstate(invalid="ignore")
    def _are_good(self, batch: Matrix) -> HostArray:
        data, is_usable = batch.data, (lambda v: ~np.isinf(v)) if self._fills else np.isfinite
        if batch.is_dense:
            is_good = is_usable(data).all(axis=1)
            return np.asarray(is_good & (data != 0).any(axis=1) if self._needs_length else is_good)
        rows, n = np.repeat(np.arange(data.shape[0]), np.diff(data.indptr)), data.shape[0]
        is_good = np.bincount(rows[~is_usable(data.data)], minlength=n) == 0
        return np.asarray(
            is_good & (np.bincount(rows[data.data != 0], minlength=n) >= self._needs_length)
        )
