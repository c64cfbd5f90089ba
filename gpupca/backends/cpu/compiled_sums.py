"""The sums of rows by the compiled kernel: sharing rows among threads, and joining the results."""

import functools
from collections.abc import Sequence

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
    n, total = rows.shape[0], None
    while (done := total.count if total else 0) < n:
        triangles = Triangles(rows, [before, total], max(expected_rows, _count([before]) + n))
        triangles.add(rows, slice(done, min(n, done + triangles.capacity)))
        total = add_in_place(total, triangles.finish())
    assert total is not None
    return total


def column_sums(rows: Matrix) -> Sums:
    """With only the diagonal of the scatter."""
    n = rows.shape[0]
    spans = list(slices(n, max(TILE_ROWS, ceil_div(n, threads.available(rows)))))
    parts = [Sums(r.count, np.float64(r.count), *r.columns) for r in _measured(rows, spans)]
    return functools.reduce(add_in_place, parts)


def _measured(rows: Matrix, spans: list[slice]) -> list["Running"]:
    runs = [Running(rows.shape[1]) for _ in spans]
    queues = [_blocks(span, rows.shape[1]) for span in spans]
    threads.run_workers(lambda run, block: run.add(rows.host(block)), runs, queues)
    return runs


class Triangles:
    """The scatter in the kernel's layout, for each group of threads. Rows are added in place."""

    def __init__(self, like: Matrix, earlier: list[Sums | None], expected_rows: int) -> None:
        """`like` is the first rows to come, and `earlier` the job's sums so far."""
        n, d = like.shape
        self._earlier, self._expected_rows = [sums for sums in earlier if sums], expected_rows
        groups, parts = _thread_grid(n, d, threads.available(like))
        size = kernels.extension.sizes(kernels.chosen(), d)[0]
        self._triangles = [np.zeros(size) for _ in range(groups)]
        self._groups = [
            [Running(d, triangle, part, parts) for part in range(parts)]
            for triangle in self._triangles
        ]
        self._leaders = [group[0] for group in self._groups]  # a group's threads all measure alike
        self.count, self.capacity = 0, groups * SPAN_ROWS

    def add(self, rows: Matrix, span: slice) -> None:
        n, seen = span.stop - span.start, _count(self._earlier) + self.count
        size = TILE_ROWS * ceil_div(n, len(self._groups) * TILE_ROWS)
        spans = list(slices(span.stop, size, span.start))
        decayed = sum(max(sums.count - float(sums.weight), 0) for sums in self._earlier)
        job_rows = max(seen + n, self._expected_rows) - decayed  # less those masked or forgotten
        rounds = rows.dtype.itemsize > 1 and job_rows >= MIN_ROUNDED_ROWS
        floor = self._scatter_floor(rows, spans, seen) if rounds else NOTHING

        def add_block(run: Running, block: slice) -> None:
            run.add(rows.host(block), floor, seen + block.start - span.start)

        groups = zip(self._groups, spans, strict=False)
        queues = {run: _blocks(own, rows.shape[1]) for group, own in groups for run in group}
        with forks.allowed():
            threads.run_workers(add_block, list(queues), list(queues.values()))
        self.count += n

    def is_finite(self) -> bool:
        return all(np.isfinite(run.offset + run.squares).all() for run in self._leaders)

    def finish(self) -> Sums:
        """Chan's formula for many parts: S = Σ Sᵢ + Σ nᵢ (μᵢ−μ)(μᵢ−μ)ᵀ. Nothing may follow it."""
        runs, (triangle, *others) = self._leaders, self._triangles
        anchor, counts = runs[0].anchor, np.array([[run.count] for run in runs], np.float64)
        means = np.array([(run.anchor - anchor) + run.offset for run in runs])
        offset = (counts * means).sum(axis=0) / counts.sum()
        for other in others:
            triangle += other
        gaps, scatter = np.sqrt(counts) * (means - offset), np.empty((len(anchor), len(anchor)))
        kernels.extension.unfold(kernels.chosen(), len(anchor), triangle, gaps, scatter)
        return Sums(self.count, counts.sum(), anchor, offset, scatter)

    def _scatter_floor(self, rows: Matrix, spans: list[slice], seen: int) -> Floats:
        """A lower bound on each column's final scatter: that of some of its rows."""
        d, measured = rows.shape[1], self._leaders
        if (wanted := (SURVEY_ROWS - seen) // len(spans)) > 0:
            heads = [slice(span.start, min(span.start + wanted, span.stop)) for span in spans]
            measured = [*measured, *_measured(rows, heads)]
        diagonals = [sums.scatter.diagonal() for sums in self._earlier]
        return sum(diagonals + [run.squares for run in measured], np.zeros(d))


class Running:
    """One thread's running sums. Without a triangle it only measures."""

    def __init__(self, d: int, triangle: Floats = NOTHING, part: int = 0, parts: int = 1) -> None:
        self.count = self.rounded = 0
        self.columns = np.zeros((3, d))
        self.anchor, self.offset, self.squares = self.columns
        self._kernel, self._triangle, self._share = kernels.chosen(), triangle, (part, parts)
        self._scratch = np.empty(kernels.extension.sizes(self._kernel, d)[1], np.uint8)

    def add(self, block: HostArray, scatter_floor: Floats = NOTHING, first_row: int = 0) -> None:
        if not _is_readable(block.dtype):
            block = block.astype(FLOAT32, order="C")
        elif block.strides[1] != block.itemsize:
            block = np.ascontiguousarray(block)
        self.rounded += kernels.extension.add_rows(
            self._kernel,
            block.view(f"u{block.itemsize}"),  # Python's buffers have no bfloat16
            FORMATS[block.dtype.name],
            self.count,
            self.columns,
            self._triangle,
            scatter_floor,
            first_row,
            *self._share,
            self._scratch,
        )
        self.count += len(block)


def _is_readable(dtype: DType) -> bool:
    return dtype.name in FORMATS and dtype.isnative


def _thread_grid(n: int, d: int, available: int) -> tuple[int, int]:
    """The groups that rows are cut into, and the threads that share each group's triangle.

    Threads that share a triangle each pack the same rows, so they do so only to save memory.
    """
    useful = min(n * d * max(d, 128) // MIN_WORKER_PRODUCTS, n // TILE_ROWS)
    workers = max(1, min(available, useful))
    triangle, scratch = kernels.extension.sizes(kernels.chosen(), d)
    groups = min(workers, max(1, (SCRATCH_BYTES - workers * scratch) // (8 * triangle)))
    parts = ceil_div(workers, groups)
    return workers // parts, parts


def _blocks(span: slice, d: int) -> list[slice]:
    # At least four tiles, which is what the kernel adds to a large triangle at once.
    tiles = max(4, BLOCK_VALUES // (TILE_ROWS * d))
    return list(slices(span.stop, tiles * TILE_ROWS, span.start))


def _count(parts: Sequence[Sums | None]) -> int:
    return sum(sums.count for sums in parts if sums)
