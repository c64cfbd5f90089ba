"""Held-out rows as queries: the recall of a layout, and how many clusters a search must probe."""

from dataclasses import replace

import numpy as np

from gpupca.backends import dispatch
from gpupca.base.dtypes import FLOAT32, Floats, HostArray
from gpupca.base.ranges import slices
from gpupca.compression import scan
from gpupca.compression.layouts import Clustered, Layout, Metric
from gpupca.compression.maps import Encoding, squared_errors
from gpupca.compression.search import nearest
from gpupca.inputs import Columns, Matrix

NEIGHBOURS = 10
CANDIDATES = 30  # whatever is probed, the hits that matter are among so many of the best
MOST_LOSS = 0.008  # of recall, with two standard errors added


class HeldOut:
    def __init__(self, queries: HostArray, rows: HostArray, metric: Metric, device: str) -> None:
        self._queries, self._rows, self._device = queries.astype(np.float64), rows, device
        self._is_l2, self._k = metric == "l2", min(NEIGHBOURS, len(rows))
        costs = self._true_costs(self._true_nearest())
        self._bar = np.sort(costs)[:, self._k - 1, None]
        self._bar += 1e-12 * np.abs(self._bar)

    def recalls(self, layout: Layout) -> Floats:
        """Of each query. A row counts as found if it is as near as the true tenth."""
        return np.asarray(self._search(layout, self._k)[2].mean(axis=1))

    def calibrated(self, layout: Clustered) -> tuple[Clustered, Floats]:
        """With the fewest probes that lose little; and its `recalls` with every cluster probed."""
        codes, hits, is_right = self._search(layout, min(CANDIDATES, len(self._rows)))
        labels = (codes[:, 0] | codes[:, 1].astype(int) << 8) % (1 << int(layout.bits[0]))
        sizes = np.bincount(labels, minlength=len(layout.centroid_scales))
        order = self._probe_order(layout, sizes > 0)
        turns = np.take_along_axis(np.argsort(order, axis=1), labels[hits], axis=1)

        def recalls(probes: int) -> Floats:
            is_seen = turns < probes
            is_hit = is_seen & (np.cumsum(is_seen, axis=1) <= self._k)
            return np.asarray((is_hit & is_right).sum(axis=1) / self._k)

        whole = recalls(len(sizes))
        for probes in np.unique(np.geomspace(1, len(sizes), 200).round().astype(int)).tolist():
            losses = whole - recalls(probes)
            if losses.mean() + 2 * losses.std() / np.sqrt(len(losses)) <= MOST_LOSS:
                break
        rows = int(np.median(sizes[order[:, :probes]].sum(axis=1)))
        energy = layout.energy(self._queries).sum()
        loss = float(squared_errors(layout, self._queries).sum() / energy) if energy else 0.0
        return replace(layout, probes=probes, probed_rows=rows, loss=loss), whole

    def _search(self, layout: Layout, k: int) -> tuple[HostArray, HostArray, HostArray]:
        """The rows' codes, each query's hits, and which of those are right."""
        codes = Encoding(layout, Columns(self._rows.shape[1]), self._device)(self._rows)
        work = self._rows.size * len(self._queries)
        backend = dispatch.for_applying(self._device, None, work)
        with backend.scope():
            hits = nearest(layout, backend, self._queries, Matrix(codes), None, k, FLOAT32)[1]
        return codes, hits, self._true_costs(hits) <= self._bar

    def _probe_order(self, layout: Clustered, has_rows: HostArray) -> HostArray:
        """As the compiled scan ranks centroids."""
        centroids = layout.centroid_steps * layout.centroid_scales[:, None]
        if self._is_l2:
            costs = np.vecdot(centroids, centroids) / 2
            costs = costs - (self._queries - layout.origin) @ centroids.T
        else:
            centroids += layout.origin
            if layout.metric == "cosine":
                centroids /= np.linalg.norm(centroids, axis=1, keepdims=True).clip(1e-15)
            costs = -self._queries @ centroids.T
        return np.argsort(np.where(has_rows, costs, np.inf), axis=1)

    def _true_nearest(self) -> HostArray:
        """More than the neighbours, since they are found in float32."""
        mean = self._rows.mean(axis=0, dtype=np.float64)
        queries = self._queries - mean * self._is_l2
        unit, rows = np.abs(self._queries - mean).max() or 1, self._rows
        backend = dispatch.for_applying(self._device, None, rows.size * len(queries))
        with backend.scope():
            costs = scan.Costs(backend, queries / unit, self._is_l2, FLOAT32)
            best = scan.Best(backend, self._k + 6)
            for span in slices(len(rows), scan.block_rows(backend, *queries.shape)):
                block = ((rows[span] - mean) / unit).astype(np.float32)
                best.add(costs(backend.to_device(block)), span.start)
            return np.asarray(best.in_order()[1])

    def _true_costs(self, hits: HostArray) -> Floats:
        def cost(query: Floats, rows: HostArray) -> Floats:
            return np.asarray(
                np.vecdot(rows - query, rows - query) if self._is_l2 else -np.vecdot(rows, query)
            )

        return np.array(
            [cost(q, self._rows[own]) for q, own in zip(self._queries, hits, strict=True)]
        )
