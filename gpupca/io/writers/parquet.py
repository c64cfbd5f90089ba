"""A Parquet file written a table at a time."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from gpupca.base.extras import pq
from gpupca.io.marks import PARQUET_KEY, parquet_mark
from gpupca.io.writers.tables import GROUP_ROWS, VECTORS


def write_tables(
    file: BinaryIO, schema: Any, tables: Iterable[Any], kind: str | None = None
) -> int:
    """Of Arrow tables or batches, marked as this `kind` of output. Returns the number of rows."""
    rows, repeating = 0, [name for name in schema.names if name != VECTORS]
    with pq.ParquetWriter(file, schema, use_dictionary=repeating) as writer:
        for table in tables:
            writer.write(type(table).from_arrays(table.columns, schema=schema), GROUP_ROWS)
            rows += len(table)
        if kind:
            writer.add_key_value_metadata({PARQUET_KEY: parquet_mark(kind, schema, rows)})
    return rows
