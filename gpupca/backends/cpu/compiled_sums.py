"""The sums of rows by the compiled kernel: sharing rows among threads, and joining the results."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.base import forks
from gpupca.base.dtypes import FLOAT32, DType, Floats, HostArray, Precision, working_dtype
from gpupca.base.ranges import ceil_div, slices
from gpupca.inputs import Matrix
from gpupca.native import kernels
from gpupca.sums import Sums, add_in_place

TILE_ROWS, MIN_COLUMNS = 256, 16  # as in c/types.h
FORMATS = {"float32": 0, "float16": 1, "bfloat16": 2, "uint8": 3, "bool": 3, "int8": 4}

# Rounding errors fall as 1/√tiles. From here they are under 4e-6 on Gaussian rows.
MIN_ROUNDED_ROWS = 100_000
# A tile may hold 1/32 of the scatter known so far. With 64 tiles known, ordinary ones pass.
SURVEY_ROWS = 64 * TILE_ROWS
SPAN_ROWS = 4096 * TILE_ROWS  # a longer float64 sum of like tiles could drift past 1e-12
BLOCK_VALUES = 1 << 20  # for one call of the kernel, where rows may have to be copied
SCRATCH_BYTES = 128 << 20
MIN_WORKER_PRODUCTS = 1 << 26  # about a millisecond's work
NOTHING: Floats = np.empty(0)


def can_sum(rows: Matrix, precision: Precision) -> bool:
    exact = rows.dtype.itemsize == 1  # bytes need no rounding, so they meet every precision
    narrow = exact or working_dtype(rows.dtype, precision) == FLOAT32
    return narrow and rows.shape[1] >= MIN_COLUMNS and kernels.has_covariance()


def row_sums(rows: Matrix, before: Sums | None, expected_rows: int) -> Sums:
    """`before` is what these sums will be added to, and `expected_rows` the size of the job."""
    (n, d), total, kernel = rows.shape, None, kernels.chosen()
    job = Extent(max(expected_rows, n + (before.count if before else 0)), is_open=False)
    for span in slices(n, SPAN_ROWS * _thread_grid(n, d, threads.available(rows))[0]):
        earlier = [sums for sums in (before, total) if sums]
        part = Triangles(kernel).plus(rows, span, earlier, job).sums()
        assert part is not None
        total = add_in_place(total, part)
    assert total is not None
    return total


def column_sums(rows: Matrix) -> Sums:
    """With only the diagonal of the scatter."""
    n = rows.shape[0]
    spans = list(slices(n, max(TILE_ROWS, ceil_div(n, threads.available(rows)))))
    parts = [Sums(r.count, np.float64(r.count), *r.columns) for r in _measured(rows, spans)]
    return functools.reduce(add_in_place, parts)


class Extent(NamedTuple):
    rows: int  # at least
    is_open: bool  # whether more may follow
    is_lean: bool = False  # whether all threads share one triangle, to save memory

    def may_round(self, seen: int, n: int, earlier: list[Sums]) -> bool:
        """With m of n rows rounded, the error goes as √m / n. If the first r are left as they
        are, that is never over 1/√(4r), wherever a stream ends."""
        decayed = sum(max(sums.count - float(sums.weight), 0) for sums in earlier)
        if self.is_open and not decayed and 4 * seen >= MIN_ROUNDED_ROWS:
            return True
        return max(seen + n, self.rows) - decayed >= MIN_ROUNDED_ROWS


class Partial(NamedTuple):
    """The sums of the rows that one group of threads has taken."""

    rows: int
    columns: Floats  # (3, d): the anchor, the offset, and the diagonal of the scatter
    triangle: Floats  # the scatter in the kernel's layout; empty if the rows were only measured
    refused: tuple[Matrix, ...] = ()


@dataclass(frozen=True, eq=False)
class Triangles:
    """Sums as the kernel leaves them, so that a stream joins them once and not for each batch.

    Like `Sums` they never change: the kernel reads the old triangles and writes new ones.
    `earlier` is the rest of the job so far.
    """

    kernel: str
    count: int = 0
    # Each with its diagonal as it was last seen, which can be read without waiting.
    partials: tuple[tuple[threads.Later[Partial], Floats], ...] = ()

    def plus(self, rows: Matrix, span: slice, earlier: list[Sums], job: Extent) -> "Triangles":
        """On all the threads, where the rows lie."""
        n, d, seen = span.stop - span.start, rows.shape[1], self._seen(earlier)
        groups, parts = _thread_grid(n, d, threads.available(rows), 2 if self.count else 1)
        if job.is_lean:
            groups, parts = 1, groups * parts
        spans = list(slices(span.stop, TILE_ROWS * ceil_div(n, groups * TILE_ROWS), span.start))
        floor = self._scatter_floor(rows, n, earlier, job)
        if len(floor) and (wanted := (SURVEY_ROWS - seen) // len(spans)) > 0:
            heads = [slice(own.start, min(own.start + wanted, own.stop)) for own in spans]
            floor += sum(run.columns[2] for run in _measured(rows, heads))
        olds = [later.result() for later, _ in self.partials[: len(spans)]]
        fresh = _multiplied(self.kernel, rows, spans, olds, parts, floor, seen - span.start)
        known = tuple((threads.Later.of(own), own.columns[2]) for own in fresh)
        return Triangles(self.kernel, self.count + n, known + self.partials[len(fresh) :])

    def plus_later(
        self,
        rows: Matrix,
        earlier: list[Sums],
        job: Extent,
        refuses: Callable[[Floats], Matrix | None],
    ) -> "Triangles":
        """On one group of threads, while the caller goes on. The rows must be finite, and must
        never change. Groups take turns, so the bits do not depend on which is quicker.

        `refuses` is shown the group's new diagonal. If it gives rows, they are set aside instead.
        """
        (n, d), available = rows.shape, threads.available()
        groups, parts = _thread_grid(SPAN_ROWS, d, available, 2)
        has_spare = groups > 1 and parts == 1  # so that a thread that ends a block has another
        partials, olds = self.partials, []
        if len(partials) >= groups + has_spare:
            partials, olds = partials[1:], [partials[0][0].result()]
        floor, seen = self._scatter_floor(rows, n, earlier, job), self._seen(earlier)
        given = self.kernel, rows, [slice(0, n)], olds, parts, floor, seen

        def multiply() -> Partial:
            [new] = _multiplied(*given)
            if (own := refuses(new.columns[2])) is None:
                return new
            old = olds[0] if olds else Partial(0, 0 * new.columns, np.zeros_like(new.triangle))
            return old._replace(refused=(*old.refused, own))

        later = threads.Later(multiply, groups if available > 1 else 0)
        diagonal = olds[0].columns[2] if olds else np.zeros(d)
        if olds and olds[0].refused:  # so that the caller soon takes them back
            diagonal = np.full(d, np.inf)
        return Triangles(self.kernel, self.count + n, (*partials, (later, diagonal)))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.diagonal).all())

    @property
    def diagonal(self) -> Floats:
        """As far as it is known without waiting."""
        return np.asarray(sum(own for _, own in self.partials))

    @property
    def refused(self) -> list[Matrix]:
        """What `plus_later` has left out. This waits."""
        return [rows for later, _ in self.partials for rows in later.result().refused]

    def sums(self) -> Sums | None:
        """Chan's formula for many parts: S = Σ Sᵢ + Σ nᵢ (μᵢ−μ)(μᵢ−μ)ᵀ."""
        if not (partials := [own for later, _ in self.partials if (own := later.result()).rows]):
            return None
        rows, columns, (triangle, *others), _ = zip(*partials, strict=True)
        counts, (anchors, offsets, _) = np.array(rows, float)[:, None], np.swapaxes(columns, 0, 1)
        means, d = (anchors - anchors[0]) + offsets, anchors.shape[1]
        offset = (counts * means).sum(axis=0) / counts.sum()
        for at, other in enumerate(others):
            triangle = np.add(triangle, other, out=triangle if at else None)
        gaps, scatter = np.sqrt(counts) * (means - offset), np.empty((d, d))
        kernels.extension.unfold(self.kernel, d, triangle, gaps, scatter)
        return Sums(sum(rows), counts.sum(), anchors[0].copy(), offset, scatter)

    def _seen(self, earlier: list[Sums]) -> int:
        return self.count + sum(sums.count for sums in earlier)

    def _scatter_floor(self, rows: Matrix, n: int, earlier: list[Sums], job: Extent) -> Floats:
        """A lower bound on each column's final scatter; or nothing, if no tile may be rounded."""
        if rows.dtype.itemsize == 1 or not job.may_round(self._seen(earlier), n, earlier):
            return NOTHING
        floor = np.zeros(rows.shape[1]) + self.diagonal
        for sums in earlier:  # which may lack the last columns
            floor[: len(sums.anchor)] += sums.scatter.diagonal()
        return floor


