"""An index's folder up to 0.3, which had no manifest.

The folder itself was the first part, and each change was a later one: `part-1` and so on. A part
with a codec of its own took the place of all before it.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CODEC, CODES, COLUMNS, REMOVED = "codec.safetensors", "codes.npy", "columns.parquet", "removed.npy"


class OldIndex(NamedTuple):
    stamp: str
    codec: Path
    codes: list[Any]  # a mapped array for each part that has rows
    live: Any  # a mask of them all
    schema: Any  # of the kept columns, or None
    batches: Callable[[], Iterator[Any]]
    id_name: str | None  # None if the rows went by their numbers


def contents(folder: Path) -> tuple[str, list[str]]:
    """A stamp that differs after any change; and what makes up the index, in an order to remove."""
    parts = list(_parts(folder).values())
    files = [p / name for name in (CODEC, CODES, COLUMNS, REMOVED) for p in parts]
    files = [file for file in files if file.is_file()]
    if {CODEC, CODES} - {file.name for file in files}:
        return "", []
    names = [str(path.relative_to(folder)) for path in files + parts[1:]]
    facts = names, [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16], names


def read(folder: Path) -> OldIndex | None:
    stamp, numbered = contents(folder)[0], _parts(folder)
    firsts = [number for number, part in numbered.items() if (part / CODEC).exists()]
    if not firsts:
        return None
    numbers = range(max(firsts), max(numbered) + 1)
    if (lost := next((number for number in numbers if number not in numbered), None)) is not None:
        raise FileNotFoundError(f"{folder} is damaged: it has lost its part-{lost}")
    parts = [numbered[number] for number in numbers]
    filled = [p for p in parts if p is parts[0] or (p / CODES).exists() or (p / COLUMNS).exists()]
    codes = [_array(part / CODES, np.uint8, 2) for part in filled]
    live = np.ones(sum(map(len, codes)), bool)
    for path in (part / REMOVED for part in parts if (part / REMOVED).exists()):
        rows = _array(path, np.int64, 1)
        if not ((rows >= 0) & (rows < len(live))).all():
            raise ValueError(f"{path} is damaged: it does not list rows of this index")
        live[rows] = False
    tables = []
    if any((part / COLUMNS).exists() for part in filled):
        tables = [_table(p / COLUMNS, len(own)) for p, own in zip(filled, codes, strict=True)]
        tables = [table for table in tables if table.metadata.num_rows] or tables
    if contents(folder)[0] != stamp:
        raise OSError(f"{folder} changed while it was read; try again")

    def batches() -> Iterator[Any]:
        return (batch for table in tables for batch in table.iter_batches(8192))

    schema = tables[0].schema_arrow.remove_metadata() if tables else None
    codes, id_name = [own for own in codes if len(own)], _id_name(tables)
    if id_name and schema and not codes:  # with no rows, ids of either kind were stored as int64
        import pyarrow as pa

        schema = schema.set(schema.get_field_index(id_name), pa.field(id_name, pa.null()))
    return OldIndex(stamp, parts[0] / CODEC, codes, live, schema, batches, id_name)


def _parts(folder: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"part-([1-9][0-9]*)", path.name) for path in folder.glob("part-*/"))
    return dict(sorted([(0, folder), *((int(n[1]), folder / n[0]) for n in names if n)]))


def _array(path: Path, dtype: type, axes: int) -> Any:
    try:
        array = np.load(path, mmap_mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy parses the header as Python, with all of its errors
        raise ValueError(f"{path} is damaged: {error}") from None
    if (array.dtype, array.ndim) != (dtype, axes):
        raise ValueError(f"{path} is damaged: it holds {array.dtype} of shape {array.shape}")
    return array


def _table(path: Path, rows: int) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.memory_map(str(path)) as mapped:
            table = pq.ParquetFile(mapped.read_buffer())
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if table.metadata.num_rows != rows:
        raise ValueError(f"{path} is damaged: it has not one row for each code")
    return table


def _id_name(tables: list[Any]) -> str | None:
    """A column `id` that had gaps, or was not of whole numbers or text, gave no ids."""
    names: list[str] = tables[0].schema_arrow.names if tables else []
    name = "id" if "id" in names else next((n for n in names if n.casefold() == "id"), None)
    for column in (table.read([name])[name] for table in tables if name):
        first = column[:1].to_pylist() or [0]
        if column.null_count or type(first[0]) not in (int, str):
            return None
    return name
