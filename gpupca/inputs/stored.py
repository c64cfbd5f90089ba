"""Chunked arrays on disk, such as h5py's and Zarr's, where any read unpacks whole chunks."""

import math
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.ranges import ceil_div, slices
from gpupca.inputs.matrix import unmasked

TALL_ROWS = 8192  # a fit reads some thousands of rows at a time
BAND_VALUES = 1 << 25  # of a row of chunks that is held in memory


def has_tall_chunks(data: Any) -> bool:
    """If so, reading it a block of rows at a time would unpack each chunk again for each."""
    height = _chunk_shape(data)[0]
    return height > TALL_ROWS or height * data.shape[1] > BAND_VALUES


def is_unwritten(data: Any) -> bool:
    """Of part of an h5py data set, as when its writer died. HDF5 gives its fill value there."""
    if data.is_virtual:
        is_whole = sum(s.vspace.get_select_npoints() for s in data.virtual_sources()) >= data.size
    elif data.chunks:
        is_whole = data.id.get_num_chunks() >= math.prod(map(ceil_div, data.shape, data.chunks))
    else:
        is_whole = data.id.get_storage_size() or not data.size
    return not is_whole


def row_blocks(data: Any, values: int) -> Iterator[HostArray]:
    """All the rows, about so many values at a time, with no chunk unpacked twice."""
    (n, d), (height, width) = data.shape, _chunk_shape(data)
    if height * d <= BAND_VALUES:
        for rows in slices(n, max(1, values // (d * height)) * height):
            yield unmasked(data[rows])
        return
    for band in slices(n, height):
        shape = band.stop - band.start, d
        with tempfile.TemporaryFile() as spool:
            for columns in slices(d, max(1, values // (height * width)) * width):
                spool.write(np.ascontiguousarray(unmasked(data[band, columns]).T).data)
            spool.flush()
            for rows in slices(shape[0], BAND_VALUES // d):
                yield np.array(np.memmap(spool, data.dtype, "r", 0, shape, "F")[rows])


def _chunk_shape(data: Any) -> tuple[int, int]:
    chunks = getattr(data, "chunks", None)
    if isinstance(chunks, tuple) and len(chunks) == 2 and all(isinstance(c, int) for c in chunks):
        return max(1, min(chunks[0], data.shape[0])), max(1, chunks[1])
    return 1, 1
