"""Arrow's own files (Feather) and streams (as Hugging Face saves data sets)."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpupca.extras import require
from gpupca.io.readers import columnar
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import EMPTY, BadFile, Shard

END_MARK = b"\xff" * 4 + bytes(4)


def read(path: Path, key: str | None, request: Request) -> Shard:
    pa = require("pyarrow", "formats")
    with path.open("rb") as file:
        start = file.read(6)
        file.seek(max(path.stat().st_size - len(END_MARK), 0))
        is_stream, is_closed = start != b"ARROW1", file.read() == END_MARK
    if start.startswith(b"FEA1"):
        raise BadFile(f"{path} is Feather version 1, which is not read; save it as version 2")
    opener = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    with pa.memory_map(str(path)) as source:
        schema = opener(source).schema
    if is_stream and not is_closed:  # Arrow would take a cut between batches for the end
        raise BadFile(f"{path} is truncated: its stream of batches has no end mark")

    def stored(fields: Sequence[int]) -> Iterator[Any]:
        with pa.memory_map(str(path)) as source:
            reader = opener(source, options=pa.ipc.IpcReadOptions(included_fields=sorted(fields)))
            yield from (
                reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            )

    def batches(names: Sequence[str], size: int) -> Iterator[Any]:
        def checked(batch: Any) -> Any:
            batch.validate(full=True)  # Arrow trusts a file's offsets
            return batch

        return columnar.cut(map(checked, stored(list(map(schema.names.index, names)))), size)

    # Counted by the plainest column, which costs the least to decompress.
    plainest = sorted(range(len(schema)), key=lambda j: schema.types[j].num_fields)[:1]
    rows = sum(map(len, stored(plainest)))
    return (
        columnar.shard(path, columnar.Columnar(schema, rows, batches), key, request)
        if rows
        else EMPTY
    )
