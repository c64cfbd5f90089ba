"""Parquet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pq
from gpupca.io.paths import Location, local
from gpupca.io.readers import columnar, parquet_vectors
from gpupca.io.readers.arrow_types import taken
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import EMPTY, Shard
from gpupca.io.remote import Remote


def read(path: Location, key: str | None, request: Request) -> Shard:
    file = columns_of(path)
    file = file if request.live is None else file.of_rows(request.live)
    return columnar.shard(path, file, key, request) if file.rows else EMPTY


def columns_of(path: Location) -> columnar.Columnar:
    with _open(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
    held = (
        metadata if isinstance(path, Remote) else None
    )  # a local footer is cheaper to read than to hold
    parts = partial(_parts, path, held)
    return columnar.Columnar(schema, metadata.num_rows, parts, partial(picked, path), parts)


def _parts(
    path: Location, metadata: Any, names: Sequence[str], size: int, width: int = 0
) -> Iterator[Iterator[Any]]:
    """A row group each; or several, where they are smaller than a batch."""
    with _open(path, metadata) as file:
        schema, metadata = file.schema_arrow, file.metadata
    is_whole, row_bytes = size > columnar.SAMPLE_ROWS, 0
    if width and isinstance(path, Path):
        row_bytes = width * parquet_vectors.value_bytes(path, schema.field(names[0]).type)

    def part(groups: list[int], rows: range) -> Iterator[Any]:
        if parquet_vectors.suits(len(rows) * row_bytes, metadata.serialized_size):
            found = parquet_vectors.read(local(path), schema.get_field_index(names[0]), rows)
            if found is not None:
                yield from columnar.split_batches([found.rename_columns(names)], size)
                return
        planned = _chunks(metadata, groups, names) if is_whole and isinstance(path, Remote) else ()
        with _open(path, metadata, planned) as file:
            yield from file.iter_batches(size, groups, names, use_threads=False)

    groups: list[int] = []
    start = stop = 0
    for group in range(metadata.num_row_groups):
        rows = metadata.row_group(group).num_rows
        if stop > start and stop - start + rows > size:
            yield part(groups, range(start, stop))
            groups, start = [], stop
        groups += [group] if rows else []  # an empty one has no bytes to fetch
        stop += rows
    if stop > start:
        yield part(groups, range(start, stop))


def picked(path: Location, names: Sequence[str], size: int, numbers: HostArray) -> Iterator[Any]:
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


def _chunks(metadata: Any, groups: list[int], names: Sequence[str]) -> list[range]:
    """The bytes that hold these columns."""
    wanted, paths = (
        set(names),
        [metadata.schema.column(j).path for j in range(metadata.num_columns)],
    )
    leaves = [j for j, path in enumerate(paths) if {path, path.partition(".")[0]} & wanted]
    chunks = [metadata.row_group(group).column(j) for group in groups for j in leaves]
    starts = [min(filter(None, (c.dictionary_page_offset, c.data_page_offset))) for c in chunks]
    return [range(at, at + c.total_compressed_size) for at, c in zip(starts, chunks, strict=True)]


@contextmanager
def _open(path: Location, metadata: Any = None, planned: Sequence[range] = ()) -> Iterator[Any]:
    # Buffered, so that a huge row group is not read whole.
    options = {"metadata": metadata, "buffer_size": 1 << 16, "pre_buffer": False}
    options |= {"page_checksum_verification": True}
    with (
        path.open(planned=planned) if isinstance(path, Remote) else nullcontext(path) as source,
        pq.ParquetFile(source, **options) as file,
    ):
        yield file
