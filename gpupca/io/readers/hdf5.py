"""HDF5."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpupca.dtypes import Array, is_real
from gpupca.extras import require
from gpupca.io.readers.shard import DECODED_VALUES, MAPPED_VALUES, Shard, check_array, pick
from gpupca.ranges import slices


def read(path: Path, key: str | None) -> Shard:
    h5py = require("h5py", "formats")
    tables = []

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.ndim == 2 and is_real(item.dtype):
            tables.append(name)

    with h5py.File(path, "r") as file:
        file.visititems(note)
        name = pick(path, tables, key, "2-D data set")
        dtype, chunks = file[name].dtype, file[name].chunks
        n, d = check_array(path, file[name].shape, dtype)

    def batches() -> Iterator[Array]:
        # Whole chunks where they fit, so that none is decompressed twice.
        unit = chunks[0] if chunks and chunks[0] * d <= MAPPED_VALUES else 1
        with h5py.File(path, "r") as file:
            for rows in slices(n, max(1, DECODED_VALUES // (d * unit)) * unit):
                yield file[name][rows]

    def picked(numbers: Array) -> Iterator[Array]:
        with h5py.File(path, "r") as file:
            yield from (file[name][numbers[s]] for s in slices(len(numbers), DECODED_VALUES // d))

    return Shard(n, d, dtype, batches, pick=picked)
