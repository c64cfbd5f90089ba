"""Work on rows that are spread over a Dask cluster: a task for each part, then a tree."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.dtypes import Precision
from gpupca.extras import require
from gpupca.inputs import Columns, Matrix, adapt, result_like
from gpupca.io.files import Files
from gpupca.mapping import RowMap
from gpupca.moments import Moments, accumulator_of

FAN_IN = 4


def of_files(files: Files, device: str, precision: Precision) -> Moments:
    of_file = _delayed(_of_file)
    parts = [of_file(path.absolute(), files.key, device, precision) for path in files.paths]
    return _merged(parts) if parts else Moments(device, precision)


def of_array(array: Any, sample_weight: Any, device: str, precision: Precision) -> Moments:
    of_chunk = _delayed(_of_chunk)
    parts = zip(
        inputs.row_chunks(array), _weight_chunks(array, sample_weight), _places(array), strict=True
    )
    return _merged([of_chunk(*part, device, precision) for part in parts])


def map_lazily(row_map: RowMap, array: Any) -> Any:
    array = inputs.whole_rows(array)
    row_map.columns.join(Columns(array.shape[1]), row_map.owner)
    meta = result_like(
        adapt(require("dask.array.utils", "dask").meta_from_array(array)),
        (0, 0),
        row_map.result_dtype(array.dtype),
    ).result()
    places = list(_places(array))

    def of_chunk(chunk: Any, block_id: tuple[int, int]) -> Any:
        return row_map(_located(chunk, places[block_id[0]]))

    return array.map_blocks(of_chunk, chunks=(array.chunks[0], (row_map.width,)), meta=meta)


def _delayed(function: Any) -> Any:
    return require("dask", "dask").delayed(function)


def _merged(parts: list[Any]) -> Moments:
    merge = _delayed(_sum)
    while len(parts) > 1:
        parts = [merge(*parts[at : at + FAN_IN]) for at in range(0, len(parts), FAN_IN)]
    total: Moments = parts[0].compute()
    return total


def _weight_chunks(array: Any, sample_weight: Any) -> list[Any]:
    if sample_weight is None or np.ndim(sample_weight) == 0:
        return [sample_weight] * array.numblocks[0]
    weights = require("dask.array", "dask").asarray(sample_weight)
    if math.isnan(array.shape[0]):
        if weights.numblocks != array.numblocks[:1]:
            raise ValueError("with unknown chunk sizes, sample_weight must be chunked as X is")
    elif weights.shape == array.shape[:1]:
        weights = weights.rechunk(array.chunks[:1])
    else:
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {len(array):,} rows")
    return list(weights.to_delayed())


def _places(array: Any) -> Iterator[tuple[str | None, int]]:
    """Where each chunk starts, for error messages."""
    first = 0
    for index, rows in enumerate(array.chunks[0]):
        yield (f"chunk {index}", 0) if math.isnan(first) else (None, first)
        first += rows


def _located(chunk: Any, place: tuple[str | None, int]) -> Matrix:
    rows = inputs.as_matrix(chunk)
    rows.source, rows.first_row = place
    return rows


def _of_chunk(
    chunk: Any, weights: Any, place: tuple[str | None, int], device: str, precision: Precision
) -> Moments:
    return _of_rows(_located(chunk, place), weights, device, precision)


def _of_file(path: Path, key: str | None, device: str, precision: Precision) -> Moments:
    return _of_rows(Files([path], key), None, device, precision)


def _of_rows(rows: Any, weights: Any, device: str, precision: Precision) -> Moments:
    """The result holds sums alone, and none of the rows."""
    moments = Moments(device, precision)
    accumulator_of(moments).update(rows, weights, last=True)
    return moments


def _sum(first: Moments, *rest: Moments) -> Moments:
    return sum(rest, first)
