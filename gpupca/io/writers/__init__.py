"""One module for each format of results. Each writes batches, and returns the number of rows."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from gpupca.base.dtypes import DType, HostArray
from gpupca.inputs import Matrix
from gpupca.io.atomic import new_file
from gpupca.io.readers import ENDINGS
from gpupca.io.readers.shard import Kept, ending
from gpupca.io.writers import npy, parquet

PARQUET_ENDINGS = (".parquet", ".pq")
WRITERS: dict[str, Callable[[BinaryIO, Iterable[HostArray], int, DType, Kept | None], int]] = {
    ".npy": npy.write,
    **dict.fromkeys(PARQUET_ENDINGS, parquet.write),
}


def write_rows(
    path: Path, batches: Iterable[Matrix], width: int, dtype: DType, kept: Kept | None = None
) -> int:
    """In the format that the name says, or as .npy if it says none."""
    suffix = ending(path)
    if suffix in ENDINGS and suffix not in WRITERS:
        raise ValueError(f"the output is written as .npy or Parquet, so {path} would mislead")
    with new_file(path) as file:
        write = WRITERS.get(suffix, npy.write)
        return write(file, (batch.data for batch in batches), width, dtype, kept)
