"""The contents of a part's files. They are made before there is a folder to put them in."""

import json
import mmap
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pa, pq

HEADER_BYTES = 256  # of a safetensors file, which is written last into the room left for it
GROUP_ROWS = 8192  # in each row group but the last
MOST_IN_MEMORY, LEAST_MAPPED = 32 << 20, 1 << 20  # bytes: of a new file, and of a stored one


@dataclass(frozen=True, eq=False)
class File:
    """It outlives the file that it was read from."""

    unchecked: bytes | mmap.mmap
    crc: int
    source: str | None = None  # of one that was stored

    @classmethod
    def stored(cls, file: IO[bytes], crc: int, source: str) -> "File":
        return cls(_contents(file, LEAST_MAPPED), crc, source)

    @classmethod
    def written(cls, file: IO[bytes]) -> "File":
        return cls(data := _contents(file, MOST_IN_MEMORY), zlib.crc32(data))

    @cached_property
    def data(self) -> bytes | mmap.mmap:
        if self.source and zlib.crc32(self.unchecked) != self.crc:
            raise ValueError(f"{self.source} is damaged: its checksum does not match")
        return self.unchecked

    def array(self, rows: int) -> HostArray:
        return np.frombuffer(self.data, np.uint8, offset=HEADER_BYTES).reshape(rows, -1)

    def parquet(self, metadata: Any = None) -> Any:
        return pq.ParquetFile(pa.BufferReader(pa.py_buffer(self.data)), metadata=metadata)


def of_arrays(
    names: Sequence[str], blocks: Iterable[Sequence[HostArray]]
) -> tuple[int, dict[str, File]]:
    """The number of rows, and for each name a file of one tensor. A block has uint8 for each."""
    with ExitStack() as stack:
        files = [stack.enter_context(SpooledTemporaryFile(MOST_IN_MEMORY)) for _ in names]
        rows = 0
        for file in files:
            file.write(bytes(HEADER_BYTES))
        for arrays in blocks:
            rows += len(arrays[0])
            for file, array in zip(files, arrays, strict=True):
                file.write(np.ascontiguousarray(array).reshape(-1).data)
        for name, file in zip(names, files, strict=True):
            size = file.tell() - HEADER_BYTES
            tensor = {
                "dtype": "U8",
                "shape": [rows, size // (rows or 1)],
                "data_offsets": [0, size],
            }
            header = json.dumps({name: tensor}).encode().ljust(HEADER_BYTES - 8)
            file.seek(0)
            file.write(len(header).to_bytes(8, "little") + header)
        return rows, {name: File.written(file) for name, file in zip(names, files, strict=True)}


def of_tables(schema: Any, tables: Iterable[Any]) -> File:
    nested = [field.name for field in schema if field.type.num_fields]
    with SpooledTemporaryFile(MOST_IN_MEMORY) as file:
        try:
            with pq.ParquetWriter(file, schema) as writer:
                for group in _regrouped(schema, tables):
                    writer.write_table(group, GROUP_ROWS)
            written = File.written(file)
            # Parquet takes some lists with gaps that it cannot give back.
            for _ in written.parquet().iter_batches(GROUP_ROWS, None, nested) if nested else ():
                pass
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"Parquet cannot hold the columns {schema.names}: {error}") from None
    return written


def _regrouped(schema: Any, tables: Iterable[Any]) -> Iterator[Any]:
    waiting = schema.empty_table()
    for table in tables:
        waiting = pa.concat_tables([waiting, table])
        if whole := len(waiting) - len(waiting) % GROUP_ROWS:
            yield waiting.slice(0, whole)
            waiting = waiting.slice(whole)
    if len(waiting):
        yield waiting


def _contents(file: IO[bytes], most_read: int) -> bytes | mmap.mmap:
    if file.seek(0, 2) <= most_read:
        file.seek(0)
        return file.read()
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
