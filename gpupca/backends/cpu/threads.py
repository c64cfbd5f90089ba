"""Work on threads, within the limits that the caller has set for BLAS."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from gpupca.inputs import Matrix

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_WORKERS = 32  # beyond this the threads queue for the interpreter lock

_lock = threading.Lock()
_holders = 0
_limiter: Any = None
_threads_before = 1


def available(*touched: Matrix | None) -> int:
    """For work on these: the threads that BLAS may use, so that limits on it hold here too."""
    if any(matrix is not None and matrix.is_thread_bound for matrix in touched):
        return 1
    with _lock:
        return _threads_before if _holders else _blas_threads()


def ordered(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Iterator[Result]:
    """`map` on threads. Few results are held at a time, and their order never varies."""
    if workers <= 1:
        yield from map(function, tasks)
        return
    function = np.errstate(all="ignore")(function)  # a new thread starts with NumPy's defaults
    pending: deque[Future[Result]] = deque()
    with single_threaded_blas(), ThreadPoolExecutor(workers) as pool:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_lanes(
    function: Callable[..., None], workers: Sequence[object], lanes: Sequence[Sequence[Task]]
) -> None:
    """Give each worker a thread, and there call `function(worker, task)` on its lane's tasks."""
    stopped = threading.Event()  # so that an error, or Ctrl-C, does not wait for the whole job

    def run(lane: int) -> None:
        try:
            for task in lanes[lane]:
                if not stopped.is_set():
                    function(workers[lane], task)
        except BaseException:
            stopped.set()
            raise

    with ThreadPoolExecutor(len(lanes)) as pool:
        others = [pool.submit(run, lane) for lane in range(1, len(lanes))]
        run(0)
    for other in others:
        other.result()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The limit is process-wide, so the first to enter sets it and the last to leave lifts it."""
    global _holders, _limiter, _threads_before
    with _lock:
        if not _holders:
            _threads_before = _blas_threads()
            _limiter = _blas().limit(limits=1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limiter.restore_original_limits()


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    counts = (library.num_threads for library in _blas().lib_controllers)
    return int(min(counts, default=os.cpu_count() or 1))
