"""Work on rows that are spread over a Dask cluster: a task for each part, then a tree."""

from functools import partial
from typing import Any

from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import Precision
from gpupca.base.extras import require
from gpupca.gather.doubts import Components
from gpupca.gather.moments import Moments, accumulator_of
from gpupca.inputs import Columns, Rows, adapt, chunks, result_like


def moments(
    rows: Rows, device: str, precision: Precision, components: Components = None
) -> Moments:
    return rows.reduce(partial(_of_rows, device, precision, components), _sum)


def map_lazily(row_map: RowMap, array: Any) -> Any:
    array = chunks.whole_rows(array)
    row_map.columns.join(Columns(array.shape[1]), row_map.owner)
    meta = result_like(
        adapt(require("dask.array.utils", "dask").meta_from_array(array)),
        (0, 0),
        row_map.result_dtype(array.dtype),
    ).result()
    places = list(chunks.places(array))

    def of_chunk(chunk: Any, block_id: tuple[int, int]) -> Any:
        return row_map(chunks.located(chunk, places[block_id[0]]))

    return array.map_blocks(of_chunk, chunks=(array.chunks[0], (row_map.width,)), meta=meta)


def _of_rows(device: str, precision: Precision, components: Components, rows: Rows) -> Moments:
    """The result holds sums alone, and none of the rows."""
    moments = Moments(device, precision)
    accumulator_of(moments).components = components
    accumulator_of(moments).update(rows, last=True)
    return moments


def _sum(first: Moments, *rest: Moments) -> Moments:
    return sum(rest, first)
