"""Work on threads, within the limits of the container and those that the caller set for BLAS."""

import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from gpupca.backends.cpu import limits
from gpupca.backends.cpu.convert import keeps_subnormals
from gpupca.base.locks import lock_of
from gpupca.inputs import Matrix

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_WORKERS = 32  # beyond this the threads queue for the interpreter lock
MOST_HELPERS = MAX_WORKERS**2  # so that no caller's work waits for another's


def available(*touched: Matrix | None) -> int:
    """For work on these: the threads that BLAS may use, so that limits on it hold here too."""
    if any(matrix is not None and matrix.is_thread_bound for matrix in touched):
        return 1
    return min(_limit.callers_threads(), limits.cores(), MAX_WORKERS)


def ordered(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Iterator[Result]:
    """`map` on threads, for short tasks. Few results are held at a time."""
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


def run_workers(
    function: Callable[..., None], workers: Sequence[object], queues: Sequence[Iterable[Task]]
) -> None:
    """Give each worker a thread, and there call `function(worker, task)` on its queue's tasks.

    Queues that are one iterator share its tasks. An error, or Ctrl-C, ends all at their next task.
    """
    stopped = threading.Event()

    @np.errstate(all="ignore")
    def run(at: int) -> None:
        try:
            for task in queues[at]:
                if stopped.is_set():
                    return
                function(workers[at], task)
        except BaseException:
            stopped.set()
            raise

    others: list[Future[None]] = []
    try:
        for at in range(1, len(queues)):
            others.append(_helpers(MOST_HELPERS, keeps_subnormals()).submit(run, at))
        run(0)
        for other in others:
            other.result()
    except BaseException:
        stopped.set()
        wait(others)  # they may be reading the caller's buffer
        raise


class Later(Generic[Result]):
    """The result of a function that has no side effects, which a helper works out meanwhile.

    If the helper fails, or is lost in a fork, whoever asks next works it out.
    """

    def __init__(self, function: Callable[[], Result], helpers: int = 0) -> None:
        """Up to `helpers` such functions run at a time. With none, it is called now."""
        self._function: Callable[[], Result] | None = function
        if helpers:
            _helpers(helpers, keeps_subnormals()).submit(self.result)
        else:
            self.result()

    @classmethod
    def of(cls, result: Result) -> "Later[Result]":
        return cls(lambda: result)

    def result(self) -> Result:
        with lock_of(self):
            if self._function:
                self._result, self._function = self._function(), None
        return self._result


@functools.cache
def _helpers(most: int, keeps_subnormals: bool) -> ThreadPoolExecutor:
    """Threads that stay, since starting one takes as long as multiplying a small batch.

    Each inherits its starter's treatment of subnormals, so there is a set for either.
    """
    return ThreadPoolExecutor(most, "gpupca")  # none is started while one is idle


def run_each(function: Callable[[Task], None], tasks: Sequence[Task], workers: int = 0) -> None:
    """In any order, and by default on as many threads as there are cores for."""
    workers = workers or (min(available(), len(tasks)) if len(tasks) > 1 else 1)
    run_workers(lambda _, task: function(task), range(workers), [iter(tasks)] * workers)


def single_threaded_blas(is_wanted: bool = True) -> AbstractContextManager[None]:
    return _limit.at_most(1) if is_wanted else _NO_LIMIT


def for_factoring(columns: int) -> AbstractContextManager[None]:
    """A small matrix takes one thread, or NumPy's and SciPy's would spin beside each other."""
    return single_threaded_blas(columns <= 1024)


def blas_within_quota() -> AbstractContextManager[None]:
    """BLAS starts a thread for each of the host's cores, which a container may not have."""
    cores = limits.cores()
    is_over = cores < _HOST_CORES and cores < _limit.callers_threads()
    return _limit.at_most(cores) if is_over else _NO_LIMIT


class _BlasLimit:
    """BLAS's setting is process-wide, so the lowest that any job holds is in force."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: list[int] = []
        self._before: dict[Any, int] = {}

    def callers_threads(self) -> int:
        with self._lock:
            return min(
                (self._before if self._held else _blas_threads()).values(), default=_HOST_CORES
            )

    @contextmanager
    def at_most(self, count: int) -> Iterator[None]:
        with self._lock:
            if not self._held:
                self._before = _blas_threads()
            self._held.append(count)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                if count in self._held:  # unless this is a child that was forked meanwhile
                    self._held.remove(count)
                    self._apply()

    def after_fork(self) -> None:
        """The threads that held the lock, or a limit, do not exist in the child."""
        self._lock = threading.Lock()
        if self._held:
            self._held = []
            self._apply()

    def _apply(self) -> None:
        for library, before in self._before.items():
            library.set_num_threads(min([before, *self._held]))


@functools.cache
def _blas(has_scipy: bool) -> list[Any]:
    """SciPy loads one of its own."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _blas_threads() -> dict[Any, int]:
    return {library: library.num_threads for library in _blas("scipy.linalg" in sys.modules)}


_HOST_CORES = os.cpu_count() or 1
_NO_LIMIT = nullcontext()
_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.after_fork)
    os.register_at_fork(after_in_child=_helpers.cache_clear)
