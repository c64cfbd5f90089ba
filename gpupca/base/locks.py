"""One lock for each object that threads may update. It is kept outside, so is never pickled."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

Owner = TypeVar("Owner")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_locks: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a thread that held one does not exist in the child
    os.register_at_fork(after_in_child=_locks.clear)


def lock_of(owner: object) -> Any:
    return _locks.get(owner) or _locks.setdefault(owner, threading.RLock())


def locked(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    @functools.wraps(method)
    def in_turn(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with lock_of(self):
            return method(self, *args, **kwargs)

    return in_turn
