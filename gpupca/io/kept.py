"""Columns that travel with their rows, such as ids, as Arrow tables. They are never features."""

from collections.abc import Callable, Sequence
from typing import Any

from gpupca.base.extras import pa
from gpupca.inputs import Kept
from gpupca.io.paths import Location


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
