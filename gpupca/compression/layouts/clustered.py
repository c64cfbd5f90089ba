"""Format 4: the number of a row's centroid, and its residual as a length and a direction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpupca.backends.protocol import Backend, Step, astype
from gpupca.base.dtypes import Array, DType, Floats, HostArray
from gpupca.base.memo import remembered
from gpupca.compression import kernels, kmeans
from gpupca.compression.kernels.segment import Probes
from gpupca.compression.kernels.tables import Centroids, Head, Packing, Unpacking
from gpupca.compression.layouts.base import Layout
from gpupca.compression.layouts.gain_shape import read_gains
from gpupca.compression.layouts.levels import MAX_BITS, edges, long_tailed_levels
from gpupca.compression.layouts.spectrum import Metric, Spectrum
from gpupca.gather.preparation import squared_lengths
from gpupca.io.container import Contents

MIN_SIZE = 4
SHORT_LENGTH_BITS = 5  # enough for unit rows, until the direction has 2.5 bits a column
LENGTH_REACH = 4.0, 7.0  # the logs of the shortest and longest residuals, from the usual one
CALIBRATION = {"probes": int, "margin": float, "loss": float, "unit_step": int}
UNIT, UNIT_STEP = 4e-3, 4  # the first is how near to 1 a squared length must be


@dataclass(frozen=True, eq=False)
class Clustered(Layout):
    """A row is `origin + centroid + length · direction`. Neither field of the head has an axis."""

    VERSION, HEAD, HEAD_BITS = 4, 2, 14

    gains: Floats  # (2^bits[1],), the lengths that a residual may have
    centroid_steps: HostArray  # these three are as in `Centroids`
    centroid_scales: Floats
    centroid_stretches: Floats
    probes: int  # these two are as in `Probes`, for a search that is not told otherwise
    margin: float
    loss: float  # as `expected_loss`, measured on held-out rows
    # For ip, fitted on rows of length 1. A row whose gain's number is a multiple of this had that
    # length, and is scaled back to it as for cosine, which takes out the error that matters most.
    unit_step: int

    @classmethod
    def design(
        cls,
        rows: Spectrum,
        clusters: kmeans.Clusters,
        directions: Spectrum,
        metric: Metric,
        size: int,
    ) -> Self:
        """From the spectra of the rows, and of their residuals' directions. It probes them all."""
        count, d = clusters.steps.shape
        rate = 8 * size / d
        length_bits = SHORT_LENGTH_BITS if metric == "cosine" and rate <= 2.5 else MAX_BITS
        # An error counts for more along an axis where queries are long. With few bits to give,
        # heeding that would drop too many other axes.
        emphasis = rows.second_moments(directions.eigenpairs(False)[1]).clip(0)
        weights = 1.0 if metric == "l2" else emphasis ** np.clip((3 * rate - 2) / 8, 0, 0.5)
        head = [(count - 1).bit_length(), length_bits]
        found = directions.allocate(size, head, has_lead=False, weights=weights)
        found.spreads[cls.HEAD :] /= np.sqrt(found.total)
        gains = _gains(clusters.lengths, length_bits, metric)
        lengths = np.linalg.norm(clusters.points(), axis=1).clip(1e-3 * clusters.radii + 1e-300)
        stretches = np.hypot(1, clusters.radii / lengths * (metric != "l2"))
        centroids = clusters.steps, clusters.scales, stretches
        are_unit = metric == "ip" and abs(np.median(np.hypot(lengths, clusters.radii)) - 1) < 0.02
        own = np.empty(0), gains, *centroids, count, 0.0, 1.0, UNIT_STEP if are_unit else 0
        return cls.of(metric, size, clusters.origin, found, found.total, *own)

    @property
    def centroids(self) -> Centroids:
        return Centroids(
            self.centroid_steps, self.centroid_scales, self.centroid_stretches, self.unit_step
        )

    def default_probes(self, share: float) -> Probes:
        least = min(self.margin, self.metric == "l2")  # there it is a factor
        return Probes(self.probes, least + share * (self.margin - least))

    @cached_property
    def packing(self) -> Packing:
        return self._packing(np.zeros_like(self.origin))

    @cached_property
    def unpacking(self) -> Unpacking:
        """The first coordinate is the cluster's number."""
        numbers = np.arange(1 << int(self.bits[0]), dtype=np.float64)
        return Unpacking(self.bits, self.levels, self.spreads, self.HEAD, numbers, self.gains)

    @cached_property
    def fits_float32(self) -> bool:
        return 1e-12 < self._unit < 1e12

    @property
    def expected_loss(self) -> float:
        return self.loss

    @property
    def usual_energy(self) -> float:
        return float(np.median(self.gains) ** 2)

    def encoder(self, backend: Backend, dtype: DType, labels: Array = None) -> Step:
        """`labels` are the clusters of the one block that it will be given, if those are known."""
        xp, unit = backend.xp, self._unit
        pack = kernels.packer(backend, self.packing, dtype)  # before the wait in `_tables`
        centroids, halves, gain_edges, unit_edges, *shifts = self._tables(backend, dtype)
        centroids = centroids[: len(self.centroid_scales)]
        project = backend.projector(self.packing.grid, dtype)

        def encode(block: Array, into: Array) -> Array:
            moved = backend.widen(block, dtype)
            if self.metric == "cosine":
                moved *= (1 / xp.sqrt(squared_lengths(backend, moved)))[:, None]
            for shift in shifts:
                moved -= shift
            moved *= 1 / unit
            clusters = (
                kmeans.nearest(backend, moved, centroids, halves) if labels is None else labels
            )
            moved -= xp.take(centroids, clusters, axis=0)
            lengths = xp.sqrt(backend.squared_lengths(moved))
            cells = project(moved, xp.empty((len(moved), len(self.bits)), dtype))
            fields = [clusters, xp.searchsorted(gain_edges, lengths)]
            if step := self.unit_step:
                is_unit = abs(backend.squared_lengths(backend.widen(block, dtype)) - 1) < UNIT
                other = fields[1] + fields[1] // (step - 1) + 1
                fields[1] = xp.where(is_unit, step * xp.searchsorted(unit_edges, lengths), other)
            pack(cells, Head(fields, 1 / xp.fmax(lengths, 1e-30), lengths), into)
            return lengths

        return encode

    def decoder(self, backend: Backend, dtype: DType) -> Step:
        xp, coordinates = backend.xp, kernels.unpacker(backend, self.unpacking, dtype)
        project = backend.projector(self._to_rows, dtype)
        centroids = self._tables(backend, dtype)[0]

        def decode(codes: Array, into: Array) -> Array:
            values = coordinates(codes)
            project(values, into)
            into += xp.take(centroids, astype(xp, values[:, 0], np.intp), axis=0) * self._unit
            if self.metric == "cosine" or self.unit_step:
                factors = 1 / xp.sqrt(xp.fmax(backend.squared_lengths(into), 1e-30))
                if self.unit_step:
                    head = astype(xp, codes[:, 0], np.intp) + 256 * astype(xp, codes[:, 1], np.intp)
                    is_unit = head // (1 << int(self.bits[0])) % self.unit_step == 0
                    factors = xp.where(is_unit, factors, 1)
                into *= factors[:, None]
            return into

        return decode

    def along_axes(self, queries: Floats) -> Floats:
        """Centroids lie off the axes, so these codes are scored in the rows' own space."""
        return queries - self.centre if self.metric == "l2" else queries

    def described(self) -> list[str]:
        count = len(self.centroid_scales)
        return [f"{count:,} clusters, whose centroids take {self.centroid_steps.nbytes:,} bytes"]

    def contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, tensors = super().contents()
        return settings | {"calibration": {n: tensors.pop(n) for n in CALIBRATION}}, tensors

    @classmethod
    def _read_head(cls, file: Contents, bits: HostArray) -> dict[str, Any]:
        steps = file.tensor("centroid_steps", (None, len(file.tensors["origin"])), np.int16)
        file.require(bits[1] <= MAX_BITS, "a width is not 1 to 8 bits")
        file.require(0 < len(steps) <= 1 << int(bits[0]), "its codes cannot name its centroids")
        file.require(not file.tensors["axes"][: cls.HEAD].any(), "its head has axes")
        calibration = file.group("calibration", CALIBRATION)
        file.require(calibration["unit_step"] in (0, UNIT_STEP), "its unit_step is unknown")
        return calibration | {
            "lead": file.tensor("lead", (0,)),
            "gains": read_gains(file, bits),
            "centroid_steps": steps,
            "centroid_scales": file.tensor("centroid_scales", (len(steps),)),
            "centroid_stretches": file.tensor("centroid_stretches", (len(steps),)),
        }

    def _coordinates(self, backend: Backend, dtype: DType) -> Callable[[Array], Array]:
        decode, d = self.decoder(backend, dtype), len(self.origin)
        shift, remainder = self._tables(backend, dtype)[4:]
        return lambda codes: (
            decode(codes, backend.xp.empty((len(codes), d), dtype)) - shift - remainder
        )

    @cached_property
    def _unit(self) -> float:
        """A usual length. Rows are divided by it, so that their squares stay in range."""
        usual_centroid = np.median(self.centroid_scales) * kmeans.CENTROID_STEPS
        return float(max(np.median(self.gains), usual_centroid))

    def _tables(self, backend: Backend, dtype: DType) -> list[Array]:
        """In units: a centroid for every number, half the squares of those in use, and the edges
        between the gains of other rows and of unit ones. Then the origin, as its rounding and what
        that left out."""

        def build() -> list[Array]:
            used = self.centroid_steps * (self.centroid_scales / self._unit)[:, None]
            centroids = np.pad(used, [(0, (1 << int(self.bits[0])) - len(used)), (0, 0)])
            gains, units = self.gains / self._unit, np.s_[:: self.unit_step or 1]
            others = np.delete(gains, units) if self.unit_step else gains
            tables = centroids, np.vecdot(used, used) / 2, edges(others), edges(gains[units])
            shifts = self.origin, self.origin - self.origin.astype(dtype)
            sent = [backend.to_device(table.astype(dtype)) for table in (*tables, *shifts)]
            backend.to_host(sent[-1][:1])  # which waits, since another stream may read them next
            return sent

        return remembered(self, (backend, dtype), build)


def _gains(lengths: Floats, bits: int, metric: Metric) -> Floats:
    """Their logs are even where most lengths are, and sparser beyond. The first is 0."""
    low, usual, high = np.quantile(np.log(lengths), [0.16, 0.5, 0.84])
    below, above = LENGTH_REACH
    if metric == "cosine":  # no two unit rows are more than 2 apart
        above = max(np.log(2) - usual, 0.1)
    gains: Floats = np.exp(usual + long_tailed_levels(bits, 0.05 + high - low, below, above))
    gains[0] = 0
    return gains
