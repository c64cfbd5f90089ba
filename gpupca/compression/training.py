"""One pass over the rows, and from it a layout of any size, with clusters or without."""

from functools import cached_property
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.base import forks
from gpupca.base.dtypes import HostArray
from gpupca.compression import kmeans, layouts, sample
from gpupca.compression.calibration import calibrated
from gpupca.compression.kernels import codebook
from gpupca.compression.layouts import Clustered, Layout, Metric, Spectrum, clustered
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.moments import Moments, accumulator_of
from gpupca.gather.preparation import for_metric
from gpupca.inputs import Matrix
from gpupca.solve.options import is_count

ClusterCount: TypeAlias = int | Literal["auto"] | None

USUAL_SIZE = 96
MOST_CLUSTERS = 1 << Clustered.HEAD_BITS
CLUSTER_SAMPLE = 1 << 18, 256 << 20  # the most rows, and bytes
OUTLIER_SAMPLE = 1 << 13, 64 << 20
QUERIES = 1000
MIN_AUTO_ROWS, ROWS_A_CLUSTER = 4096, 56
OUTLIER_FACTOR = 4  # outliers have taken over if they multiply the variance by this


class Training:
    def __init__(
        self, X: Any, size: int | None, metric: Metric, clusters: ClusterCount, device: str
    ) -> None:
        """Options that cannot be met are refused at the first batch."""
        check_options(size, metric, None, clusters)
        self._metric, self._wanted, self._device = metric, clusters, device
        self._sample = sample.Sample(*(CLUSTER_SAMPLE if clusters else OUTLIER_SAMPLE))

        def see(batch: Matrix) -> None:
            check_options(size, metric, batch.shape[1])
            if clusters or metric != "cosine":
                self._sample.add(batch)

        self.moments = Moments(device)  # of the rows, or for cosine of their directions
        self.gathered = accumulator_of(self.moments)
        self.gathered.components = 0  # a code gives small variances no bits, so none is refined
        self.gathered.update(for_metric(metric).of_rows(X), check=see, last=True).divisor(0)

    @forks.held_off()
    def design(self, size: int) -> Layout:
        """With "auto", clusters are used only if they clearly find more of the true neighbours."""
        plain, is_auto = layouts.design(self._spectrum, self._metric, size), self._wanted == "auto"
        if not self._wanted or (
            is_auto and (size < codebook.MIN_SIZE or len(self._rows) < MIN_AUTO_ROWS)
        ):
            return plain
        check_options(size, self._metric, None, self._wanted)
        layout = Clustered.design(self._spectrum, *self._clusters, self._metric, size)
        if self._query_count < 2:
            return layout
        labels = self._clusters[0].labels
        return calibrated(layout, plain if is_auto else None, self._rows, labels, self._device)

    @cached_property
    def _inliers(self) -> tuple[HostArray, float]:
        rows = self._sample.shuffled()
        return (rows, np.inf) if self._metric == "cosine" else sample.without_outliers(rows)

    @property
    def _rows(self) -> HostArray:
        return self._inliers[0]

    @cached_property
    def _spectrum(self) -> Spectrum:
        if self._metric != "cosine":
            total = self.gathered.read(lambda sums: sums.scatter.diagonal().sum() / sums.weight)
            if total > OUTLIER_FACTOR * self._inliers[1] > 0:
                return self._spectrum_of(self._rows)
        return Spectrum(self.gathered)

    @property
    def _query_count(self) -> int:
        spare = len(self._rows) - (0 if self._wanted == "auto" else self._wanted or 0)
        return max(0, min(QUERIES, spare // 10))

    @cached_property
    def _clusters(self) -> tuple[kmeans.Clusters, Spectrum]:
        rows, count = self._rows[self._query_count :], self._wanted
        if not isinstance(count, Integral):
            count = 1 << round(np.log2(len(rows) / ROWS_A_CLUSTER))
        if count > len(rows):
            raise ValueError(
                f"{count:,} clusters are more than the {len(rows):,} rows that they are fitted on"
            )
        # The sample is on the host, so only the sums know that the rows came from a GPU.
        backend, components = self.gathered.backend, self._spectrum.eigenpairs(False)[1]
        if backend is CPU:
            backend = dispatch.for_applying(self._device, Matrix(rows), rows.size * int(count))
        with self.gathered.scope():
            clusters = kmeans.fit(rows, int(count), components, backend)
        return clusters, self._spectrum_of(kmeans.directions(rows, clusters))

    def _spectrum_of(self, rows: Any) -> Spectrum:
        gathered = Accumulator(self._device)
        gathered.components = 0
        return Spectrum(gathered.update(rows, last=True))


def check_options(size: Any, metric: object, width: int | None, clusters: Any = None) -> None:
    if metric not in get_args(Metric):
        raise ValueError(f"metric must be 'cosine', 'ip' or 'l2', not {metric!r}")
    if size is not None and not is_count(size, 1):
        raise ValueError(f"bytes_per_vector must be a positive whole number, not {size!r}")
    if size and width is not None and size > width:
        raise ValueError(
            f"{size} bytes is more than rows of {width} values can use, at 8 bits each; "
            f"ask for at most {width} bytes"
        )
    if clusters is None or clusters == "auto":
        return
    if not (is_count(clusters, 2) and clusters <= MOST_CLUSTERS):
        raise ValueError(
            f"clusters must be 'auto', None, or from 2 to {MOST_CLUSTERS:,}; not {clusters!r}"
        )
    if size and size < clustered.MIN_SIZE:
        raise ValueError(f"clustered codes need at least {clustered.MIN_SIZE} bytes, not {size}")


def usual_size(width: int, asked: int | None) -> int:
    return min(USUAL_SIZE, width) if asked is None else int(asked)
