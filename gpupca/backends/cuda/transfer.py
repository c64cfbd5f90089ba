"""Host rows to and from a card, through pairs of pinned buffers.

While the card works on one block, the next crosses the bus and the one after is being read.
"""

import importlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpupca.backends.cpu import limits, threads
from gpupca.backends.cuda.card import Card
from gpupca.base.dtypes import Array, DType
from gpupca.base.memo import remembered
from gpupca.base.ranges import ceil_div, slices
from gpupca.inputs import Matrix

COPY_THREADS = 8  # one core copies memory several times slower than the bus carries it
MIN_THREAD_BYTES = 1 << 20


class _Slot:
    """Room for a block on either side of the bus, and the events after which each is free."""

    def __init__(self, cupy: Any, shape: tuple[int, int], dtype: DType) -> None:
        self.pinned, self.landed = _empty_pinned(shape, dtype), cupy.empty(shape, dtype)
        self.copied: Any = None
        # Pooled memory may still be in use by work queued earlier.
        self.consumed = _mark(cupy, cupy.cuda.get_current_stream())

    def fits(self, shape: tuple[int, int], dtype: DType) -> bool:
        rows, columns = self.pinned.shape
        return bool(rows >= shape[0] and (columns, self.pinned.dtype) == (shape[1], dtype))


class _Lane:
    """Two slots, used in turn. A card keeps one lane between calls: with fresh memory, each
    batch's first copy would have to wait for all the work on the batch before."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._stream = cupy, cupy.cuda.Stream(non_blocking=True)
        self._slots: list[_Slot] = []  # the one used longest ago first
        self.lock = threading.Lock()

    def blocks(
        self, pool: ThreadPoolExecutor, matrix: Matrix, block_rows: int, dtype: DType
    ) -> Iterator[tuple[slice, Array]]:
        cupy, (n, d) = self._cupy, matrix.shape
        compute, spans = cupy.cuda.get_current_stream(), list(slices(n, block_rows))
        shape = min(block_rows, n), d
        if not all(slot.fits(shape, dtype) for slot in self._slots):
            self.clear()
        self._slots = self._slots or [_Slot(cupy, shape, dtype) for _ in range(2)]
        reading = _start_reading(pool, matrix, spans[0], self._slots[0])
        for index, rows in enumerate(spans):
            self._slots.reverse()
            (other, slot), count = self._slots, rows.stop - rows.start
            for part in reading:
                part.result()
            self._stream.wait_event(slot.consumed)
            slot.landed[:count].set(slot.pinned[:count], stream=self._stream)
            slot.copied = _mark(cupy, self._stream)
            if index + 1 < len(spans):
                reading = _start_reading(pool, matrix, spans[index + 1], other)
            compute.wait_event(slot.copied)
            yield rows, slot.landed[:count]
            slot.consumed = _mark(cupy, compute)

    def clear(self) -> None:
        """CuPy keeps no buffer alive for a copy in flight, or for another stream's work."""
        self._stream.synchronize()
        for slot in self._slots:
            slot.consumed.synchronize()
        self._slots.clear()


@contextmanager
def uploads(card: Card, matrix: Matrix, block_rows: int) -> Iterator[Iterator[tuple[slice, Array]]]:
    """Blocks on the device, in order. Each may be used on the current stream until the next.

    All must be taken. The last may still be crossing on return, but `matrix` is no longer read.
    """
    kept = remembered(card, _Lane, lambda: _Lane(card.xp))
    is_free = kept.lock.acquire(blocking=False)  # another thread may be uploading
    try:
        lane = kept if is_free else _Lane(card.xp)
        try:
            with ThreadPoolExecutor(COPY_THREADS) as pool:
                yield lane.blocks(pool, matrix, block_rows, card.device_dtype(matrix.dtype))
        except BaseException:
            card.xp.cuda.get_current_stream().synchronize()  # no event marks the last block's use
            lane.clear()
            raise
        if not is_free:
            lane.clear()
    finally:
        if is_free:
            kept.lock.release()


class Downloads:
    """Writes device blocks into a matrix held elsewhere, one block behind the device."""

    def __init__(self, card: Card, out: Matrix, block_rows: int) -> None:
        self._cupy, self._out = card.xp, out
        shape = (min(block_rows, out.shape[0]), out.shape[1])
        self._pinned = [_empty_pinned(shape, card.device_dtype(out.dtype)) for _ in range(2)]
        self._pending: list[tuple[slice, Array, Any]] = []

    def send(self, rows: slice, block: Array) -> None:
        self._pinned.reverse()
        buffer, stream = self._pinned[0][: len(block)], self._cupy.cuda.get_current_stream()
        block.get(stream=stream, out=buffer, blocking=False)
        self._pending.append((rows, buffer, _mark(self._cupy, stream)))
        self.drain(keep=1)

    def drain(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            rows, buffer, arrived = self._pending.pop(0)
            arrived.synchronize()
            self._write(rows, buffer)

    def _write(self, rows: slice, buffer: Array) -> None:
        window, parts = self._out.window(rows), _thread_parts(buffer)
        if window is None:  # a store such as Zarr may not bear two writers to one chunk
            self._out.write(rows, buffer.astype(self._out.dtype, copy=False))
        else:
            threads.run_each(lambda p: np.copyto(window[p], buffer[p], "unsafe"), parts, len(parts))


def _start_reading(
    pool: ThreadPoolExecutor, matrix: Matrix, rows: slice, slot: _Slot
) -> list[Future[None]]:
    def read(part: slice) -> None:
        source = matrix.host(slice(rows.start + part.start, rows.start + part.stop))
        np.copyto(into[part], source, "unsafe")

    if slot.copied is not None:
        slot.copied.synchronize()
    into = slot.pinned[: rows.stop - rows.start]
    return [pool.submit(read, part) for part in _thread_parts(into)]


def _thread_parts(block: Array) -> list[slice]:
    """Whatever BLAS is limited to: torchrun holds it to one thread, too few to feed a card."""
    workers = max(1, min(COPY_THREADS, limits.cores(), block.nbytes // MIN_THREAD_BYTES))
    return list(slices(len(block), ceil_div(len(block), workers)))


def _mark(cupy: Any, stream: Any) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event


def _empty_pinned(shape: tuple[int, int], dtype: DType) -> Array:
    return importlib.import_module("cupyx").empty_pinned(shape, dtype)
