"""Parts of files, decoded side by side in bounded memory, and given out in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")

MOST_WORKERS = 16  # each holds some 60 MB while it decodes a batch
BYTES_A_WORKER, MOST_BYTES = 96 << 20, 512 << 20  # of batches that are waiting to be taken
FIRST_PART_ITEMS = 2  # it may hold so many whatever the others hold, or nothing could move


@dataclass(eq=False)
class _Part(Generic[Item]):
    source: Iterator[Item]
    ready: deque[tuple[Item, int]] = field(default_factory=deque)  # each with its bytes
    is_busy: bool = False
    is_done: bool = False
    error: BaseException | None = None


def in_order(
    parts: Iterable[Iterator[Item]], workers: int, size_of: Callable[[Item], int]
) -> Iterator[Item]:
    """As `itertools.chain`, and an error too is raised in its turn. Parts must be lazy."""
    workers = min(workers, MOST_WORKERS)
    with ThreadPoolExecutor(workers, "gpupca-reader") as pool:
        reader = _Reader(iter(parts), workers, size_of, pool)
        try:
            while (item := reader.take()) is not None:
                yield item
        finally:
            reader.stop()


class _Reader(Generic[Item]):
    """A thread decodes one item and is given another, or none. So none ever waits for the
    caller, who may have dropped the stream without closing it."""

    def __init__(
        self,
        coming: Iterator[Iterator[Item]],
        workers: int,
        size_of: Callable[[Item], int],
        pool: ThreadPoolExecutor,
    ) -> None:
        self._coming, self._workers, self._size_of, self._pool = coming, workers, size_of, pool
        self._open: deque[_Part[Item]] = deque()
        self._room = min(workers * BYTES_A_WORKER, MOST_BYTES)
        self._changed = threading.Condition()

    def take(self) -> Item | None:
        while self._open_more():
            first = self._open[0]
            with self._changed:
                self._start_work()
                self._changed.wait_for(lambda: first.ready or first.is_done)  # noqa: B023
                if first.ready:
                    item, size = first.ready.popleft()
                    self._room += size
                    self._start_work()
                    return item
                self._open.popleft()
            if first.error:
                raise first.error
        return None

    def stop(self) -> None:
        with self._changed:
            self._open.clear()

    def _open_more(self) -> bool:
        """One more than there are threads, so that a thread that ends its part has another."""
        more: list[_Part[Item]] = []
        try:
            for source in itertools.islice(self._coming, self._workers + 1 - len(self._open)):
                more.append(_Part(source))
        except Exception as error:
            more.append(_Part(iter(()), is_done=True, error=error))
        with self._changed:
            self._open += more
        return bool(self._open)

    def _start_work(self) -> None:
        idle = self._workers - sum(part.is_busy for part in self._open)
        for at, part in enumerate(self._open):
            has_room = self._room > 0 or (not at and len(part.ready) < FIRST_PART_ITEMS)
            if idle and has_room and not (part.is_busy or part.is_done):
                part.is_busy, idle = True, idle - 1
                self._pool.submit(self._advance, part)

    def _advance(self, part: _Part[Item]) -> None:
        item = None
        try:
            item = next(part.source, None)
        except BaseException as error:
            part.error = error
        with self._changed:
            part.is_busy, part.is_done = False, item is None
            if item is not None:
                part.ready.append((item, size := self._size_of(item)))
                self._room -= size
            self._changed.notify()
            self._start_work()
