"""What a column of each Arrow type holds, and its plain form: numbers, lists or text."""

from typing import Any

import numpy as np

from gpupca.base.dtypes import FLOAT64, DType, HostArray
from gpupca.base.extras import pa
from gpupca.io.readers.cells import Kind

_SPARK_FIELDS = ["type", "size", "indices", "values"]


def is_text(arrow_type: Any) -> bool:
    tests = pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view
    return any(test(arrow_type) for test in tests)


def is_number(arrow_type: Any) -> bool:
    types = pa.types
    return any(test(arrow_type) for test in (types.is_floating, types.is_integer, types.is_boolean))


def plain_type(arrow_type: Any) -> Any:
    """The type of what `plain` gives, but for the sort of list."""
    if type(arrow_type) is pa.DataType:
        return arrow_type
    # Tensor columns wrap lists. Other extension types, such as periods, only look like numbers.
    if is_list(storage := getattr(arrow_type, "storage_type", None)):
        return storage
    if _is_spark_vector(arrow_type):
        return arrow_type.field("values").type
    return arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type


def plain(column: Any) -> Any:
    if type(column.type) is pa.DataType:  # as a wide table's many columns are
        return column
    if _is_spark_vector(column.type):
        return _spark_lists(column)
    if is_list(getattr(column.type, "storage_type", None)):
        column = column.storage
    if isinstance(column.type, pa.ListViewType | pa.LargeListViewType):
        return _lists(column.value_lengths().fill_null(0).to_numpy(), column.flatten(), column)
    if not pa.types.is_dictionary(column.type):
        return column
    return taken(pa.record_batch([column.dictionary], ["values"]), column.indices)[0]


def taken(table: Any, places: HostArray) -> Any:
    # Arrow cannot take from the view types that Polars may write.
    plainer = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    schema = pa.schema([f.with_type(plainer.get(f.type, f.type)) for f in table.schema])
    if schema.equals(table.schema):
        return table.take(places)
    return table.cast(schema).take(places).cast(table.schema)


def kind_of(arrow_type: Any) -> Kind:
    """Of a plain type other than text."""
    element = _element(arrow_type)
    if is_number(element) or pa.types.is_decimal(element):
        return "vector" if is_list(arrow_type) else "number"
    return "unread" if _floats_within(arrow_type) >= 3 else "opaque"


def dtype_of(arrow_type: Any) -> DType:
    element = _element(arrow_type)
    if not is_number(element):
        return FLOAT64
    dtype: DType = pa.nulls(0, element).to_numpy(zero_copy_only=False).dtype
    return dtype


def _floats_within(arrow_type: Any) -> float:
    """How many a value may hold, at any depth."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    inner = (arrow_type.field(at).type for at in range(arrow_type.num_fields))
    count = sum(map(_floats_within, inner)) + pa.types.is_floating(arrow_type)
    is_map = pa.types.is_map(arrow_type)
    repeats = is_list(arrow_type) or (is_map and is_number(arrow_type.key_type))
    return np.inf if count and repeats else float(count)


def _spark_lists(column: Any) -> Any:
    """A vector is dense if its type is 1. If it is 0, it has a size, and values at some indices."""
    kinds, sizes, indices, values = column.flatten()
    is_sparse = kinds.fill_null(1).to_numpy() == 0
    if not is_sparse.any():
        return values
    counts, listed, sizes = (
        part.fill_null(0).to_numpy()
        for part in (values.value_lengths(), indices.value_lengths(), sizes)
    )
    lengths = np.where(is_sparse, sizes, counts).astype(np.int64)
    rows = np.repeat(np.arange(len(column)), counts)
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    if (listed != counts)[is_sparse].any():
        raise ValueError("a sparse vector has not as many indices as values")
    places[is_sparse[rows]] = indices.filter(is_sparse).flatten().to_numpy()
    if lengths.sum() > 1 << 31 or ((places < 0) | (places >= lengths[rows])).any():
        raise ValueError("a sparse vector has an index beyond its size, or a size beyond reason")
    flat = np.zeros(lengths.sum(), dtype_of(values.type))
    flat[(np.cumsum(lengths) - lengths)[rows] + places] = values.flatten().to_numpy(False)
    return _lists(lengths, pa.array(flat), column)


def _lists(lengths: Any, values: Any, like: Any) -> Any:
    offsets = np.r_[0, np.cumsum(lengths, dtype=np.int64)]
    return pa.LargeListArray.from_arrays(offsets, values, mask=like.is_null())


def _is_spark_vector(arrow_type: Any) -> bool:
    return bool(pa.types.is_struct(arrow_type)) and [f.name for f in arrow_type] == _SPARK_FIELDS


def _element(arrow_type: Any) -> Any:
    return arrow_type.value_type if is_list(arrow_type) else arrow_type


def is_list(arrow_type: Any) -> bool:
    plain = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    is_any = isinstance(arrow_type, plain | pa.ListViewType | pa.LargeListViewType)
    return is_any and not pa.types.is_map(arrow_type)
