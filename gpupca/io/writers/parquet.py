"""A Parquet file written a batch at a time: the kept columns, and a fixed-size list of numbers."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from gpupca.base.dtypes import DType, HostArray
from gpupca.base.extras import require
from gpupca.base.ranges import slices
from gpupca.io.kept import check_names, in_step
from gpupca.io.readers.shard import DECODED_VALUES, Kept

VECTORS = "embedding"
GROUP_ROWS = 16_384  # so that a search reads little beside the rows that it wants


def write(
    file: BinaryIO, batches: Iterable[HostArray], width: int, dtype: DType, kept: Kept | None
) -> int:
    pa = require("pyarrow", "formats")
    if not width:
        raise ValueError("Parquet cannot hold vectors of no values")
    schema, take = (kept.schema, in_step(kept)) if kept else (pa.schema([]), None)
    check_names(schema, [VECTORS])
    schema = schema.append(pa.field(VECTORS, pa.list_(pa.from_numpy_dtype(dtype), width)))

    def table(block: HostArray) -> Any:
        values = np.ascontiguousarray(block, dtype).reshape(-1)
        others = take(len(block)).columns if take else []
        vectors = pa.FixedSizeListArray.from_arrays(values, width)
        return pa.Table.from_arrays([*others, vectors], schema=schema)

    size = min(GROUP_ROWS, DECODED_VALUES // width)
    tables = (table(batch[rows]) for batch in batches for rows in slices(len(batch), size))
    return write_tables(file, schema, tables)


def write_tables(file: BinaryIO, schema: Any, tables: Iterable[Any]) -> int:
    """Of Arrow tables or batches. Returns the number of rows."""
    rows, repeating = 0, [name for name in schema.names if name != VECTORS]
    parquet = require("pyarrow.parquet", "formats")
    with parquet.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for table in tables:
            writer.write(type(table).from_arrays(table.columns, schema=schema), GROUP_ROWS)
            rows += len(table)
    return rows
