"""An HDF5 data set in parts that threads can read side by side.

h5py reads under one lock, and decompresses under it too. So contiguous rows are mapped, and
gzip's chunks are fetched as they are stored and given to zlib. All else is left to h5py.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpupca.base.dtypes import DType, HostArray
from gpupca.base.extras import h5py
from gpupca.base.ranges import ceil_div, slices
from gpupca.inputs import stored
from gpupca.io.paths import Location, local
from gpupca.io.readers.shard import DECODED_VALUES, mapped

Opener: TypeAlias = Callable[[], AbstractContextManager[Any]]

GZIP, SHUFFLE = 1, 2  # HDF5's numbers for these filters


def parts_of(
    path: Location, data: Any, opened: Opener
) -> Callable[[], Iterable[Iterator[HostArray]]]:
    """As `Shard.parts`. `opened` gives the data set again."""
    (n, d), dtype, chunk, filters = data.shape, data.dtype, data.chunks, filters_of(data)
    is_plain = Path(data.file.filename) == local(path) and data.id.get_type() == h5py.h5t.py_create(
        dtype
    )
    if is_plain and n and data.id.get_storage_size() and (start := data.id.get_offset()):
        return lambda: [mapped(local(path), start, (n, d), dtype)]

    def by_h5py() -> Iterator[HostArray]:
        with opened() as data:
            yield from stored.row_blocks(data, DECODED_VALUES)

    def inflated(rows: slice) -> Iterator[HostArray]:
        block = np.empty((rows.stop - rows.start, d), dtype)
        with opened() as data:
            for band in slices(len(block), chunk[0]):
                for columns in slices(d, chunk[1]):
                    corner, into = (rows.start + band.start, columns.start), block[band, columns]
                    values = _unpacked(data.id.read_direct_chunk(corner), filters, chunk, dtype)
                    into[...] = values[: len(into), : into.shape[1]]
        yield block

    if (
        is_plain
        and h5py.version.version_tuple >= (3, 16)  # earlier ones fetch a chunk without the lock
        and filters in ([GZIP], [SHUFFLE, GZIP])
        and chunk[0] * d <= stored.BAND_VALUES
        and data.id.get_num_chunks() == ceil_div(n, chunk[0]) * ceil_div(d, chunk[1])
    ):
        height = max(1, DECODED_VALUES // (d * chunk[0])) * chunk[0]
        return lambda: map(inflated, slices(n, height))
    return lambda: [by_h5py()]


def filters_of(data: Any) -> list[int]:
    settings = data.id.get_create_plist()
    return [settings.get_filter(at)[0] for at in range(settings.get_nfilters())]


def _unpacked(
    chunk: tuple[int, bytes], filters: list[int], shape: tuple[int, int], dtype: DType
) -> HostArray:
    skipped, packed = chunk  # the first has a bit for each filter that it did not go through
    applied = [number for at, number in enumerate(filters) if not skipped >> at & 1]
    if GZIP in applied:
        packed = zlib.decompress(packed, bufsize=math.prod(shape) * dtype.itemsize)
    raw = np.frombuffer(packed, np.uint8)
    if SHUFFLE in applied:  # the first bytes of all the values, then the second, and so on
        raw = np.stack(list(raw.reshape(dtype.itemsize, -1)), axis=1)
    return raw.view(dtype).reshape(shape)
