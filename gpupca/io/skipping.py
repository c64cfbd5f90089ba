"""Going on past bad rows, and saying where they were."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.inputs import Kept, Matrix, Rows, adapt
from gpupca.io.kept import in_step
from gpupca.io.readers.arrow_types import taken
from gpupca.io.readers.choice import Request


class Skipped:
    """The rows that the last pass left out."""

    def __init__(self) -> None:
        self.by_file: dict[str, list[int]] = {}
        self.is_whole = False  # whether that pass has ended
        self._masks: list[tuple[int, HostArray]] = []  # each batch's size, and its bad rows

    def from_rows(self, rows: Rows, request: Request) -> Rows:
        """Those without NaN or infinity. Their kept columns go as far as the last pass has."""
        kept = rows.kept and Kept(rows.kept.schema, partial(self._kept, rows.kept))
        good = rows.map(partial(self._good_batches, request))
        return replace(good, shape=(None, rows.shape[1]), kept=kept, reopen=rows.reopen)

    def _good_batches(self, request: Request, batches: Iterator[Matrix]) -> Iterator[Matrix]:
        by_file: dict[str, list[int]] = {}
        masks: list[tuple[int, HostArray]] = []
        self.by_file, self._masks, self.is_whole = by_file, masks, False
        for batch in batches:
            bad = np.flatnonzero(~(is_good := _are_good(batch, request)))
            masks.append((len(is_good), bad))
            if len(bad):
                by_file.setdefault(str(batch.source), []).extend((batch.first_row + bad).tolist())
                batch = adapt(batch.data[is_good]).labelled_as(batch)
            if batch.shape[0]:
                yield batch
        self.by_file, self._masks, self.is_whole = by_file, masks, True

    def _kept(self, columns: Kept) -> Iterator[Any]:
        take = in_step(columns)
        for count, bad in self._masks:
            yield from taken(take(count), np.delete(np.arange(count), bad)).to_batches()


@np.errstate(invalid="ignore")
def _are_good(batch: Matrix, request: Request) -> HostArray:
    data, is_usable = batch.data, (lambda v: ~np.isinf(v)) if request.fills else np.isfinite
    if batch.is_dense:
        is_good = is_usable(data).all(axis=1)
        return np.asarray(is_good & (data != 0).any(axis=1) if request.needs_length else is_good)
    rows, n = np.repeat(np.arange(data.shape[0]), np.diff(data.indptr)), data.shape[0]
    is_good = np.bincount(rows[~is_usable(data.data)], minlength=n) == 0
    lengths = np.bincount(rows[data.data != 0], minlength=n)
    return np.asarray(is_good & (lengths >= request.needs_length))
