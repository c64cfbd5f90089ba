"""The sums of rows by NumPy: little but `syrk` on long blocks."""

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.backends.cpu.convert import subtract_into
from gpupca.base.dtypes import FLOAT64, DType, Floats, HostArray, Precision, working_dtype
from gpupca.base.ranges import ceil_div, slices
from gpupca.inputs import Matrix
from gpupca.sums import Sums, add_in_place

SCRATCH_BYTES = 176 << 20
BLOCK_BYTES = 32 << 20
MAX_BLOCK_ROWS = 16384  # a longer float32 sum of repeated values drifts
SPAN_BLOCKS = 64  # for one task, whose shifts and residuals are kept until it ends
MIN_WORKER_PRODUCTS = 1 << 24
FOLD = 32  # interleaved sums of a column, so that none has more than 16,384 / 32 = 512 terms
SAMPLE_STRIDE = 8  # the squares of every eighth row are a lower bound on those of all
GLANCE_ROWS = 32
# With a mean of r left in a column, its products are 1 + r²/σ² times the scatter that is wanted,
# and their rounding grows by as much. Allowing r ≤ σ/4 means that 17 r² ≤ σ² + r².
MEAN_SQUARE_OVER_RESIDUAL = 1 + 4**2
SAFE_SIZE = 1e12


