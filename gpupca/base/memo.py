"""Things worked out from an object, and kept beside it: not in it, where they would be pickled."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Value = TypeVar("Value")

_memos: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


def remembered(
    owner: object,
    key: object,
    build: Callable[[], Value],
    is_current: Callable[[Value], bool] = lambda _: True,
) -> Value:
    """`build()`, kept while `owner` lives. It must not refer to `owner`, or neither would go."""
    memo = _memos.setdefault(owner, {})
    value: Value | None = memo.get(key)
    if value is None or not is_current(value):
        value = memo[key] = build()
    return value
