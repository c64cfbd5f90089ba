"""Work on rows that are spread over a Dask cluster: a task for each part, then a tree."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpupca import inputs
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import Precision
from gpupca.base.extras import require
from gpupca.gather.moments import Moments, accumulator_of
from gpupca.inputs import Columns, adapt, chunks, result_like
from gpupca.io.files import Files


def of_files(files: Files, device: str, precision: Precision) -> Moments:
    of_file = chunks.delayed(_of_file)
    # A partial, so that Dask does not look inside the arguments for tasks.
    tasks = [
        of_file(
            partial(Files, [e._replace(path=e.path.absolute())], files.key, files.request),
            device,
            precision,
        )
        for e in files.entries
    ]
    total: Moments = chunks.joined(tasks, _sum) if tasks else Moments(device, precision)
    files.check_unchanged()
    return total


def of_array(array: Any, sample_weight: Any, device: str, precision: Precision) -> Moments:
    of_rows = partial(_of_rows, device=device, precision=precision)
    total: Moments = chunks.reduce_chunks(array, sample_weight, of_rows, _sum)
    return total


def map_lazily(row_map: RowMap, array: Any) -> Any:
    array = inputs.whole_rows(array)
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


def _of_file(opened: Callable[[], Files], device: str, precision: Precision) -> Moments:
    return _of_rows(opened(), None, device, precision)


def _of_rows(rows: Any, weights: Any, device: str, precision: Precision) -> Moments:
    """The result holds sums alone, and none of the rows."""
    moments = Moments(device, precision)
    accumulator_of(moments).update(rows, weights, last=True)
    return moments


def _sum(first: Moments, *rest: Moments) -> Moments:
    return sum(rest, first)
