"""A file that is read by ranges of bytes, several of them ahead of the reader."""

import bisect
import io
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gpupca.base.ranges import ceil_div

PIECE_BYTES = 1 << 16, 1 << 24  # the least and the most
AHEAD, HELD_BYTES = 4, 1 << 26  # pieces of each run; and about the most for all runs
REQUESTS = 8


class RangedFile(io.RawIOBase):
    def __init__(
        self, fetch: Callable[[int, int], bytes], size: int, planned: Sequence[range] | None
    ) -> None:
        """Each `planned` run is fetched ahead from its start. Other bytes are fetched as asked for.

        With no plan, the whole is one run, which is fetched ahead once its start is passed.
        """
        self._fetch, self._size, self._at, self._is_planned = fetch, size, 0, planned is not None
        self._runs = sorted([range(size)] if planned is None else planned, key=lambda r: r.start)
        least, most = PIECE_BYTES
        self._piece = max(least, min(most, HELD_BYTES // (AHEAD * len(self._runs) or 1)))
        self._held: list[dict[int, Future[bytes]]] = [{} for _ in self._runs]
        self._pool = ThreadPoolExecutor(REQUESTS, "gpupca-fetch")
        for run in range(len(planned or ())):
            self._pieces_from(run, 0)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        at, stop = self._at, min(self._at + len(buffer), self._size)
        if at >= stop:
            return 0
        run = bisect.bisect(self._runs, at, key=lambda run: run.start) - 1
        if run >= 0 and at in self._runs[run] and (self._is_planned or at >= PIECE_BYTES[1] // 2):
            number, within = divmod(at - self._runs[run].start, self._piece)
            found = memoryview(self._pieces_from(run, number).result())[within : within + stop - at]
        else:
            found = memoryview(self._fetch(at, stop))
        buffer[: len(found)] = found
        self._at += len(found)
        return len(found)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._held = []
        super().close()

    def _pieces_from(self, run: int, first: int) -> Future[bytes]:
        own, held = self._runs[run], self._held[run]

        def request(number: int) -> Future[bytes]:
            start = own.start + number * self._piece
            return self._pool.submit(self._fetch, start, min(start + self._piece, own.stop))

        wanted = range(first, min(first + AHEAD, ceil_div(len(own), self._piece)))
        self._held[run] = {number: held.get(number) or request(number) for number in wanted}
        return self._held[run][first]
