"""One module for each format of results. Each writes batches, and returns the number of rows."""

from collections.abc import Iterable, Sequence

from gpupca.base.dtypes import DType, HostArray
from gpupca.inputs import Kept
from gpupca.io.atomic import new_file
from gpupca.io.paths import Location
from gpupca.io.readers import ENDINGS
from gpupca.io.readers.shard import ending
from gpupca.io.writers import csv, npy, parquet
from gpupca.io.writers.tables import as_tables

PARQUET_ENDINGS = (".parquet", ".pq")
TABLE_WRITERS = {".csv": csv.write_tables, **dict.fromkeys(PARQUET_ENDINGS, parquet.write_tables)}


def write_rows(
    path: Location,
    blocks: Iterable[HostArray],
    width: int,
    dtype: DType,
    kept: Kept | None = None,
    names: Sequence[str] | None = None,
    kind: str | None = None,
) -> int:
    """In the format that the name says, or as .npy if it says none.

    With `names`, each value has a column of its own. CSV is written only so. Parquet is marked
    as this `kind` of output.
    """
    suffix = ending(path)
    if suffix in ENDINGS and suffix not in (".npy", *PARQUET_ENDINGS, *[".csv"] * bool(names)):
        formats = ".npy or Parquet, and scores also as .csv"
        raise ValueError(f"the output is written as {formats}; so {path} would mislead")
    with new_file(path) as file:
        if suffix in TABLE_WRITERS:
            return TABLE_WRITERS[suffix](file, *as_tables(blocks, width, dtype, kept, names), kind)
        return npy.write(file, blocks, width, dtype, kept)
