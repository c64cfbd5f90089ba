"""Whatever users pass as `X`, as one `Matrix` or as `Rows`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from gpupca.base.ranges import slices
from gpupca.inputs import chunks, stored
from gpupca.inputs.kinds import adapt, is_anndata, is_array, is_collection, is_tensor
from gpupca.inputs.matrix import Matrix, is_sparse
from gpupca.inputs.rows import DENSE_VALUES, Rows

BACKED_ENTRIES = 1 << 22


def as_input(X: Any, sample_weight: Any = None) -> Matrix | Rows:
    """One matrix stays one, since more can be done with it, and sooner."""
    if not is_stream(X):
        matrix = as_matrix(X)
        if sample_weight is None:
            return matrix
        [weighted] = _weighted(sample_weight, False, iter([matrix]))
        return weighted
    rows = _stored_rows(X) or _streamed_rows(X)
    if sample_weight is not None:
        rows = rows.map(partial(_weighted, sample_weight, True))
    if chunks.is_dask(X):
        return replace(rows, on_workers=partial(chunks.reduce_chunks, X, sample_weight, as_rows))
    return rows


def as_rows(X: Any, sample_weight: Any = None) -> Rows:
    found = as_input(X, sample_weight)
    return Rows.of(found) if isinstance(found, Matrix) else found


def numbered(blocks: Iterable[Any], names: tuple[str, ...] | None = None) -> Iterator[Matrix]:
    """As batches that know their place."""
    first_row = 0
    for batch in map(as_matrix, blocks):
        if batch.source is None:
            batch.first_row = first_row
        batch.names, first_row = names or batch.names, first_row + batch.shape[0]
        yield batch


def _streamed_rows(X: Any) -> Rows:
    if chunks.is_dask(X):
        n, d = chunks.whole_rows(X).shape
        return Rows(lambda: numbered(chunks.computed_in_turn(X)), (None if np.isnan(n) else n, d))
    is_steady, is_once = isinstance(X, list | tuple), isinstance(X, Iterator)
    return Rows(partial(numbered, X), is_steady=is_steady, is_once=is_once)


def _stored_rows(X: Any, names: tuple[str, ...] | None = None) -> Rows | None:
    """Of files, and of arrays on disk that cannot be read a few rows at a time."""
    if isinstance(X, Rows):
        return X
    if hasattr(type(X), "__gpupca_rows__"):
        return X.__gpupca_rows__()  # type: ignore[no-any-return]
    if is_anndata(X):
        return _stored_rows(X.X, tuple(map(str, X.var_names))) if X.isbacked else None
    if hasattr(type(X), "virtual_sources") and stored.is_unwritten(X) and not np.isnan(X.fillvalue):
        raise ValueError(
            f"parts of the data set {X.name!r} were never written; if they are meant to hold "
            f"{X.fillvalue}, pass its values, as data[:]"
        )
    if hasattr(X, "chunks") and len(getattr(X, "shape", ())) == 2 and stored.has_tall_chunks(X):
        return Rows(lambda: numbered(stored.row_blocks(X, DENSE_VALUES), names), X.shape)
    if not (hasattr(type(X), "to_memory") and hasattr(X, "format")):
        return None
    # The sparse `X` of a backed AnnData, which reads all of a CSC matrix for any of its rows.
    (n, d), entries = map(int, X.shape), len(X.group["data"])
    size = n * BACKED_ENTRIES // max(entries, 1) if X.format == "csr" else n
    spans = list(slices(n, size))
    return Rows(lambda: numbered((X[s] for s in spans), names), (n, d), is_sparse(entries, (n, d)))


def is_stream(X: Any) -> bool:
    """Whether `X` is a series of batches and not one matrix."""
    if isinstance(X, (np.ndarray, Matrix)) or is_tensor(X):
        return False
    if isinstance(X, str | bytes | PathLike):
        raise TypeError("expected rows, not text or a path; to read files, use gpupca.open")
    if isinstance(X, list | tuple):
        return not X or _is_bundle(X[0]) or _depth(X[0]) >= 2
    if _stored_rows(X) or chunks.is_dask(X):
        return True
    if (
        is_collection(X)
        and len(X)
        and _depth(first := next(iter(X))) <= 1
        and not _is_bundle(first)
    ):
        return False
    return isinstance(X, Iterable) and not is_array(X) and not isinstance(X, Mapping)


def _is_bundle(item: Any) -> bool:
    """Features along with other things, as a DataLoader gives them."""
    if isinstance(item, list | tuple):
        return _depth(item) > 2
    return isinstance(item, Mapping) and not is_array(item)  # SciPy's DOK format is a dict


def _depth(item: Any) -> int:
    """Its dimensions, going by first items, so that nothing is converted."""
    if is_collection(item):
        return 1 + (_depth(next(iter(item))) if len(item) else 0)
    return len(getattr(item, "shape", ()))


def as_matrix(X: Any) -> Matrix:
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f":  # at once, for small batches
        return Matrix(X)
    if not is_tensor(X) and _is_bundle(X):
        raise ValueError(
            f"expected a 2-D array of rows, not a {type(X).__name__} of several things; from a "
            "loader, pass the features alone, as in (batch[0] for batch in loader)"
        )
    matrix = X if isinstance(X, Matrix) else adapt(X)
    if len(matrix.shape) > 2:
        raise ValueError(
            f"expected a 2-D array of rows, not shape {matrix.shape}; if the last axis holds the "
            f"features, pass X.reshape(-1, {matrix.shape[-1]}), or for one row from each item, "
            "X.reshape(len(X), -1)"
        )
    if len(matrix.shape) < 2:
        raise ValueError(
            f"expected a 2-D array of rows, not shape {matrix.shape}. Reshape your data: "
            "X.reshape(-1, 1) for one feature, X.reshape(1, -1) for one row"
        )
    return matrix


def _weighted(sample_weight: Any, is_stream: bool, batches: Iterator[Matrix]) -> Iterator[Matrix]:
    weights = adapt(sample_weight)
    if len(weights.shape) > 1:
        raise ValueError(f"sample_weight must be 1-D, not of shape {weights.shape}")
    if not weights.shape:
        same = np.float64(float(sample_weight))
        yield from (b.weighted(Matrix(np.broadcast_to(same, b.shape[:1]))) for b in batches)
        return
    seen = 0
    for batch in batches:
        span = slice(seen, seen + batch.shape[0])
        seen = span.stop
        if seen > weights.shape[0]:
            break
        yield batch.weighted(weights.section(span))
    if seen != weights.shape[0]:
        rows = f"at least {seen:,}" if is_stream and seen > weights.shape[0] else f"{seen:,}"
        raise ValueError(f"sample_weight has {weights.shape[0]:,} entries, but X has {rows} rows")
