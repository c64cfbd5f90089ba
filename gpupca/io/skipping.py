"""Going on past bad rows, and saying where they were."""

from collections.abc import Iterator

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.inputs import Matrix, Source, adapt

MOST_NAMED = 10


class GoodRows(Source):
    """A source without its rows of NaN or infinity; and if `needs_length`, those of all zeros."""

    def __init__(self, source: Source, needs_length: bool) -> None:
        self._source, self._needs_length = source, needs_length
        self._counts: dict[str | None, int] = {}  # of the last pass, by file
        self._first: dict[str | None, list[int]] = {}

    @property
    def shape(self) -> tuple[None, int]:
        return None, self._source.shape[1]

    @property
    def is_sparse(self) -> bool:
        return self._source.is_sparse

    def batches(self) -> Iterator[Matrix]:
        self._counts, self._first = {}, {}
        for batch in self._source.batches():
            is_good = self._are_good(batch)
            if not is_good.all():
                bad = batch.first_row + np.flatnonzero(~is_good)
                self._counts[batch.source] = self._counts.get(batch.source, 0) + len(bad)
                first = self._first.setdefault(batch.source, [])
                first += bad[: MOST_NAMED - len(first)].tolist()
                rest = adapt(batch.data[is_good])
                rest.names, rest.source, rest.first_row = batch.names, batch.source, batch.first_row
                batch = rest
            if batch.shape[0]:
                yield batch

    def report(self) -> list[str]:
        lines = [f"skipped {sum(self._counts.values()):,} bad row(s)"]
        for source, count in self._counts.items():
            more = f" and {count - MOST_NAMED:,} more" if count > MOST_NAMED else ""
            lines.append(f"{source}: skipped row {', '.join(map(str, self._first[source]))}{more}")
        return lines

    @np.errstate(invalid="ignore")
    def _are_good(self, batch: Matrix) -> HostArray:
        data = batch.data
        if batch.is_dense:
            is_good = np.isfinite(data).all(axis=1)
            return np.asarray(is_good & (data != 0).any(axis=1) if self._needs_length else is_good)
        rows, n = np.repeat(np.arange(data.shape[0]), np.diff(data.indptr)), data.shape[0]
        is_good = np.bincount(rows[~np.isfinite(data.data)], minlength=n) == 0
        return np.asarray(
            is_good & (np.bincount(rows[data.data != 0], minlength=n) >= self._needs_length)
        )
