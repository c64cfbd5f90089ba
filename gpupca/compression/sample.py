"""An even sample of a stream's rows, kept during its one pass."""

import numpy as np

from gpupca.base.dtypes import Floats, HostArray, result_dtype
from gpupca.base.ranges import slices
from gpupca.inputs import Matrix, Rows

OUTLIER_DISTANCE = 30  # times the usual distance from the middle
BLOCK_VALUES = 1 << 22


class Sample:
    """Vitter's reservoir. Which rows it holds does not depend on how they were batched."""

    def __init__(self, most_rows: int, most_bytes: int) -> None:
        self._most_rows, self._most_bytes = most_rows, most_bytes
        self._random, self._rows, self._seen = np.random.default_rng(0), np.empty((0, 0)), 0

    def add(self, batch: Matrix) -> None:
        (n, d), dtype = batch.shape, result_dtype(batch.dtype)
        if not self._seen:  # pages that are never written cost nothing
            size = max(2, min(self._most_rows, self._most_bytes // (dtype.itemsize * max(d, 1))))
            self._rows = np.empty((size, d), dtype)
        if d != self._rows.shape[1] or not d:  # which gathering refuses
            return
        if dtype.itemsize > self._rows.itemsize:
            self._rows = self._rows.astype(dtype)
        numbers, size = self._seen + np.arange(n), len(self._rows)
        drawn = (self._random.random(n) * (numbers + 1)).astype(np.int64)
        slots, self._seen = np.where(numbers < size, numbers, drawn), self._seen + n
        latest = np.unique(slots[slots < size][::-1], return_index=True)[1]
        wanted = np.sort(np.flatnonzero(slots < size)[::-1][latest])
        for own, block in Rows.of(batch).picked(wanted):
            self._rows[slots[own]] = block

    def shuffled(self) -> HostArray:
        rows = self._rows[: self._seen]
        self._random.shuffle(rows.view(f"V{rows.strides[0]}").ravel())
        return rows


def without_outliers(rows: HostArray) -> tuple[HostArray, float]:
    """Shuffled rows without those far beyond the rest; and the total variance that is left."""
    middle = np.median(rows[:255], axis=0).astype(np.float64)
    gaps = (rows[span] - middle for span in slices(len(rows), BLOCK_VALUES // rows.shape[1]))
    squares: Floats = np.concatenate([np.vecdot(gap, gap) for gap in gaps])
    is_inlier = squares <= OUTLIER_DISTANCE**2 * (np.quantile(squares, 0.75) or np.inf)
    return rows if is_inlier.all() else rows[is_inlier], float(squares[is_inlier].mean())
