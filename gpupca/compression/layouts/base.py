"""What all layouts of a code share: Gaussian coordinates along axes, after a head of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self, get_args

import numpy as np

from gpupca.backends.protocol import Affine, Backend, Step
from gpupca.base.dtypes import Array, DType, Floats, HostArray
from gpupca.base.memo import remembered
from gpupca.compression import kernels
from gpupca.compression.kernels import codebook
from gpupca.compression.kernels.segment import Probes
from gpupca.compression.kernels.tables import GRID_CELLS, Centroids, HeadCoder, Packing, Unpacking
from gpupca.compression.layouts.levels import MAX_BITS, all_levels, edges
from gpupca.compression.layouts.spectrum import Allocation, Metric
from gpupca.compression.scan import Costs
from gpupca.io.container import Contents
from gpupca.native import kernels as native

GRID_REACH = 5.0  # in deviations, each side of 0
SCALARS = {"metric": str, "size": int, "agreement": float}


@dataclass(frozen=True, eq=False)
class Layout(ABC):
    """A row is `origin + Σ cⱼ·axes[j]`, and each cⱼ is stored as one of 2^bits[j] levels."""

    VERSION: ClassVar[int]  # of the file format
    HEAD: ClassVar[int]  # the number of first fields with levels of their own
    HEAD_BITS: ClassVar[int] = MAX_BITS  # the most that one of those may have

    metric: Metric
    size: int  # bytes a row
    origin: Floats  # (d,)
    axes: Floats  # (m, d), orthonormal
    bits: HostArray  # (m,), uint8
    spreads: Floats  # (m,), the unit of each axis's levels
    levels: Floats  # (512,), as `all_levels`
    agreement: float  # the expected cosine between the rest of a row and its code
    lead: Floats  # (2^bits[0],), the first axis's own levels; or empty

    @classmethod
    def of(
        cls, metric: Metric, size: int, origin: Floats, found: Allocation, among: float, *own: Any
    ) -> Self:
        """`among` is the variance that the fields after the head stand for."""
        shared = found.axes, found.bits, found.spreads, all_levels()
        return cls(metric, size, origin, *shared, float(np.sqrt(found.kept / (among or 1))), *own)

    @property
    def rest(self) -> slice:
        """The fields that use `levels`."""
        return slice(self.HEAD, None)

    @property
    @abstractmethod
    def packing(self) -> Packing: ...

    @property
    @abstractmethod
    def unpacking(self) -> Unpacking: ...

    def head_coder(self, backend: Backend, dtype: DType) -> HeadCoder:
        """For `encoder`, unless a layout has its own."""
        raise NotImplementedError

    def encoder(self, backend: Backend, dtype: DType) -> Step:
        return kernels.encoder(
            backend, self.packing, lambda: self.head_coder(backend, dtype), dtype
        )

    def decoder(self, backend: Backend, dtype: DType) -> Step:
        coordinates = kernels.unpacker(backend, self.unpacking, dtype)
        project = backend.projector(self._to_rows, dtype)
        return lambda codes, into: project(coordinates(codes), into)

    @property
    def centre(self) -> Floats:
        """The point that the decoded coordinates are measured from."""
        return self.origin

    def costs(self, backend: Backend, queries: Floats, dtype: DType) -> Callable[[Array], Array]:
        """From codes to their `Costs`, without building the decoded rows."""
        costs = Costs(backend, self.along_axes(queries), self.metric == "l2", dtype)
        coordinates = self._coordinates(backend, dtype)
        return lambda codes: costs(coordinates(codes))

    @property
    def centroids(self) -> Centroids | None:
        return None

    def default_probes(self, share: float) -> Probes:
        """With that share of their margin."""
        return Probes()

    @cached_property
    def fits_float32(self) -> bool:
        """Whether the squares of its coordinates are well within float32's range."""
        return bool(1e-15 < self.spreads[self.rest].max(initial=0) < 1e15)

    def codebook(self) -> codebook.Codebook | None:
        """For the compiled scan, if that can read these codes."""
        if not (native.is_compiled() and self.fits_float32 and self.size >= codebook.MIN_SIZE):
            return None
        parts = self.metric, self.size, self.unpacking, self.axes, self.centre, self.centroids
        return remembered(self, native.chosen(), lambda: codebook.build(*parts))

    @property
    def expected_loss(self) -> float:
        """The squared error of rows like the fitted ones, over their `energy`."""
        return 2 * (1 - self.agreement)

    @property
    def usual_energy(self) -> float:
        return float(np.square(self.spreads[self.rest]).sum())

    def energy(self, rows: Floats) -> Floats:
        """Each row's squared length from the origin, but for the part along the lead."""
        moved = rows - self.origin
        lead = moved @ self.axes[0] if self.HEAD else 0
        return np.asarray(np.vecdot(moved, moved) - lead**2)

    def along_axes(self, queries: Floats) -> Floats:
        points = queries - self.centre if self.metric == "l2" else queries
        return np.asarray(points @ self.axes.T)

    def scores(self, queries: Floats, costs: Floats) -> Floats:
        """Put back what `Costs` left out."""
        if self.metric == "l2":
            scores: Floats = np.maximum(costs + ((queries - self.centre) ** 2).sum(1)[:, None], 0)
        else:
            scores = np.einsum("qj,j->q", queries, self.centre)[:, None] - costs
        return scores

    def described(self) -> list[str]:
        """What `gpupca info` says of the head."""
        return []

    def contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings and tensors of its file."""
        state = self._fields()
        return {"design": {name: state.pop(name) for name in SCALARS}}, state

    @classmethod
    def read(cls, file: Contents) -> Self:
        scalars, axes = file.group("design", SCALARS), file.tensor("axes", (None, None))
        m, d = axes.shape
        bits, spreads = file.tensor("bits", (m,), np.uint8), file.tensor("spreads", (m,))
        most = np.where(np.arange(m) < cls.HEAD, cls.HEAD_BITS, MAX_BITS)
        file.require(scalars["metric"] in get_args(Metric), "its metric is unknown")
        file.require(m >= cls.HEAD, "it has no axes")
        file.require(((bits >= 1) & (bits <= most)).all(), "a width is not 1 to 8 bits")
        file.require(max(bits.sum(), 1) <= 8 * scalars["size"] <= 8 * d, "its size is impossible")
        file.require((spreads > 0).all(), "a spread is not positive")
        origin, levels = file.tensor("origin", (d,)), file.tensor("levels", (2 << MAX_BITS,))
        shared: dict[str, Any] = {"origin": origin, "axes": axes, "bits": bits, "spreads": spreads}
        return cls(**scalars, **shared, levels=levels, **cls._read_head(file, bits))

    def is_same(self, other: "Layout") -> bool:
        """Whether a code means the same to both."""
        mine, theirs = self._fields(), other._fields()
        return type(self) is type(other) and all(np.array_equal(mine[n], theirs[n]) for n in mine)

    def _fields(self) -> dict[str, Any]:
        """Without the tables that were worked out from it."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def _read_head(cls, file: Contents, bits: HostArray) -> dict[str, Any]:
        return {"lead": file.tensor("lead", (1 << int(bits[0]) if cls.HEAD else 0,))}

    def _coordinates(self, backend: Backend, dtype: DType) -> Callable[[Array], Array]:
        """From codes to points in the space of `along_axes`."""
        return kernels.unpacker(backend, self.unpacking, dtype)

    @cached_property
    def _to_rows(self) -> Affine:
        return Affine(np.zeros(len(self.axes)), self.axes, self.centre, True)

    @property
    def _cell_sizes(self) -> Floats:
        sizes = self.spreads.copy()
        sizes[self.rest] *= 2 * GRID_REACH / GRID_CELLS
        return sizes

    def _packing(self, origin: Floats, **head: Any) -> Packing:
        # With no origin to subtract, the rows can be multiplied as they are.
        matrix = (self.axes / self._cell_sizes[:, None]).T
        grid = Affine(origin, matrix, foldable=not origin.any())
        cells = ((np.arange(GRID_CELLS) + 0.5) / GRID_CELLS * 2 - 1) * GRID_REACH
        tables = (self.levels[1 << bits : 2 << bits] for bits in range(MAX_BITS + 1))
        nearest = np.concatenate([np.searchsorted(edges(table), cells) for table in tables])
        return Packing(grid, self.bits, self.size, nearest.astype(np.uint8), **head)

    def _on_device(self, backend: Backend, dtype: DType, *tables: Any) -> list[Array]:
        """The head's tables, uploaded once."""
        key = backend, dtype
        return remembered(self, key, lambda: [backend.to_device(t.astype(dtype)) for t in tables])
