"""Parquet."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import require
from gpupca.io.readers import columnar
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import EMPTY, Shard


def read(path: Path, key: str | None, request: Request) -> Shard:
    file = columns_of(path)
    return columnar.shard(path, file, key, request) if file.rows else EMPTY


def columns_of(path: Path) -> columnar.Columnar:
    with _open(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
    return columnar.Columnar(schema, rows, partial(_parts, path), partial(picked, path))


def _parts(path: Path, names: Sequence[str], size: int) -> Iterator[Iterator[Any]]:
    """A row group each; or several, where they are smaller than a batch."""
    with _open(path) as file:
        metadata = file.metadata

    def part(groups: list[int]) -> Iterator[Any]:
        with _open(path, metadata) as file:
            yield from file.iter_batches(size, groups, names, use_threads=False)

    groups: list[int] = []
    rows = 0
    for group in range(metadata.num_row_groups):
        if rows and rows + metadata.row_group(group).num_rows > size:
            yield part(groups)
            groups, rows = [], 0
        groups.append(group)
        rows += metadata.row_group(group).num_rows
    if rows:
        yield part(groups)


def picked(path: Path, names: Sequence[str], size: int, numbers: HostArray) -> Iterator[Any]:
    """Arrow batches of the rows of these rising numbers. Other row groups are not read."""
    with _open(path) as file:
        end = 0
        for group in range(file.num_row_groups):
            first, end = end, end + file.metadata.row_group(group).num_rows
            start, last = np.searchsorted(numbers, [first, end])
            for batch in file.iter_batches(size, [group], names) if start < last else ():
                stop = np.searchsorted(numbers, first + len(batch))
                if start < stop:
                    yield taken(batch.select(names), numbers[start:stop] - first)
                start, first = stop, first + len(batch)
                if start == last:
                    break


def taken(table: Any, places: HostArray) -> Any:
    pa = require("pyarrow", "formats")
    # Arrow cannot take from the view types that Polars may write.
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    schema = pa.schema(
        [field.with_type(plain.get(field.type, field.type)) for field in table.schema]
    )
    if schema.equals(table.schema):
        return table.take(places)
    return table.cast(schema).take(places).cast(table.schema)


def _open(path: Path, metadata: Any = None) -> Any:
    # Buffered, so that a huge row group is not read whole.
    parquet = require("pyarrow.parquet", "formats")
    return parquet.ParquetFile(path, metadata=metadata, buffer_size=1 << 16, pre_buffer=False)
