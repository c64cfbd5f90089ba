"""A layout as the arrays that the compiled scan reads. c/types.h says what each one holds."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.ranges import ceil_div
from gpupca.compression.kernels.tables import Centroids, Unpacking
from gpupca.native import kernels

METRICS = ("cosine", "ip", "l2")
MIN_SIZE = 8  # codes are turned this many bytes at a time
CENTROID_PADDING, PROBE_GROUP, WIDEST_PERMUTED = 32, 64, 4
ROUGH_STEP = 258  # of a centroid's int16 steps, to one of int8
PIECE = np.dtype([("slot", np.int32), ("nibble", np.int32), ("values", np.float32, 16)])


class Codebook(NamedTuple):
    kernel: str
    size: int
    block_rows: int
    term_count: int  # of the floats that a segment holds for each row
    cluster_bits: int
    arrays: tuple[HostArray, ...]


def build(
    metric: str,
    size: int,
    unpacking: Unpacking,
    axes: Floats,
    centre: Floats,
    centroids: Centroids | None,
) -> Codebook:
    kernel, head = kernels.chosen(), unpacking.head
    lanes, bits = kernels.extension.lanes(kernel), unpacking.bits.astype(int)
    starts = np.cumsum(bits) - bits
    runs, slots, count = _slots(starts[head:], bits[head:], lanes)
    spreads, along = np.zeros(count), np.zeros((count + 1, len(centre)))
    spreads[slots], along[slots] = unpacking.spreads[head:], axes[head:]
    leads = None if centroids else unpacking.leads
    if leads is not None:
        along[-1] = axes[0]
    fields = np.c_[slots, starts[head:], bits[head:]].tolist()
    head_bits = [*bits[:head], 0, 0][:2]
    unit_step = centroids.unit_step if centroids else 0
    arrays = (
        np.array([size, METRICS.index(metric), *head_bits, unit_step], np.int32),
        runs,
        *(table.astype(np.float32) for table in (unpacking.levels, spreads)),
        along.astype(np.float32) if centroids else along,
        centre,
        *(np.empty(0) if table is None else table for table in (leads, unpacking.lengths)),
        *_nibble_tables(fields, unpacking.levels, spreads, size),
        *_centroid_tables(centroids, 1 << head_bits[0], centre, along[:-1], metric, lanes),
    )
    cluster_bits = int(bits[0]) if centroids else 0
    counts = size, 4 * lanes, 3 if metric == "l2" else 2, cluster_bits
    return Codebook(kernel, *counts, tuple(map(aligned_copy, arrays)))


def aligned(size: int) -> HostArray:
    """Bytes that start on a cache line."""
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size]


def aligned_copy(array: HostArray) -> HostArray:
    copy = aligned(array.nbytes).view(array.dtype)
    copy[...] = array.ravel()
    return copy


def _slots(starts: HostArray, bits: HostArray, lanes: int) -> tuple[HostArray, HostArray, int]:
    """The runs of one width, the slot of each field, and the number of slots."""
    runs, slots, first, filled = [], [], 0, 0
    for width, group in itertools.groupby(bits.tolist()):
        count = len(list(group))
        each = min(32 // width, lanes) if width <= WIDEST_PERMUTED else lanes
        vector, lane = np.divmod(np.arange(count), each)
        runs.append([starts[first], width, count])
        slots.append(filled + vector * lanes + lane)
        first, filled = first + count, filled + ceil_div(count, each) * lanes
    return np.array(runs, np.int32), np.concatenate(slots), filled


class _Nibbles(NamedTuple):
    """A field, as the nibbles that it lies in see it. Each table is by a nibble's value."""

    values: Floats  # (nibbles, 16); their sum is near the field's level
    least_squares: Floats  # (16,), for the last nibble: the lowest level² that it allows
    errors: Floats  # (2^bits,), of that sum