def _multiplied(
    kernel: str,
    rows: Matrix,
    spans: list[slice],
    olds: list[Partial],
    parts: int,
    scatter_floor: Floats,
    first_row: int,
) -> list[Partial]:
    """Each span has a group of `parts` threads, which goes on from one of `olds` if any is left."""
    d, queues = rows.shape[1], {}
    for span, old in itertools.zip_longest(spans, olds):
        triangle = (np.empty if old else np.zeros)(kernels.extension.sizes(kernel, d)[0])
        for part in range(parts):
            queues[Running(kernel, d, triangle, part, parts, old)] = _blocks(span, d)

    def add_block(run: Running, block: slice) -> None:
        run.add(rows.host(block), scatter_floor, first_row + block.start)

    with forks.allowed():
        threads.run_workers(add_block, list(queues), list(queues.values()))
    leaders = list(queues)[::parts]  # a group's threads all measure alike
    return [Partial(run.count, run.columns, run.triangle, run.refused) for run in leaders]


class Running:
    """One thread's sums, which go on from `old`. Without a triangle it only measures."""

    refused: tuple[Matrix, ...]

    def __init__(
        self,
        kernel: str,
        d: int,
        triangle: Floats = NOTHING,
        part: int = 0,
        parts: int = 1,
        old: Partial | None = None,
    ) -> None:
        self.count, columns, self._start, self.refused = old or (0, np.zeros((3, d)), NOTHING, ())
        self.columns, self.triangle = columns.copy(), triangle
        self._kernel, self._share = kernel, (part, parts)
        self._scratch = np.empty(kernels.extension.sizes(kernel, d)[1], np.uint8)

    def add(self, block: HostArray, scatter_floor: Floats = NOTHING, first_row: int = 0) -> int:
        """Gives the number of rows that were rounded."""
        if _format(block.dtype) is None:
            block = block.astype(FLOAT32, order="C")
        elif block.strides[1] != block.itemsize:
            block = np.ascontiguousarray(block)
        rounded = kernels.extension.add_rows(
            self._kernel,
            block.view(f"u{block.itemsize}"),  # Python's buffers have no bfloat16
            _format(block.dtype) or 0,
            self.count,
            self.columns,
            self._start,
            self.triangle,
            scatter_floor,
            first_row,
            *self._share,
            self._scratch,
        )
        self.count, self._start = self.count + len(block), NOTHING
        return rounded


