"""The sums of rows by the compiled kernel: sharing rows among threads, and joining the results."""

import numpy as np

from gpupca.backends.cpu import kernels, threads
from gpupca.dtypes import FLOAT32, Array, DType, Floats, Precision, working_dtype
from gpupca.inputs import Matrix
from gpupca.ranges import ceil_div, slices
from gpupca.sums import Sums, add_fresh

TILE_ROWS, MIN_COLUMNS = 256, 16  # as in c/kernels.h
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
    return narrow and rows.shape[1] >= MIN_COLUMNS and kernels.chosen() != kernels.NUMPY


def row_sums(rows: Matrix, before: Sums | None, expected_rows: int) -> Sums:
    """`before` is what these sums will be added to, and `expected_rows` the size of the job."""
    n, d = rows.shape
    seen = before.count if before else 0
    faded = max(seen - float(before.weight), 0) if before else 0  # masked or forgotten rows
    rounds = rows.dtype.itemsize > 1 and max(seen + n, expected_rows) - faded >= MIN_ROUNDED_ROWS
    groups, parts = _thread_grid(n, d, threads.available(rows))
    total: Sums | None = None
    for piece in slices(n, groups * SPAN_ROWS):
        span_rows = TILE_ROWS * ceil_div(piece.stop - piece.start, groups * TILE_ROWS)
        spans = list(slices(piece.stop, span_rows, piece.start))
        least = _least_squares(rows, spans, [before, total]) if rounds else NOTHING
        triangles = [np.zeros(kernels.extension.sizes(kernels.chosen(), d)[0]) for _ in spans]
        runs = [Running(d, each, part, parts) for each in triangles for part in range(parts)]
        threads.in_lanes(
            lambda run, block, least=least: run.add(rows.host(block), least, seen + block.start),
            runs,
            [_blocks(span, d) for span in spans for _ in range(parts)],
        )
        total = add_fresh(total, _joined(runs[::parts], triangles))
    assert total is not None
    return total


class Running:
    """One thread's running sums. Without a triangle it only measures."""

    def __init__(self, d: int, triangle: Floats = NOTHING, part: int = 0, parts: int = 1) -> None:
        self.count = self.rounded = 0
        self._columns = np.zeros((3, d))
        self.anchor, self.offset, self.squares = self._columns
        self._kernel, self._triangle, self._share = kernels.chosen(), triangle, (part, parts)
        self._scratch = np.empty(kernels.extension.sizes(self._kernel, d)[1], np.uint8)

    def add(self, block: Array, least_squares: Floats = NOTHING, first_row: int = 0) -> None:
        if not _is_readable(block.dtype):
            block = block.astype(FLOAT32, order="C")
        elif block.strides[1] != block.itemsize:
            block = np.ascontiguousarray(block)
        self.rounded += kernels.extension.add_rows(
            self._kernel,
            block.view(f"u{block.itemsize}"),  # Python's buffers have no bfloat16
            FORMATS[block.dtype.name],
            self.count,
            self._columns,
            self._triangle,
            least_squares,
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
    workers = max(1, min(available, threads.MAX_WORKERS, useful))
    triangle, scratch = kernels.extension.sizes(kernels.chosen(), d)
    groups = min(workers, max(1, (SCRATCH_BYTES - workers * scratch) // (8 * triangle)))
    parts = ceil_div(workers, groups)
    return workers // parts, parts


def _blocks(span: slice, d: int) -> list[slice]:
    # At least four tiles, which is what the kernel adds to a large triangle at once.
    tiles = max(4, BLOCK_VALUES // (TILE_ROWS * d))
    return list(slices(span.stop, tiles * TILE_ROWS, span.start))


def _least_squares(rows: Matrix, spans: list[slice], known: list[Sums | None]) -> Floats:
    """A lower bound on each column's final scatter: that of some of its rows."""
    d, earlier = rows.shape[1], [sums for sums in known if sums]
    least = sum((sums.scatter.diagonal() for sums in earlier), np.zeros(d))
    wanted = (SURVEY_ROWS - sum(sums.count for sums in earlier)) // len(spans)
    if wanted > 0:
        surveys = [Running(d) for _ in spans]
        heads = [_blocks(slice(s.start, min(s.start + wanted, s.stop)), d) for s in spans]
        threads.in_lanes(lambda survey, block: survey.add(rows.host(block)), surveys, heads)
        least += sum(survey.squares for survey in surveys)
    return least


def _joined(runs: list[Running], triangles: list[Floats]) -> Sums:
    """Chan's formula for many parts: S = Σ Sᵢ + Σ nᵢ (μᵢ−μ)(μᵢ−μ)ᵀ."""
    anchor, counts = runs[0].anchor, np.array([[run.count] for run in runs], np.float64)
    means = np.array([(run.anchor - anchor) + run.offset for run in runs])
    offset = (counts * means).sum(axis=0) / counts.sum()
    kernel, d = kernels.chosen(), len(anchor)
    for triangle in triangles[1:]:
        triangles[0] += triangle
    scatter = np.empty((d, d))
    kernels.extension.unfold(kernel, d, triangles[0], np.sqrt(counts) * (means - offset), scatter)
    return Sums(int(counts.sum()), counts.sum(), anchor, offset, scatter)
