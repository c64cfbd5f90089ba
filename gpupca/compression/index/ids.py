"""The ids that users give their rows: whole numbers, or text."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.inputs.matrix import unmasked


def as_ids(given: Any, name: str = "ids") -> HostArray:
    """From one id, or any collection of them. Text is an array of Python's own strings."""
    if hasattr(given, "to_pylist"):  # Arrow's numbers with gaps would become floats
        given = given.to_pylist() if given.null_count else given.to_numpy(zero_copy_only=False)
    if not hasattr(given, "__array__"):
        given = given.tolist() if hasattr(given, "tolist") else given
        is_one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
        given = np.fromiter([given] if is_one else given, object)
    values = np.atleast_1d(unmasked(given.cpu() if hasattr(given, "cpu") else given))
    if values.ndim > 1:
        raise ValueError(f"{name} must be a flat list, not of shape {values.shape}")
    if values.dtype.kind in "iu":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    items = values.tolist() if values.dtype.kind not in "mM" else list(values)
    kinds = set(map(type, items))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return values.astype(object, copy=False)
    if odd := {k for k in kinds if not issubclass(k, Integral) or issubclass(k, bool)}:
        blamed = {kind for kind in odd if not issubclass(kind, str)} or odd
        shown = next(item for item in items if type(item) in blamed)
        raise ValueError(f"{name} must be all whole numbers or all text; one is {shown!r}")
    low, high = min(items, default=0), max(items, default=0)
    if low < (-(2**63) if high < 2**63 else 0) or high >= 2**64:
        raise ValueError(f"{name} that are numbers must fit in 64 bits; pass others as text")
    return np.array(items, np.int64 if high < 2**63 else np.uint64)


class Lookup:
    """Finds ids by a binary search: of the numbers themselves, or of the hashes of text."""

    def __init__(self, ids: HostArray) -> None:
        keys = _keys(ids)
        self.ids, self._order = ids, np.argsort(keys)
        self._keys = keys[self._order]

    def find(self, wanted: HostArray) -> tuple[HostArray, HostArray]:
        """For each match, its place among those wanted and among its own ids."""
        keys = _keys(wanted)
        starts = self._keys.searchsorted(keys)
        counts = self._keys.searchsorted(keys, "right") - starts
        places = np.arange(len(keys)).repeat(counts)
        rows = self._order[np.arange(len(places)) + (starts + counts - counts.cumsum())[places]]
        is_same = self.ids[rows] == wanted[places]
        return places[is_same], rows[is_same]

    def check_distinct(self) -> None:
        suspects = self.ids[self._order[1:][self._keys[1:] == self._keys[:-1]]]
        for id in map(as_ids, suspects):
            if len(self.find(id)[0]) > 1:
                raise ValueError(f"the id {id.item()!r} is given more than once")


def _keys(ids: HostArray) -> HostArray:
    if ids.dtype == object:
        return np.fromiter(map(hash, ids.tolist()), np.int64, len(ids))
    return ids.astype(np.int64, copy=False)
