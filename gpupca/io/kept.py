"""Columns that travel with their rows, such as ids, as Arrow tables. They are never features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pa, pq
from gpupca.inputs import Kept
from gpupca.io.paths import Location
from gpupca.io.readers import parquet
from gpupca.io.readers.arrow_types import taken
from gpupca.io.readers.columnar import KEPT_ROWS
from gpupca.io.readers.shard import BadFile, pick


@dataclass(frozen=True)
class ColumnFile:
    """Columns in Parquet of their own."""

    source: Any  # a path, or the file's bytes as an Arrow buffer
    schema: Any
    rows: int

    @classmethod
    def open(cls, path: Path, names: Sequence[str] | None, is_held: bool = False) -> "ColumnFile":
        """All of its columns, unless `names` picks some. One that is held outlives its file."""
        source = path
        if is_held:
            with pa.memory_map(str(path)) as mapped:
                source = mapped.read_buffer()
        try:
            file = parquet.columns_of(source)
        except ValueError as error:
            raise BadFile(f"{path} is truncated or damaged: {error}") from None
        held = file.schema.names
        kept = file.kept([pick(path, held, name, "column") for name in names or held])
        return cls(source, kept.schema, file.rows or 0)

    @classmethod
    def of(cls, table: Any) -> "ColumnFile":
        """A table in memory."""
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, KEPT_ROWS)
        return cls(sink.getvalue(), table.schema, len(table))

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Any]:
        return parquet.columns_of(self.source).kept(names or self.schema.names).read()

    def take(self, rows: HostArray) -> Any:
        """Rows that are in order, each once."""
        parts = parquet.picked(self.source, self.schema.names, KEPT_ROWS, rows)
        tables = (type(part).from_arrays(part.columns, schema=self.schema) for part in parts)
        return pa.Table.from_batches(tables, self.schema)


def check_alike(schemas: Sequence[tuple[Location, Any]]) -> None:
    def described(schema: Any) -> str:
        return ", ".join(f"{field.name} as {field.type}" for field in schema or ()) or "none"

    for path, schema in schemas[1:]:
        if described(schema) != described(schemas[0][1]):
            raise ValueError(
                f"the kept columns differ: {schemas[0][0]} has {described(schemas[0][1])}, but "
                f"{path} has {described(schema)}"
            )


def in_common(schemas: Sequence[tuple[Location, Any]]) -> Any:
    """The schema of several files' columns. One that is all null in a file has no type there."""
    typed = {f.name: f for _, schema in schemas[::-1] for f in schema if f.type != pa.null()}
    filled = [
        (path, pa.schema(typed.get(f.name, f) if f.type == pa.null() else f for f in schema))
        for path, schema in schemas
    ]
    check_alike(filled)
    return pa.schema(field.with_nullable(True) for field in filled[0][1])


def typed_as(schema: Any, batch: Any) -> Any:
    """A batch of one of those files, in the common schema."""
    columns = zip(batch.columns, schema.types, strict=True)
    filled = [pa.nulls(len(batch), kind) if own.type == pa.null() else own for own, kind in columns]
    return type(batch).from_arrays(filled, schema=schema)


def check_names(schema: Any, taken: Sequence[str]) -> None:
    for name in schema.names:
        if name in taken:
            raise ValueError(f"the output has its own column {name!r}, so that one cannot be kept")


def in_step(kept: Kept) -> Callable[[int], Any]:
    """A function that gives the next so many rows."""
    batches = kept.read()
    waiting = kept.schema.empty_table()

    def take(count: int) -> Any:
        nonlocal waiting
        while len(waiting) < count:
            if (batch := next(batches, None)) is None:
                raise ValueError("the kept columns have fewer rows than the vectors")
            more = pa.Table.from_arrays(batch.columns, schema=kept.schema)
            waiting = pa.concat_tables([waiting, more])
        first, waiting = waiting.slice(0, count), waiting.slice(count)
        return first

    return take


def whole(kept: Kept) -> Any:
    tables = (pa.Table.from_arrays(batch.columns, schema=kept.schema) for batch in kept.read())
    return pa.concat_tables([kept.schema.empty_table(), *tables])


def of_rows(stores: Sequence[ColumnFile], rows: HostArray) -> Any:
    """The columns of any rows, numbered through all of `stores`."""
    wanted, places = np.unique(rows, return_inverse=True)

    def parts() -> Iterator[Any]:
        first = 0
        for store in stores:
            own = wanted[(wanted >= first) & (wanted < first + store.rows)] - first
            yield store.take(own)
            first += store.rows

    joined = pa.concat_tables(parts(), promote_options="default")
    return taken(joined, places)


def converted(column: Any, field: Any) -> Any:
    """With the type that `field` has, if no value changes by that."""
    try:
        return column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(f"the kept column {field.name!r} holds {field.type}: {error}") from None
