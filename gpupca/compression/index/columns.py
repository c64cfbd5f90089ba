"""An index's kept columns. Each has one type, and a value comes back as it was given."""

from collections.abc import Mapping
from typing import Any

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pa

ID = "id"  # the kept column of this name, in any letter case, holds the ids


def spelled(name: str, schema: Any) -> str | None:
    """The name of that column, whatever its letter case."""
    names: list[str] = schema.names if schema else []
    alike = (own for own in names if own.casefold() == name.casefold())
    return name if name in names else next(alike, None)


def with_ids(ids: HostArray, table: Any = None) -> Any:
    column = pa.array(ids, pa.large_string() if ids.dtype == object else None)
    return pa.table({ID: column}) if table is None else table.add_column(0, ID, column)


def storable(schema: Any) -> Any:
    """Arrow can neither filter nor take from views, and a narrow dictionary would fill up."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

    def kind_for(kind: Any) -> Any:
        if pa.types.is_dictionary(kind):
            return pa.dictionary(pa.int32(), kind_for(kind.value_type), kind.ordered)
        return next((to for view, to in plain.items() if kind == view), kind)

    if len(set(schema.names)) < len(schema):
        raise ValueError(f"two kept columns have one name, among {schema.names}")
    return pa.schema((field.name, kind_for(field.type)) for field in schema)


def widened(schema: Any, given: Any, may_grow: bool) -> Any:
    """With a type for the columns that have been all null so far, and any new ones last."""
    kinds = {field.name: field.type for field in schema or ()}
    for field in given or ():
        name = spelled(field.name, schema)
        if name is None and not may_grow:
            raise ValueError(f"this index has no kept column {field.name!r}")
        if name is None or kinds[name] == pa.null():
            kinds[name or field.name] = field.type
    return pa.schema(kinds.items()) if kinds else None


def conformed(table: Any, rows: slice, schema: Any, others: Mapping[str, Any]) -> Any:
    """A column that these rows lack is taken from that span of `others`, or is null."""
    names = table.schema.names if table else []
    given = {spelled(name, schema): table.column(name) for name in names}
    if len(given) < len(names):
        raise ValueError(f"two of the columns {names} stand for one kept column")
    given = {name: column[rows] for name, column in others.items()} | given
    gaps = pa.nulls(rows.stop - rows.start)
    return pa.table([_converted(given.get(f.name, gaps), f) for f in schema], schema=schema)


def _converted(column: Any, field: Any) -> Any:
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    try:
        cast = column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        reason = str(error)
    else:
        pairs = zip(column.to_pylist(), cast.to_pylist(), strict=True)
        if (changed := next((pair for pair in pairs if not _is_same(*pair)), None)) is None:
            return cast
        reason = f"{changed[0]!r} would become {changed[1]!r}"
    raise ValueError(f"the kept column {field.name!r} holds {field.type}: {reason}")


def _is_same(old: Any, new: Any) -> bool:
    is_equal = old == new or (old != old and new != new)
    return bool(is_equal) and isinstance(old, bool) == isinstance(new, bool)