def row_sums(rows: Matrix, weights: Matrix | None, precision: Precision) -> Sums:
    n, d = rows.shape
    # On so few columns the product is not what takes the time.
    dtype = FLOAT64 if d <= 3 or weights is not None else working_dtype(rows.dtype, precision)
    block_rows = _block_rows(d, dtype)
    workers = _workers(n, d, block_rows * d * dtype.itemsize, threads.available(rows, weights))
    # Wide rows get longer spans, since each one more would need another d × d array.
    rounds = ceil_div(n, workers * max(SPAN_BLOCKS, d // 4) * block_rows)

    spans, total = list(slices(n, ceil_div(n, workers * rounds))), None
    with threads.single_threaded_blas(workers > 1):
        for at_once in slices(len(spans), workers):
            total = _add_spans(total, rows, weights, spans[at_once], dtype)
    assert total is not None
    return total


def _add_spans(
    total: Sums | None, rows: Matrix, weights: Matrix | None, spans: list[slice], dtype: DType
) -> Sums | None:
    """Each span has a thread."""
    d, length = rows.shape[1], spans[0].stop - spans[0].start
    size = ceil_div(length, ceil_div(length, _block_rows(d, dtype)))  # so no last block is short
    queues = [slices(span.stop, size, span.start) for span in spans]
    parts: list[Sums | None] = [None] * len(spans)

    def add_weighted(worker: int, block: slice) -> None:
        assert weights is not None
        parts[worker] = add_in_place(
            parts[worker], _weighted_sums(rows.host(block), weights.host(block))
        )

    if weights is None:
        running = [_BlockSums(size, d, dtype) for _ in spans]
        threads.run_workers(lambda own, block: own.add(rows.host(block)), running, queues)
        parts = [own.finish() for own in running]
    else:
        threads.run_workers(add_weighted, range(len(spans)), queues)
    for part in filter(None, parts):
        total = add_in_place(total, part)
    return total


def _block_rows(d: int, dtype: DType) -> int:
    """Long enough that Python's steps and the passes over d × d cost little beside the product."""
    wanted = max((1 << 20) // d, 8 * d, 4096)
    return max(1, min(wanted, MAX_BLOCK_ROWS, BLOCK_BYTES // (d * dtype.itemsize)))


def _workers(n: int, d: int, block_bytes: int, available: int) -> int:
    """Row threads if memory allows enough of them; with 1, BLAS uses its own threads."""
    # Each holds a block and part of a copy; and for each entry of d × d, a float32 product and
    # three float64s: its total, a correction, and a result that waits to be added.
    affordable = SCRATCH_BYTES // (3 * block_bytes // 2 + 28 * d * d)
    if d > 512 and affordable < available:
        return 1
    useful = min(n * d * max(d, 32) // MIN_WORKER_PRODUCTS, n // 512)
    return max(1, min(available, affordable, useful))


class _BlockSums:
    """Adds up blocks, each multiplied about a point near its own mean.

    With shifts sᵦ, residual means rᵦ and products Pᵦ, the scatter is
    Σ Pᵦ − Σ nᵦ rᵦrᵦᵀ + Σ nᵦ δᵦδᵦᵀ, where δᵦ = sᵦ + rᵦ − μ. The two corrections are taken once, at
    the end, so a block costs one float64 pass over d × d.
    """

    def __init__(self, block_rows: int, d: int, dtype: DType) -> None:
        self._buffer = np.empty((block_rows, d), dtype)
        self._product = _padded_square(d, dtype)
        self._total = np.zeros((d, d))
        self._counts: list[int] = []
        self._shifts: list[HostArray] = []
        self._residuals: list[Floats] = []

    def add(self, block: HostArray) -> None:
        """All is settled by cheap passes before the product, so that it is taken only once."""
        buffer, product = self._buffer[: len(block)], self._product
        shift, shifted, residual, sampled_squares = _centred(buffer, block)
        is_narrow = buffer.dtype != FLOAT64
        if is_narrow and not (
            np.isfinite(residual).all() and _is_in_range(shifted, sampled_squares)
        ):
            return self._add_in_float64(block)
        np.matmul(shifted.T, shifted, out=product)
        if is_narrow and not product.diagonal().max() < 1e37:  # vast values, none of them sampled
            return self._add_in_float64(block)
        return self._record(len(block), shift, residual, product)

    def finish(self) -> Sums:
        counts = np.array(self._counts, np.float64)[:, None]
        shifts, residuals = np.array(self._shifts, np.float64), np.array(self._residuals)
        means = (shifts - shifts[0]) + residuals
        offset = (counts * means).sum(axis=0) / counts.sum()
        gaps, residuals = np.sqrt(counts) * (means - offset), np.sqrt(counts) * residuals
        scatter = self._total
        del self._buffer, self._product
        correction = _padded_square(len(offset), FLOAT64)
        scatter += np.matmul(gaps.T, gaps, out=correction)
        scatter -= np.matmul(residuals.T, residuals, out=correction)
        return Sums(sum(self._counts), counts.sum(), shifts[0].copy(), offset, scatter)

    def _add_in_float64(self, block: HostArray) -> None:
        product = np.empty_like(self._total)
        for part in slices(len(block), ceil_div(len(block), 4)):
            shift, shifted, residual, _ = _centred(np.empty(block[part].shape), block[part])
            self._record(len(shifted), shift, residual, np.matmul(shifted.T, shifted, out=product))

    def _record(self, count: int, shift: HostArray, residual: Floats, product: HostArray) -> None:
        self._total += product
        self._counts.append(count)
        self._shifts.append(shift)
        self._residuals.append(residual)


def _padded_square(d: int, dtype: DType) -> HostArray:
    """Rows a power of two apart share cache sets, which slows NumPy's mirroring of a triangle."""
    return np.empty((d, d + 16), dtype)[:, :d]


def _centred(buffer: HostArray, block: HostArray) -> tuple[HostArray, HostArray, Floats, Floats]:
    """A shift near the block's mean, and the block less that shift, with its means and a lower
    bound on its mean squares. A block that needs no shift or conversion is not copied."""
    in_place = block.dtype == buffer.dtype and block.flags.c_contiguous and block.flags.aligned
    shifted = block if in_place else subtract_into(buffer, block, None)
    first, shift = shifted[0].copy(), np.zeros(block.shape[1], buffer.dtype)
    residual = _column_means(shifted)
    # A few rows tell, more cheaply than the sample, when the mean is plainly too large.
    glance = _mean_squares(shifted[:GLANCE_ROWS], GLANCE_ROWS)
    needs_shift = (MEAN_SQUARE_OVER_RESIDUAL * residual**2 > glance).any()
    for attempt in range(4):
        better = (shift + residual).astype(shift.dtype)
        if attempt or not needs_shift:
            squares = _mean_squares(shifted[::SAMPLE_STRIDE], len(block))
            near = (MEAN_SQUARE_OVER_RESIDUAL * residual**2 <= squares) & (squares < np.inf)
            if (near | (better == shift)).all() or attempt == 3:
                break
        if not attempt:  # a constant column must become exactly 0, though its sum was rounded
            better = np.where(np.abs(better - first) > 1e-5 * np.abs(first), better, first)
            better = np.where(np.isfinite(better), better, first)
        source = shifted if not attempt else block
        shift, shifted = better, subtract_into(buffer, source, better)
        residual = _column_means(shifted)
    return shift, shifted, residual, squares


def _mean_squares(some_rows: HostArray, count: float) -> Floats:
    squares: Floats = np.einsum("ij,ij->j", some_rows, some_rows, dtype=np.float64) / count
    return squares


def _is_in_range(shifted: HostArray, squares: Floats) -> bool:
    """Whether no column's float32 products could underflow or overflow."""
    suspects = np.flatnonzero((squares < SAFE_SIZE**-2) | (squares > SAFE_SIZE**2))
    sizes = np.abs(shifted.take(suspects, axis=1)).max(axis=0)
    return bool(((sizes == 0) | ((sizes > 1 / SAFE_SIZE) & (sizes < SAFE_SIZE))).all())


def _column_means(block: HostArray) -> Floats:
    """By BLAS, as FOLD interleaved sums: short enough to be accurate in float32."""
    n, d = block.shape
    groups = n // FOLD
    folded = np.ones(groups, block.dtype) @ block[: groups * FOLD].reshape(groups, FOLD * d)
    total: Floats = folded.reshape(FOLD, d).sum(axis=0, dtype=np.float64)
    if n % FOLD:
        total += block[groups * FOLD :].sum(axis=0, dtype=np.float64)
    total /= n
    return total


def _weighted_sums(block: HostArray, weights: HostArray) -> Sums:
    weights = weights.astype(np.float64)
    weight = weights.sum()
    anchor = block[weights.argmax()].astype(np.float64)  # a row with no weight may lie anywhere
    centred = subtract_into(np.empty(block.shape), block, anchor)
    offset = weights @ centred / (weight or 1.0)
    centred -= offset
    centred *= np.sqrt(weights)[:, None]
    return Sums(len(block), weight, anchor, offset, centred.T @ centred)
