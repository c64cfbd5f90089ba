"""Lloyd's k-means, by products and an argmax, so that any backend can do it."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend, astype
from gpupca.base.dtypes import Array, Floats, HostArray
from gpupca.base.ranges import slices
from gpupca.compression import kernels
from gpupca.inputs import Matrix

CENTROID_STEPS = 32767
# Early rounds move centroids far, and need only a rough view. For each stage: its rounds, the
# principal components that it looks at (or all the columns), and every how manyth row.
STAGES = (3, 96, 2), (3, 128, 1), (3, None, 1)
BLOCK_VALUES, NEIGHBOURS = 1 << 22, 128


class Clusters(NamedTuple):
    origin: Floats
    steps: HostArray  # these two are as in `Centroids`
    scales: Floats
    radii: Floats  # the root mean square of each cluster's residuals
    labels: HostArray  # of each row
    lengths: Floats  # of the residuals that have one

    def points(self) -> Floats:
        return np.asarray(self.origin + self.steps * self.scales[:, None])


def nearest(backend: Backend, rows: Array, centroids: Array, halves: Array) -> Array:
    """The number of each row's centroid. `halves` are half of the centroids' squared lengths."""
    labels = backend.xp.empty((len(rows),), np.int64)
    for span in slices(len(rows), kernels.costs_at_once(backend) // (8 * len(centroids))):
        scores = backend.inner(rows[span], centroids)
        scores -= halves
        labels[span] = scores.argmax(axis=1)
    return labels


def fit(rows: HostArray, count: int, components: Floats, backend: Backend) -> Clusters:
    """`components` are the rows' principal ones, or nearly. The rows are in no special order."""
    origin = rows.mean(axis=0, dtype=np.float64)
    unit = float(max(rows.max() - origin.min(), origin.max() - rows.min())) or 1.0
    points = np.empty(rows.shape, np.float32)
    for span in slices(len(rows), BLOCK_VALUES // rows.shape[1]):
        np.multiply(rows[span] - origin, 1 / unit, out=points[span], casting="same_kind")
    try:
        centroids, labels = _lloyd(backend, points, count, components)
    except MemoryError:
        if backend is CPU:
            raise
        message = f"{backend.name} has no room for k-means; using the CPU"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        centroids, labels = _lloyd(CPU, points, count, components)
    scales = np.abs(centroids).max(axis=1).astype(np.float64) / CENTROID_STEPS
    steps = np.rint(centroids / (scales + (scales == 0))[:, None]).astype(np.int16)
    gaps = (
        points[span] - centroids[labels[span]]
        for span in slices(len(rows), BLOCK_VALUES // rows.shape[1])
    )
    lengths = np.concatenate([np.sqrt(np.vecdot(gap, gap)) for gap in gaps]).astype(np.float64)
    sizes = np.bincount(labels, minlength=count).clip(1)
    radii = np.sqrt(np.bincount(labels, lengths**2, count) / sizes)
    lengths = lengths[lengths > 1e-6] if (lengths > 1e-6).any() else np.array([0.1])
    return Clusters(origin, steps, scales * unit, radii * unit, labels, lengths * unit)


def directions(rows: HostArray, clusters: Clusters) -> Iterator[HostArray]:
    """Blocks of the residuals, each scaled to length 1."""
    unit, d, centroids = np.median(clusters.lengths), rows.shape[1], clusters.points()
    for span in slices(len(rows), BLOCK_VALUES // d):
        gaps = ((rows[span] - centroids[clusters.labels[span]]) / unit).astype(np.float32)
        yield gaps / np.sqrt(np.vecdot(gaps, gaps)).clip(1e-2)[:, None]
    yield 1e-3 * np.eye(d, dtype=np.float32)  # so that there are axes even if no row has a residual


def _lloyd(
    backend: Backend, host_points: HostArray, count: int, components: Floats
) -> tuple[HostArray, HostArray]:
    """The centroids and labels. The points cross to the device once."""
    random = np.random.default_rng(0)
    with backend.scope():
        points = backend.to_device(host_points)
        centroids = backend.to_device(host_points[random.choice(len(points), count, replace=False)])
        labels: Array = ()
        for rounds, width, stride in STAGES:
            view = own = points[:: stride if len(points) >= 16 * count else 1]
            seen = centroids
            if width is not None and 0 < 1.5 * len(components[:width]) < points.shape[1]:
                axes = backend.to_device(components[:width].astype(np.float32))
                view, seen = backend.inner(own, axes), backend.inner(centroids, axes)
            for _ in range(rounds):
                labels = _labels(backend, view, seen, labels if len(own) == len(points) else ())
                seen = _means(backend, view, labels, count, random)
            centroids = seen if view is own else _means(backend, own, labels, count, random)
        return backend.to_host(centroids), backend.to_host(labels)


def _labels(backend: Backend, rows: Array, centroids: Array, before: Array) -> Array:
    halves = backend.squared_lengths(centroids) / 2
    if backend is not CPU:
        return nearest(backend, rows, centroids, halves)
    if len(before) == len(rows) and len(centroids) > 4 * NEIGHBOURS:
        return _nearby_labels(rows, centroids, halves, before)

    def label(block: HostArray, into: HostArray) -> HostArray:
        into[:, 0] = nearest(CPU, block, centroids, halves)
        return into

    labels = np.empty((len(rows), 1), np.intp)
    CPU.map(label, Matrix(rows), Matrix(labels), labels.dtype, False)  # for its threads
    return labels[:, 0]


def _nearby_labels(rows: HostArray, centroids: HostArray, halves: Array, before: Array) -> Array:
    """A row that moves mostly goes to a neighbour of its cluster, so only those are tried."""
    order, labels = np.argsort(before), before.copy()
    members = np.split(order, np.searchsorted(before[order], np.arange(1, len(centroids))))

    def label(span: slice) -> None:
        costs = halves - centroids[span] @ centroids.T
        nearby = np.argpartition(costs, NEIGHBOURS)[:, :NEIGHBOURS]
        for own, near in zip(members[span], nearby, strict=True):
            labels[own] = near[(rows[own] @ centroids[near].T - halves[near]).argmax(axis=1)]

    with threads.single_threaded_blas():
        threads.run_each(label, list(slices(len(centroids), NEIGHBOURS)))
    return labels


def _means(
    backend: Backend, rows: Array, labels: Array, count: int, random: np.random.Generator
) -> Array:
    """A cluster that has lost all its rows starts again from any row."""
    sizes = np.bincount(backend.to_host(labels), minlength=count)
    means = _cluster_sums(backend, rows, labels, count)
    means /= backend.to_device(sizes.clip(1).astype(np.float32))[:, None]
    if len(lost := np.flatnonzero(sizes == 0)):
        anew = backend.to_device(random.integers(len(rows), size=len(lost)))
        means[backend.to_device(lost)] = rows[anew]
    return means


def _cluster_sums(backend: Backend, rows: Array, labels: Array, count: int) -> Array:
    if backend is CPU:
        import scipy.sparse

        ones = np.ones(len(rows), np.float32), labels, np.arange(len(rows) + 1)
        return scipy.sparse.csc_array(ones, shape=(count, len(rows))) @ rows
    # A dense product, since a GPU's scattered additions come in no fixed order.
    xp = backend.xp
    sums = xp.zeros((count, rows.shape[1]), np.float32)
    numbers = xp.arange(count, dtype=np.int64)[:, None]
    for span in slices(len(rows), kernels.costs_at_once(backend) // (8 * count)):
        sums += backend.inner(astype(xp, numbers == labels[span], np.float32), rows[span].T)
    return sums
