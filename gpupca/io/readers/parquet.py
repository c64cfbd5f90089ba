"""Parquet."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.dtypes import FLOAT64, Array, DType
from gpupca.extras import require
from gpupca.io.readers.cells import Kind, kind_of_column, with_index
from gpupca.io.readers.shard import DECODED_VALUES, EMPTY, Kept, Shard, check_array
from gpupca.io.readers.table import NOTHING_ASIDE, Aside, Table, is_text

SAMPLE_ROWS = 100
KEPT_ROWS = 8192


def read(path: Path, key: str | None, aside: Aside = NOTHING_ASIDE) -> Shard:
    with open_file(path) as file:
        n, schema = file.metadata.num_rows, file.schema_arrow
    if not n:
        return EMPTY
    names, types = schema.names, [_plain_type(arrow_type) for arrow_type in schema.types]

    def batches(wanted: Sequence[int], size: int) -> Iterator[dict[int, Any]]:
        with open_file(path) as file:
            for batch in file.iter_batches(size, columns=[names[j] for j in wanted]):
                yield {j: _decoded(batch.column(names[j])) for j in wanted}

    texts = [j for j, kind in enumerate(types) if is_text(kind)]
    sample = next(batches(texts, SAMPLE_ROWS)) if texts else {}
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    kinds = [
        "index" if name in index else _kind(types[j], sample.get(j)) for j, name in enumerate(names)
    ]
    keep = aside.kept(path, names)
    table = Table.choose(path, names, with_index(names, kinds), key, [*keep, *aside.ignore])
    first = table.used[0]
    dtype = np.result_type(*{_dtype(types[j]) for j in table.used})
    _, d = check_array(path, (n, table.width(next(batches([first], SAMPLE_ROWS))[first])), dtype)
    wanted, size = sorted({*table.used, *table.unseen}), max(1, DECODED_VALUES // d)

    def pick(numbers: Array) -> Iterator[Array]:
        found = picked(path, [names[j] for j in wanted], numbers, size)
        columns = ({j: _decoded(batch.column(names[j])) for j in wanted} for batch in found)
        return table.rows(columns, d, dtype)

    return Shard(
        n,
        d,
        dtype,
        lambda: table.rows(batches(wanted, size), d, dtype),
        table.feature_names,
        table.notes,
        kept=kept(path, fields_of(schema, keep)) if keep else None,
        pick=pick,
    )


def fields_of(schema: Any, names: Sequence[str]) -> Any:
    return require("pyarrow", "formats").schema([schema.field(name) for name in names])


def kept(path: Path, schema: Any) -> Kept:
    def batches() -> Iterator[Any]:
        with open_file(path) as file:
            for batch in file.iter_batches(KEPT_ROWS, columns=schema.names):
                yield batch.select(schema.names)

    return Kept(schema, batches)


def picked(
    path: Path, names: Sequence[str], numbers: Array, size: int = KEPT_ROWS
) -> Iterator[Any]:
    """Arrow batches of the rows of these rising numbers. Other row groups are not read."""
    with open_file(path) as file:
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


def taken(table: Any, places: Array) -> Any:
    pa = require("pyarrow", "formats")
    # Arrow cannot take from the view types that Polars may write.
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    schema = pa.schema(
        [field.with_type(plain.get(field.type, field.type)) for field in table.schema]
    )
    if schema.equals(table.schema):
        return table.take(places)
    return table.cast(schema).take(places).cast(table.schema)


def open_file(path: Path) -> Any:
    # Buffered, so that a huge row group is not read whole.
    parquet = require("pyarrow.parquet", "formats")
    return parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)


def _kind(arrow_type: Any, text_sample: Any) -> Kind:
    if text_sample is not None:
        return kind_of_column([(cell or "").strip() for cell in text_sample.to_pylist()])
    types, element = require("pyarrow", "formats").types, _value_type(arrow_type)
    numeric = (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal)
    if not any(test(element) for test in numeric):
        return "text"
    return "vector" if _is_list(arrow_type) else "number"


def _dtype(arrow_type: Any) -> DType:
    empty = require("pyarrow", "formats").nulls(0, _value_type(arrow_type))
    dtype: DType = empty.to_numpy(zero_copy_only=False).dtype
    return dtype if dtype.kind in "biuf" else FLOAT64


def _value_type(arrow_type: Any) -> Any:
    return arrow_type.value_type if _is_list(arrow_type) else arrow_type


def _plain_type(arrow_type: Any) -> Any:
    if _wraps_list(arrow_type):
        return arrow_type.storage_type
    return arrow_type.value_type if _is_coded(arrow_type) else arrow_type


def _is_list(arrow_type: Any) -> bool:
    return str(arrow_type).startswith(("list<", "large_list<", "fixed_size_list<"))


def _wraps_list(arrow_type: Any) -> bool:
    """Tensor columns do. Other extension types, such as periods, only look like numbers inside."""
    return _is_list(getattr(arrow_type, "storage_type", None))


def _is_coded(arrow_type: Any) -> bool:
    return str(arrow_type).startswith("dictionary<")


def _decoded(column: Any) -> Any:
    if _wraps_list(column.type):
        return column.storage
    return column.dictionary_decode() if _is_coded(column.type) else column
