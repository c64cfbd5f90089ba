"""The nearest codes to each query."""

from functools import partial
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.protocol import Backend
from gpupca.compression import scan, unit_rows
from gpupca.compression.design import Design
from gpupca.dtypes import FLOAT64, Array, DType, Floats, result_dtype
from gpupca.inputs import ALL, Matrix, result_like
from gpupca.ranges import slices


def search(design: Design, queries: Matrix, codes: Matrix, k: int, device: str) -> tuple[Any, Any]:
    """Scores and indices, in the kind and on the device of `queries`."""
    count, k = queries.shape[0], min(k, codes.shape[0])
    dtype = result_dtype(queries.dtype)
    scores = result_like(queries, (count, k), dtype)
    indices = result_like(queries, (count, k), np.dtype(np.int64))
    placed = queries if codes.gpu is None else codes
    products = count * codes.shape[0] * queries.shape[1]
    backend = dispatch.for_applying(device, placed, products)
    for span in slices(count if k else 0, scan.QUERY_ROWS):
        points = _points(design, queries.section(span))
        with backend.scope(placed):
            nearest = partial(_nearest, design, backend, points, codes, k, dtype)
            costs, found = backend.shrinking(nearest)
            values = scan.scores_from_costs(design, points, costs).astype(dtype)
        if not np.isfinite(values).all():
            raise ValueError(f"the scores overflow {dtype}; pass float64 queries")
        scores.write(span, values)
        indices.write(span, found)
    return scores.result(), indices.result()


def _points(design: Design, queries: Matrix) -> Floats:
    if design.metric == "cosine":
        queries = unit_rows.unit_rows(queries)
    points: Floats = queries.host(ALL).astype(np.float64)
    if not np.isfinite(points).all():
        raise inputs.explain_sums(queries, None)
    return points


def _nearest(
    design: Design,
    backend: Backend,
    points: Floats,
    codes: Matrix,
    k: int,
    dtype: DType,
    shrink: int,
) -> tuple[Array, Array]:
    if not 1e-15 < design.spreads[design.rest].max(initial=0) < 1e15:
        dtype = FLOAT64  # or their squares would leave float32's range
    score, best = scan.code_scorer(design, backend, points, dtype), scan.Best(backend, k)
    for rows in slices(
        codes.shape[0], scan.block_rows(backend, len(points), len(design.axes)) // shrink
    ):
        best.add(score(backend.fetch(codes, rows)), rows.start)
    return best.in_order()
