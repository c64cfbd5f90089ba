"""Arrays that callers are given, and may edit in place. Knowing when none is out spares a model
comparing its arrays on every call."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

import numpy as np

from gpupca.base.dtypes import HostArray

_views: WeakValueDictionary[int, HostArray] = WeakValueDictionary()
_latest = object()


def lend(array: HostArray) -> HostArray:
    """A view of it. By way of a memoryview, so that views of this view keep it alive."""
    global _latest
    view = _views.setdefault(id(array), np.asarray(array.data))
    _latest = object()
    return view


def stamp(arrays: Iterable[HostArray]) -> object:
    """If two stamps of these arrays are the same object, no caller has edited them in between."""
    latest = _latest
    return object() if _views and any(id(array) in _views for array in arrays) else latest
