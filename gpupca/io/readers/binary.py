"""The bare formats of the nearest-neighbour benchmarks, which have no library of their own."""

import struct
from collections.abc import Iterator

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.ranges import first_true
from gpupca.io.paths import Location, size_of
from gpupca.io.readers.shard import (
    EMPTY,
    BadFile,
    Shard,
    check_array,
    check_length,
    mapped,
    preallocated,
)

VECS_DTYPES = {".fvecs": "<f4", ".bvecs": "u1"}
BIN_DTYPES = {".fbin": "<f4", ".f16bin": "<f2", ".u8bin": "u1", ".i8bin": "i1"}


def read_vecs(stored: str, path: Location, key: str | None) -> Shard:
    """Each row is an int32 d, then d values."""
    size, dtype = size_of(path), np.dtype(stored)
    if not size:
        return EMPTY
    _, d = check_array(path, (1, *_header(path, "<i")), dtype)
    row_bytes = 4 + d * dtype.itemsize
    n = size // row_bytes

    def read() -> Iterator[HostArray]:
        first = 0
        for raw in mapped(path, 0, (n, row_bytes), np.dtype(np.uint8)):
            widths = raw[:, :4].view("<i4")[:, 0]
            if (row := first_true(widths != d)) is not None:
                raise BadFile(f"row {first + row:,} of {path} has {widths[row]} values, not {d}")
            yield raw[:, 4:].view(dtype)
            first += len(raw)

    if size % row_bytes:
        for _ in read():  # a ragged row would also leave bytes over
            pass
        raise BadFile(f"{path} is truncated: it ends in row {n:,}, which should have {d} values")
    return Shard(n, d, dtype, lambda: [read()])


def read_bin(stored: str, path: Location, key: str | None) -> Shard:
    """uint32 n and d, then the rows."""
    dtype = np.dtype(stored)
    n, d = check_array(path, _header(path, "<II"), dtype)
    check_length(path, size_of(path) - 8, n, d * dtype.itemsize)
    return preallocated(path, Shard(n, d, dtype, lambda: [mapped(path, 8, (n, d), dtype)]))


def _header(path: Location, layout: str) -> tuple[int, ...]:
    with path.open("rb") as file:
        raw = file.read(struct.calcsize(layout))
    if len(raw) < struct.calcsize(layout):
        raise BadFile(f"{path} is truncated: it ends before row 0")
    return struct.unpack(layout, raw)
