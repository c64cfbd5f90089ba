"""Lloyd's k-means, by products and an argmax, so that any backend can do it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpupca.backends.protocol import Backend, Step
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import Array, DType, Floats, HostArray
from gpupca.base.ranges import slices
from gpupca.compression import kernels
from gpupca.compression.kernels.tables import Centroids
from gpupca.inputs import Columns

CENTROID_STEPS = 32767
# Early rounds move centroids far, and need only a rough view. For each stage: its rounds, the
# principal components that it looks at (or all the columns), and every how manyth row.
STAGES = (3, 96, 2), (3, 128, 1), (3, None, 1)
BLOCK_VALUES = 1 << 22


class Clusters(NamedTuple):
    origin: Floats
    centroids: Centroids
    labels: HostArray  # of each row
    lengths: Floats  # of the residuals that have one


def nearest(backend: Backend, rows: Array, centroids: Array, halves: Array) -> Array:
    """The number of each row's centroid. `halves` are half of the centroids' squared lengths."""
    labels = backend.xp.empty((len(rows),), np.int64)
    for span in slices(len(rows), kernels.costs_at_once(backend) // (8 * len(centroids))):
        scores = backend.inner(rows[span], centroids)
        scores -= halves
        labels[span] = scores.argmax(axis=1)
    return labels


class _Labelling(RowMap):
    def __init__(self, centroids: HostArray, device: str) -> None:
        super().__init__(Columns(centroids.shape[1]), 1, "the centroids", device)
        self._centroids = centroids

    def products(self, rows: int) -> int:
        return rows * self._centroids.size

    def step(self, backend: Backend, source: DType) -> Step:
        centroids = backend.to_device(self._centroids)
        halves = backend.squared_lengths(centroids) / 2

        def label(block: Array, into: Array) -> Array:
            into[:, 0] = nearest(backend, block, centroids, halves)
            return into

        return label


def fit(rows: HostArray, count: int, components: Floats, device: str) -> Clusters:
    """`components` are the rows' principal ones, or nearly. The rows are in no special order."""
    origin = rows.mean(axis=0, dtype=np.float64)
    unit = float(max(rows.max() - origin.min(), origin.max() - rows.min())) or 1.0
    points = np.empty(rows.shape, np.float32)
    for span in slices(len(rows), BLOCK_VALUES // rows.shape[1]):
        np.multiply(rows[span] - origin, 1 / unit, out=points[span], casting="same_kind")
    random = np.random.default_rng(0)
    centroids = points[random.choice(len(points), count, replace=False)]
    for rounds, width, stride in STAGES:
        own = points[:: stride if len(points) >= 16 * count else 1]
        is_narrowed = width is not None and 0 < 1.5 * len(components[:width]) < rows.shape[1]
        axes = components[:width].T.astype(np.float32)
        view, seen = (own @ axes, centroids @ axes) if is_narrowed else (own, centroids)
        for _ in range(rounds):
            labels = _Labelling(seen, device)(view)[:, 0].astype(np.intp)
            seen = _means(view, labels, count, random)
        centroids = _means(own, labels, count, random) if is_narrowed else seen
    scales = np.abs(centroids).max(axis=1).astype(np.float64) / CENTROID_STEPS
    steps = np.rint(centroids / (scales + (scales == 0))[:, None]).astype(np.int16)
    gaps = (
        points[span] - centroids[labels[span]]
        for span in slices(len(rows), BLOCK_VALUES // rows.shape[1])
    )
    lengths = np.concatenate([np.sqrt(np.vecdot(gap, gap)) for gap in gaps]).astype(np.float64)
    lengths = lengths[lengths > 1e-6] if (lengths > 1e-6).any() else np.array([0.1])
    return Clusters(origin, Centroids(steps, scales * unit), labels, lengths * unit)


def directions(rows: HostArray, clusters: Clusters) -> Iterator[HostArray]:
    """Blocks of the residuals, each scaled to length 1."""
    unit, d = np.median(clusters.lengths), rows.shape[1]
    centroids = clusters.origin + clusters.centroids.steps * clusters.centroids.scales[:, None]
    for span in slices(len(rows), BLOCK_VALUES // d):
        gaps = ((rows[span] - centroids[clusters.labels[span]]) / unit).astype(np.float32)
        yield gaps / np.sqrt(np.vecdot(gaps, gaps)).clip(1e-2)[:, None]
    yield 1e-3 * np.eye(d, dtype=np.float32)  # so that there are axes even if no row has a residual


def _means(
    rows: HostArray, labels: HostArray, count: int, random: np.random.Generator
) -> HostArray:
    """A cluster that has lost all its rows starts again from any row."""
    import scipy.sparse

    ones = np.ones(len(rows), np.float32), labels, np.arange(len(rows) + 1)
    sizes = np.bincount(labels, minlength=count)
    means: HostArray = scipy.sparse.csc_array(ones, shape=(count, len(rows))) @ rows
    means /= sizes.clip(1)[:, None]
    means[sizes == 0] = rows[random.integers(len(rows), size=np.count_nonzero(sizes == 0))]
    return means
