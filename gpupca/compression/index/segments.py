"""An index's codes in memory: a few runs of rows, each far shorter than the one before."""

from dataclasses import dataclass

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import FLOAT32, Floats, HostArray
from gpupca.compression import search
from gpupca.compression.kernels import segment
from gpupca.compression.kernels.codebook import Codebook
from gpupca.compression.layouts import Clustered, Layout
from gpupca.compression.maps import BYTES
from gpupca.inputs import Matrix, Rows

MOST_ROWS = 2**31 - 1
CALIBRATED_HITS = 10


@dataclass(frozen=True)
class Segments:
    """Prepared for the compiled scan; or plain, where there is none. They never change."""

    layout: Layout
    book: Codebook | None
    runs: tuple[segment.Segment | HostArray, ...] = ()
    ends: tuple[int, ...] = (0,)  # 0, and the row after each run

    def codes_from(self, first: int) -> HostArray:
        return self.codes_at(np.arange(first, self.ends[-1]))

    def codes_at(self, rows: HostArray) -> HostArray:
        """Of rising row numbers."""
        own = np.split(rows, np.searchsorted(rows, self.ends[1:]))
        parts = zip(self.runs, own, self.ends, strict=False)
        found = [self._codes(run, rows - first) for run, rows, first in parts if len(rows)]
        return np.concatenate([np.empty((0, self.layout.size), BYTES), *found])

    def plus(self, codes: HostArray) -> "Segments":
        """Runs that are not twice as long as the new one join it, so each row is copied seldom."""
        kept, end = len(self.runs), self.ends[-1] + len(codes)
        if end > MOST_ROWS:
            raise ValueError(f"an index holds at most {MOST_ROWS:,} rows")
        if not len(codes):
            return self
        while kept and self.ends[kept] - self.ends[kept - 1] <= 2 * (end - self.ends[kept]):
            kept -= 1
        if kept < len(self.runs) or not self.book:
            codes = np.concatenate([*map(self._codes, self.runs[kept:]), codes])
        run = segment.prepare(self.book, codes, self.ends[kept]) if self.book else codes
        return Segments(
            self.layout, self.book, (*self.runs[:kept], run), (*self.ends[: kept + 1], end)
        )

    def nearest(
        self, queries: Matrix, mask: HostArray | None, k: int, wanted: int, probes: int | None
    ) -> tuple[Floats, HostArray]:
        """The `wanted` nearest, of which k matter to the default `probes`."""
        layout, least_rows = self.layout, wanted
        if probes is None and isinstance(layout, Clustered):
            # More hits lie further out, as they do when a filter or removals thin the rows.
            reach = max(1, k / CALIBRATED_HITS) ** 0.5
            probes = int(layout.probes * reach)
            least_rows = max(wanted, int(layout.probed_rows * reach))
        is_clustered = isinstance(layout, Clustered)
        if self.book and (is_clustered or search.suits_tables(layout, queries.shape[0])):
            points = np.ascontiguousarray(queries.host(slice(None)), np.float64)
            hits = segment.Hits(points, wanted)
            if hits.scan(self.book, self.runs, mask, min(probes or 1, MOST_ROWS), least_rows):  # type: ignore[arg-type]
                return hits.in_order(layout.metric == "l2")
        points = search.points_of(layout, queries)  # which names a bad query
        codes = Rows(lambda: map(Matrix, map(self._codes, self.runs)), (self.ends[-1], layout.size))
        with CPU.scope():
            return search.nearest(layout, CPU, points, codes, mask, wanted, FLOAT32)

    def _codes(self, run: segment.Segment | HostArray, rows: HostArray | None = None) -> HostArray:
        if isinstance(run, segment.Segment):
            assert self.book is not None
            return segment.codes_of(self.book, run, rows)
        return run if rows is None else np.asarray(run[rows])
