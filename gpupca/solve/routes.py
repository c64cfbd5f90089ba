"""Whether to form a covariance at all. docs/method.md has these rules as a table."""

import math
from collections.abc import Iterator
from typing import Any

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.inputs import Matrix, Source
from gpupca.solve import from_rows, gram
from gpupca.solve.options import Options
from gpupca.solve.problem import Route

# From these widths, passes over the rows are quicker than a covariance that is not wanted.
MIN_THIN_COLUMNS, MIN_DENSE_COLUMNS = 4097, 8193
MOST_THIN_GRAM_ROWS = 2048  # beyond this, passes are quicker than the Gram matrix of sparse rows
ROOMY = 48  # bytes for each entry of d × d, with which a covariance leaves room for all else


def route_for(rows: Any, options: Options, keeps_moments: bool, device: str) -> Route:
    """`rows` is what `inputs.as_rows` gave."""
    if isinstance(rows, Iterator) and not keeps_moments:
        raise TypeError(
            "moments=False may read the rows many times, but an iterator can be read only once; "
            "pass an array, a list of batches or gpupca.open(...), or keep the moments"
        )
    n, d, first = _shape(rows, peek=not keeps_moments)
    if d < gram.MIN_COLUMNS:
        return Route.MOMENTS
    memory = dispatch.for_fitting(device, first, 0).memory()
    is_thin = rows.is_thin if isinstance(rows, Source) else first is not None and first.is_thin
    can_pass = from_rows.can_solve(d, options.n_components)
    has_room = ROOMY * d * d <= memory
    if n is None or not isinstance(rows, Matrix | Source):
        if keeps_moments and has_room:
            return Route.MOMENTS
        n = _count_up_to(rows, d) if n is None else n
    if gram.is_wide(n, d):
        is_slow = is_thin and n > MOST_THIN_GRAM_ROWS
        avoids_gram = is_slow or gram.bytes_needed(n, d, options) > memory
        return Route.PASSES if can_pass and avoids_gram else Route.GRAM
    is_quicker = not keeps_moments and d >= (MIN_THIN_COLUMNS if is_thin else MIN_DENSE_COLUMNS)
    return Route.PASSES if can_pass and (is_quicker or not has_room) else Route.MOMENTS


def _shape(rows: Any, peek: bool) -> tuple[int | None, int, Matrix | None]:
    """The rows if known; the columns, or 0 if not; and a batch, if one is at hand."""
    if isinstance(rows, Matrix):
        return rows.shape[0], rows.shape[1], rows
    if isinstance(rows, Source):
        return *rows.shape, None
    if inputs.is_dask(rows):
        n, d = inputs.whole_rows(rows).shape
        return None if math.isnan(n) else n, d, None
    first = next(inputs.batches(rows), None) if peek or isinstance(rows, list | tuple) else None
    return None, first.shape[1] if first else 0, first


def _count_up_to(rows: Any, enough: int) -> int:
    count = 0
    for batch in inputs.batches(rows):
        count += batch.shape[0]
        if count >= enough:
            break
    return count