def _by_nibble(levels: Floats, offset: int, bits: int) -> _Nibbles:
    """The tables are a least-squares fit, in which the commonest levels weigh the most."""
    own, count = levels[1 << bits : 2 << bits], ceil_div(offset + bits, 4)
    shifts = 4 * np.arange(count)[:, None]
    nibbles = (np.arange(1 << bits) << offset >> shifts) & 15  # (count, 2^bits)
    has = (nibbles[:, None] == np.arange(16)[:, None]).reshape(16 * count, -1).T
    weights = np.exp(-(own**2) / 4) if bits > WIDEST_PERMUTED else np.ones(len(own))
    fitted = np.linalg.lstsq(has * weights[:, None], own * weights)[0]
    least = np.full(16, np.inf)
    np.minimum.at(least, nibbles[-1], own**2)
    own_bits = np.arange(16) & ((1 << bits) - 1 << offset >> shifts)  # the rest are other fields'
    values = np.take_along_axis(fitted.reshape(count, 16), own_bits, axis=1)
    return _Nibbles(values, least[own_bits[-1]], own - has @ fitted)


def _nibble_tables(
    fields: list[list[int]], levels: Floats, spreads: Floats, size: int
) -> tuple[HostArray, ...]:
    nibbles_of = functools.cache(functools.partial(_by_nibble, levels))
    pieces, splits, errors = [], [], [np.empty(0)]
    error_starts: dict[tuple[int, int], int] = {}
    worst, squares = np.zeros(len(spreads), np.float32), np.zeros((2 * size, 16))
    for slot, start, bits in fields:
        split, spread = nibbles_of(*(kind := (start % 4, bits))), spreads[slot]
        pieces += [(slot, start // 4 + at, spread * table) for at, table in enumerate(split.values)]
        squares[(start + bits - 1) // 4] += spread**2 * split.least_squares
        if len(split.values) > 1:
            if kind not in error_starts:
                error_starts[kind] = sum(map(len, errors))
                errors.append(split.errors)
            splits.append([start, bits, error_starts[kind]])
            worst[slot] = np.abs(split.errors).max() + 1e-6
    lows = squares.min(axis=1, keepdims=True)
    step = (squares - lows).max() / 255 or 1.0
    return (
        np.array(pieces, PIECE),
        np.array(splits, np.int32),
        np.concatenate(errors).astype(np.float32),
        worst,
        ((squares - lows) / step).astype(np.uint8),
        np.array([step, lows.sum()]),
    )


def _centroid_tables(
    centroids: Centroids | None, count: int, centre: Floats, axes: Floats, metric: str, lanes: int
) -> tuple[HostArray, ...]:
    """Each of the `count` numbers that a code may hold has one. Spare ones are at the centre."""
    if centroids is None:
        return (np.empty(0),) * 5
    used, d = centroids.steps.shape
    steps = np.zeros((count, ceil_div(d, CENTROID_PADDING) * CENTROID_PADDING), np.int16)
    scales, stretches = np.zeros(count), np.ones(count)
    steps[:used, :d], scales[:used], stretches[:used] = centroids[:3]
    points = steps[:, :d] * scales[:, None] + (0 if metric == "l2" else centre)
    squares, padding = np.vecdot(points, points), -count % PROBE_GROUP
    rough = np.pad(np.rint(steps / ROUGH_STEP), [(0, padding), (0, 0)])
    # A rank is the first, plus the second times a rough product, plus the third times a constant.
    terms = 0 * squares, -ROUGH_STEP * scales * stretches, stretches - 1
    if metric == "l2":
        terms = squares, -2 * ROUGH_STEP * scales, np.ones(count)
    ranks = np.c_[np.array(terms), np.tile([[np.inf], [0], [0]], padding)]
    ranks = np.vstack([ranks, np.linalg.norm(rough, axis=1)]).astype(np.float32)
    rough = (rough + 128).astype(np.uint8).reshape(-1, 4 * lanes, steps.shape[1] // 4, 4)
    slots = (points @ axes.T).astype(np.float32)
    return steps, np.r_[scales, squares], slots, rough.swapaxes(1, 2), ranks
