"""Making a fork wait for another thread's BLAS call or import. In the midst of the first, OpenBLAS
hangs the parent; in the midst of the second, Python hangs the child."""

import concurrent.futures.thread  # noqa: F401  # so that its own hook takes its lock after this one
import os
import threading
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager, suppress
from pathlib import Path

PATIENCE = 20  # seconds, in case the other thread is itself waiting for the one that forks

_changed = threading.Condition(_lock := threading.RLock())
_depths: dict[int, int] = {}  # for each thread
_waiting: set[int] = set()  # the threads that are about to fork
_was_forked = False


class held_off(ContextDecorator):  # a class, since a generator would take as long as one row does
    def __enter__(self) -> None:
        _deepen(1)

    def __exit__(self, *_: object) -> None:
        _deepen(-1)


@contextmanager
def allowed() -> Iterator[None]:
    """Within `held_off`, around long work that is neither."""
    depth = _depths.get(threading.get_ident(), 0)
    _deepen(-depth)
    try:
        yield
    finally:
        _deepen(depth)


def is_child() -> bool:
    """Whether this process is a fork. Linux knows even of one from before gpupca was imported."""
    with suppress(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return _was_forked or bool(flags & 0x40)  # PF_FORKNOEXEC
    return _was_forked


def _deepen(by: int) -> None:
    with _lock:
        if (depth := _depths.pop(own := threading.get_ident(), 0) + by) > 0:
            _depths[own] = depth
        elif _waiting:
            _changed.notify_all()
            _changed.wait_for(lambda: not _waiting or _depths, 0.1)  # or it would seldom get in


def _before_fork() -> None:
    _changed.acquire()
    _waiting.add(own := threading.get_ident())
    _changed.wait_for(lambda: _depths.keys() <= {own}, PATIENCE)


def _in_parent() -> None:
    _waiting.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed, _lock, _was_forked
    _was_forked = True
    _changed = threading.Condition(_lock := threading.RLock())
    _waiting.clear()
    for thread in _depths.keys() - {threading.get_ident()}:
        del _depths[thread]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
