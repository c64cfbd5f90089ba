"""Dask arrays: their chunks of rows, and a tree of tasks over them."""

import math
from collections.abc import Callable, Iterator
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from gpupca.base.extras import require
from gpupca.inputs.kinds import adapt, is_instance
from gpupca.inputs.matrix import Matrix
from gpupca.inputs.rows import Rows

FAN_IN = 4


def is_dask(X: object) -> bool:
    return is_instance(X, "dask.array", "Array")


def row_chunks(array: Any) -> list[Any]:
    """A Dask array as delayed blocks of whole rows."""
    return list(whole_rows(array).to_delayed().ravel())


def computed_in_turn(array: Any) -> Iterator[Any]:
    """Each chunk of rows. What most of them need, such as a mean, is worked out only once."""
    dask, chunks = require("dask", "dask"), row_chunks(array)
    cull, as_task = require("dask.optimization", "dask").cull, type(chunks[0])
    keys = [chunk.key for chunk in chunks]
    graph, needs = cull(dict(chunks[0].dask), keys)
    common = [key for key in _needed_by_most(keys, needs) if dask.core.istask(graph[key])]
    held = dask.persist(*(as_task(key, graph) for key in common), optimize_graph=False)
    graph |= {task.key: task.dask[task.key] for task in held}
    for key in keys:
        yield as_task(key, cull(graph, [key])[0]).compute()


def _needed_by_most(outputs: list[Any], needs: dict[Any, Any]) -> Iterator[Any]:
    """The last tasks that over half of the outputs need, in a graph of what each task needs."""
    users = {key: 1 << at for at, key in enumerate(outputs)}  # a bit for each output
    for key in reversed(list(TopologicalSorter(needs).static_order())):
        own = users.pop(key, 0)
        if own.bit_count() > max(2, len(outputs) // 2):
            yield key
        elif own:
            users |= {need: users.get(need, 0) | own for need in needs[key]}


def whole_rows(array: Any) -> Any:
    if array.ndim != 2:
        raise ValueError(f"expected a 2-D array of rows, not shape {array.shape}")
    return array if array.numblocks[1] == 1 else array.rechunk({1: -1})


def reduce_chunks(
    array: Any,
    sample_weight: Any,
    as_rows: Callable[[Matrix, Any], Rows],
    job: Callable[[Rows], Any],
    join: Callable[..., Any],
) -> Any:
    """`job` for each chunk, where it lies; and the results joined."""

    def of_chunk(chunk: Any, weights: Any, place: tuple[str | None, int]) -> Any:
        return job(as_rows(located(chunk, place), weights))

    parts = zip(row_chunks(array), _weight_chunks(array, sample_weight), places(array), strict=True)
    return joined([delayed(of_chunk)(*part) for part in parts], join)


def delayed(function: Any) -> Any:
    return require("dask", "dask").delayed(function)


def joined(tasks: list[Any], join: Callable[..., Any]) -> Any:
    """By a tree of fixed shape, so that timing changes no bit."""
    while len(tasks) > 1:
        tasks = [delayed(join)(*tasks[at : at + FAN_IN]) for at in range(0, len(tasks), FAN_IN)]
    return tasks[0].compute()


def places(array: Any) -> Iterator[tuple[str | None, int]]:
    """Where each chunk starts, for error messages."""
    first = 0
    for index, rows in enumerate(array.chunks[0]):
        yield (f"chunk {index}", 0) if math.isnan(first) else (None, first)
        first += rows


def located(chunk: Any, place: tuple[str | None, int]) -> Matrix:
    rows = adapt(chunk)
    rows.source, rows.first_row = place
    return rows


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
