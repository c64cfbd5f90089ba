"""Host rows to and from a card, through pairs of pinned buffers.

While the card works on one block, the next crosses the bus and the one after is being read.
"""

import importlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.backends.cuda.card import Card
from gpupca.base.dtypes import Array, DType
from gpupca.base.ranges import ceil_div, slices
from gpupca.inputs import Matrix

COPY_THREADS = 8  # one core copies memory several times slower than the bus carries it
MIN_THREAD_BYTES = 1 << 20


@contextmanager
def uploads(card: Card, matrix: Matrix, block_rows: int) -> Iterator[Iterator[tuple[slice, Array]]]:
    """Blocks on the device, in order. Each may be used on the current stream until the next."""
    cupy, (n, d) = card.xp, matrix.shape
    shape, dtype = (min(block_rows, n), d), card.device_dtype(matrix.dtype)
    slots = range(min(2, ceil_div(n, block_rows)))
    pinned = [_empty_pinned(shape, dtype) for _ in slots]
    landed = [cupy.empty(shape, dtype) for _ in slots]
    compute, copy = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)

    def blocks(pool: ThreadPoolExecutor) -> Iterator[tuple[slice, Array]]:
        # Pooled memory may still be in use by work queued earlier.
        consumed = [_mark(cupy, compute) for _ in slots]
        copied: list[Any] = [None for _ in slots]
        spans = list(slices(n, block_rows))
        reading = _start_reading(pool, matrix, spans[0], pinned[0])
        for index, rows in enumerate(spans):
            slot, count = index % 2, rows.stop - rows.start
            for part in reading:
                part.result()
            copy.wait_event(consumed[slot])
            landed[slot][:count].set(pinned[slot][:count], stream=copy)
            copied[slot] = _mark(cupy, copy)
            if index + 1 < len(spans):
                if copied[1 - slot] is not None:
                    copied[1 - slot].synchronize()
                reading = _start_reading(pool, matrix, spans[index + 1], pinned[1 - slot])
            compute.wait_event(copied[slot])
            yield rows, landed[slot][:count]
            consumed[slot] = _mark(cupy, compute)

    try:
        with ThreadPoolExecutor(COPY_THREADS) as pool:
            yield blocks(pool)
    finally:
        copy.synchronize()  # CuPy does not keep a buffer alive for a copy in flight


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
            self._out.write(rows, buffer.astype(self._out.dtype, copy=False))


def _start_reading(
    pool: ThreadPoolExecutor, matrix: Matrix, rows: slice, into: Array
) -> list[Future[None]]:
    def read(part: slice) -> None:
        source = matrix.host(slice(rows.start + part.start, rows.start + part.stop))
        np.copyto(into[part], source, casting="unsafe")

    count = rows.stop - rows.start
    workers = min(COPY_THREADS, threads.available(), into[:count].nbytes // MIN_THREAD_BYTES)
    return [pool.submit(read, part) for part in slices(count, ceil_div(count, max(workers, 1)))]


def _mark(cupy: Any, stream: Any) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event


def _empty_pinned(shape: tuple[int, int], dtype: DType) -> Array:
    return importlib.import_module("cupyx").empty_pinned(shape, dtype)
