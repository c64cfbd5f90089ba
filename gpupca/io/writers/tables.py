"""Blocks of results as Arrow tables, beside their rows' kept columns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpupca.base.dtypes import DType, HostArray
from gpupca.base.extras import pa
from gpupca.base.ranges import slices
from gpupca.inputs import Kept
from gpupca.io.kept import check_names, in_step
from gpupca.io.readers.shard import DECODED_VALUES

VECTORS = "embedding"
GROUP_ROWS = 16_384  # so that a search reads little beside the rows that it wants


def as_tables(
    blocks: Iterable[HostArray],
    width: int,
    dtype: DType,
    kept: Kept | None,
    names: Sequence[str] | None,
) -> tuple[Any, Iterator[Any]]:
    """And their schema. Without `names`, the values are one column of fixed-size lists."""
    if not width:
        raise ValueError("a table cannot hold vectors of no values")
    schema, take = (kept.schema, in_step(kept)) if kept else (pa.schema([]), None)
    check_names(schema, names or [VECTORS])
    kind = pa.from_numpy_dtype(dtype)
    own = [(name, kind) for name in names] if names else [(VECTORS, pa.list_(kind, width))]
    schema = pa.schema([*schema, *own], schema.metadata)

    def table(block: HostArray) -> Any:
        values = np.ascontiguousarray(block.T if names else block, dtype)
        columns = (
            list(values) if names else [pa.FixedSizeListArray.from_arrays(values.ravel(), width)]
        )
        others = take(len(block)).columns if take else []
        return pa.Table.from_arrays([*others, *columns], schema=schema)

    size = min(GROUP_ROWS, DECODED_VALUES // width)
    return schema, (table(block[rows]) for block in blocks for rows in slices(len(block), size))