def _measured(rows: Matrix, spans: list[slice]) -> list[Running]:
    runs = [Running(kernels.chosen(), rows.shape[1]) for _ in spans]
    queues = [_blocks(span, rows.shape[1]) for span in spans]
    threads.run_workers(lambda run, block: run.add(rows.host(block)), runs, queues)
    return runs


@functools.cache  # NumPy works a dtype's name out in Python
def _format(dtype: DType) -> int | None:
    return FORMATS.get(dtype.name) if dtype.isnative else None


def _thread_grid(n: int, d: int, available: int, copies: int = 1) -> tuple[int, int]:
    """The groups that rows are cut into, and the threads that share each group's triangle.

    Threads that share a triangle each pack the same rows, so they do so only to save memory.
    """
    useful = min(n * d * max(d, 128) // MIN_WORKER_PRODUCTS, n // TILE_ROWS)
    workers = max(1, min(available, useful))
    triangle, scratch = kernels.extension.sizes(kernels.chosen(), d)
    groups = min(workers, max(1, (SCRATCH_BYTES - workers * scratch) // (8 * copies * triangle)))
    parts = ceil_div(workers, groups)
    return workers // parts, parts


def _blocks(span: slice, d: int) -> list[slice]:
    # At least four tiles, which is what the kernel adds to a large triangle at once.
    tiles = max(4, BLOCK_VALUES // (TILE_ROWS * d))
    return list(slices(span.stop, tiles * TILE_ROWS, span.start))
