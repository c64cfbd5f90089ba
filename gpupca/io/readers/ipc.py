"""Arrow's own files (Feather) and streams (as Hugging Face saves data sets)."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpupca.base.extras import arrow_dataset, pa
from gpupca.base.ranges import slices
from gpupca.io.paths import Location, local, size_of
from gpupca.io.readers import columnar
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import EMPTY, BadFile, Shard

END_MARK = b"\xff" * 4 + bytes(4)


def read(path: Location, key: str | None, request: Request) -> Shard:
    with path.open("rb") as file:
        start = file.read(6)
        file.seek(max(size_of(path) - len(END_MARK), 0))
        is_stream, is_closed = start != b"ARROW1", file.read() == END_MARK
    if start.startswith(b"FEA1"):
        raise BadFile(f"{path} is Feather version 1, which is not read; save it as version 2")
    if is_stream and not is_closed:  # Arrow takes a cut between batches for the end
        raise BadFile(
            f"{path} is truncated, or is no Arrow stream: it has no end mark. If it is whole, have "
            "its writer closed, or save it again as an Arrow file"
        )
    table, head = _stream(path) if is_stream else _file(path)
    return columnar.shard(path, table, key, request, head=head) if table.rows else EMPTY


def _stream(path: Location) -> tuple[columnar.Columnar, None]:
    with pa.memory_map(str(local(path))) as source:
        schema = pa.ipc.open_stream(source).schema

    def stored(fields: Sequence[int]) -> Iterator[Any]:
        with pa.memory_map(str(local(path))) as source:
            yield from pa.ipc.open_stream(source, options=_options(fields))
            if source.tell() < source.size():
                raise BadFile(f"{path} has more after its stream's end; save each stream apart")

    def parts(names: Sequence[str], size: int) -> list[Iterator[Any]]:
        return [
            columnar.split_batches(
                map(_checked, stored(list(map(schema.names.index, names)))), size
            )
        ]

    # Counted by the plainest column, which costs the least to decompress.
    plainest = sorted(range(len(schema)), key=lambda j: schema.types[j].num_fields)[:1]
    return columnar.Columnar(schema, sum(map(len, stored(plainest))), parts), None


def _file(path: Location) -> tuple[columnar.Columnar, Any]:
    """And its first batch."""
    with pa.memory_map(str(local(path))) as source:
        whole = source.read_buffer()
    reader = pa.ipc.open_file(whole, options=_options([]))
    schema, count = reader.schema, reader.num_record_batches
    head = _checked(reader.get_batch(0)) if count else None
    # Arrow copies the columns that are picked. That pays only if the others would be decompressed,
    # and it loses the dictionaries of some files.
    picks = bool(head) and not _lies_within(head, whole)
    picks = picks and not any(map(pa.types.is_dictionary, schema.types))
    rows = arrow_dataset.IpcFileFormat().make_fragment(whole).count_rows()

    def part(names: Sequence[str], size: int, numbers: slice) -> Iterator[Any]:
        options = _options(list(map(schema.names.index, names)) if picks else [])
        with pa.memory_map(str(local(path))) as source:  # afresh, so that read pages are not held
            batches = map(
                pa.ipc.open_file(source, options=options).get_batch, range(count)[numbers]
            )
            yield from columnar.split_batches(
                (_checked(batch.select(names)) for batch in batches), size
            )

    def parts(names: Sequence[str], size: int) -> Iterator[Iterator[Any]]:
        return (part(names, size, numbers) for numbers in slices(count, count * size // rows))

    return columnar.Columnar(schema, rows, parts), head


def _options(fields: Sequence[int]) -> Any:
    """No `fields` stands for all."""
    ipc = pa.ipc
    return ipc.IpcReadOptions(included_fields=sorted(fields), use_threads=False)


def _checked(batch: Any) -> Any:
    batch.validate(full=True)  # Arrow trusts a file's offsets
    return batch


def _lies_within(batch: Any, whole: Any) -> bool:
    buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer)
    return all(0 <= buffer.address - whole.address < whole.size for buffer in buffers)
