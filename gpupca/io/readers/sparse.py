"""Sparse matrices in files, as blocks of CSR rows."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from gpupca.base.dtypes import DType, HostArray, result_dtype
from gpupca.base.ranges import ceil_div, slices
from gpupca.io.paths import Location
from gpupca.io.readers.shard import DECODED_VALUES, BadFile, Shard, check_array

# Opens the file, and gives its 1-D arrays by SciPy's names. Each is sliced only from start to end.
Opener: TypeAlias = Callable[[], AbstractContextManager[Any]]

LAYOUTS = ("csr", "csc", "coo")
EMPTY_ROWS, ROWS_AN_ENTRY = 1 << 24, 1024  # they take no room in a file, but do take time
MOST_ROWS = 1 << 20  # in a block, however few their entries


def shard(
    path: Location, layout: str, shape: Any, dtype: DType, count: int, opened: Opener
) -> Shard:
    """`count` is the number of entries."""
    if layout not in LAYOUTS:
        raise BadFile(f"{path} holds a sparse matrix as {layout[:20]!r}; save it as CSR")
    n, d = check_array(path, [int(size) for size in shape], dtype)

    if n > EMPTY_ROWS + ROWS_AN_ENTRY * count:
        raise BadFile(
            f"{path} claims {n:,} rows for {count:,} entries; the limit is {EMPTY_ROWS:,} rows, "
            f"and {ROWS_AN_ENTRY:,} more for each entry"
        )

    def batches() -> Iterator[Any]:
        with opened() as arrays:
            if layout == "csr":
                yield from (block for _, block in _lines(arrays, n, d, count))
            else:
                yield from _regrouped(_entries(arrays, layout, n, d, count), n, d, count, dtype)

    return Shard(n, d, dtype, lambda: [batches()], entries=count)


def _lines(arrays: Any, lines: int, width: int, count: int) -> Iterator[tuple[int, Any]]:
    """Blocks of compressed lines as CSR, each with the number of its first."""
    import scipy.sparse

    starts, first = arrays["indptr"][0 : lines + 1].astype(np.int64), 0
    if len(starts) != lines + 1 or starts[0] or starts[-1] > count or (np.diff(starts) < 0).any():
        raise ValueError("its indptr does not match its shape and entries")
    while first < lines:
        stop = int(np.searchsorted(starts, starts[first] + DECODED_VALUES, "right")) - 1
        stop = min(max(stop, first + 1), first + MOST_ROWS)
        span = slice(int(starts[first]), int(starts[stop]))
        parts = _native(arrays["data"][span]), arrays["indices"][span]
        own_starts = starts[first : stop + 1] - span.start
        block = scipy.sparse.csr_array((*parts, own_starts), shape=(stop - first, width))
        block.check_format()  # SciPy trusts the indices from here on
        yield first, block
        first = stop


def _entries(
    arrays: Any, layout: str, n: int, d: int, count: int
) -> Iterator[tuple[HostArray, ...]]:
    """Values, rows and columns, some at a time."""
    if layout == "csc":
        for first, block in _lines(arrays, d, n, count):
            entries = block.tocoo()
            yield entries.data, entries.col, entries.row + first
    else:
        for span in slices(count, DECODED_VALUES):
            yield _native(arrays["data"][span]), arrays["row"][span], arrays["col"][span]


def _regrouped(
    entries: Iterator[tuple[HostArray, ...]], n: int, d: int, count: int, dtype: DType
) -> Iterator[Any]:
    """A row's entries lie all over the file, so they are first sorted into blocks, on disk."""
    import scipy.sparse

    height = min(MOST_ROWS, ceil_div(n, max(1, ceil_div(count, DECODED_VALUES))))
    places: dict[int, list[int]] = defaultdict(list)
    with tempfile.TemporaryFile() as spool:
        for values, rows, columns in entries:
            if len(rows) and not 0 <= rows.min() <= rows.max() < n:
                raise ValueError("a row number is out of range")
            order = np.argsort(rows // height, kind="stable")
            blocks, firsts = np.unique(rows[order] // height, return_index=True)
            for block, own in zip(blocks.tolist(), np.split(order, firsts[1:]), strict=False):
                places[block].append(spool.tell())
                for array in (values, rows, columns):
                    np.save(spool, array[own])
        for block, span in enumerate(slices(n, height)):
            parts = [[_native(np.empty(0, dtype)), np.empty(0, np.int32), np.empty(0, np.int32)]]
            for place in places[block]:
                spool.seek(place)
                parts.append([np.load(spool) for _ in range(3)])
            values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
            shape = span.stop - span.start, d
            yield scipy.sparse.csr_array((values, (rows - span.start, columns)), shape=shape)


def _native(values: HostArray) -> HostArray:
    """In a dtype that SciPy has."""
    dtype = values.dtype
    return values.astype(result_dtype(dtype) if dtype.kind == "f" else dtype.newbyteorder("="))
