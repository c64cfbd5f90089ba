"""One matrix, or a stream of them, as batches with their weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any, Self

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.ranges import slices
from gpupca.inputs import stored
from gpupca.inputs.chunks import computed_in_turn, is_dask
from gpupca.inputs.kinds import adapt, is_anndata, is_array, is_collection, is_tensor
from gpupca.inputs.matrix import Matrix, is_sparse

DENSE_VALUES = 1 << 22
BACKED_ENTRIES = 1 << 22


class Source(ABC):
    """Batches that can be read again, and that know where they came from."""

    @abstractmethod
    def batches(self) -> Iterator[Matrix]: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, int]: ...

    @property
    def is_sparse(self) -> bool:
        """Whether its batches are mostly as `Matrix.is_sparse`."""
        return False

    def picked(self, numbers: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
        """As `picked_rows`. A source that can skip rows does better than this."""
        return picked_from(self.batches(), numbers)

    def with_gaps(self) -> "Source":
        """The same rows, with NaN for the missing cells that would be refused."""
        return self

    def __gpupca_source__(self) -> Self:
        """A public object, such as `gpupca.open` gives, stands for its source by this method."""
        return self


class _Backed(Source):
    """The sparse `X` of an AnnData that was opened with `backed="r"`."""

    def __init__(self, matrix: Any) -> None:
        self._stored, self._entries = matrix, len(matrix.group["data"])

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._stored.shape[0]), int(self._stored.shape[1])

    @property
    def is_sparse(self) -> bool:
        return is_sparse(self._entries, self.shape)

    def batches(self) -> Iterator[Matrix]:
        n = self.shape[0]
        # AnnData reads all of a CSC matrix for any of its rows.
        size = n * BACKED_ENTRIES // max(self._entries, 1) if self._stored.format == "csr" else n
        for rows in slices(n, size):
            batch = adapt(self._stored[rows])
            batch.first_row = rows.start
            yield batch


class _Chunked(Source):
    """An array on disk whose chunks are too tall to be read a few rows at a time."""

    def __init__(self, data: Any) -> None:
        self._data = data

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._data.shape[0]), int(self._data.shape[1])

    def batches(self) -> Iterator[Matrix]:
        first = 0
        for batch in map(adapt, stored.row_blocks(self._data, DENSE_VALUES)):
            batch.first_row, first = first, first + batch.shape[0]
            yield batch


class _Named(Source):
    def __init__(self, source: Source, names: tuple[str, ...]) -> None:
        self._source, self._names = source, names

    @property
    def shape(self) -> tuple[int | None, int]:
        return self._source.shape

    @property
    def is_sparse(self) -> bool:
        return self._source.is_sparse

    def batches(self) -> Iterator[Matrix]:
        for batch in self._source.batches():
            batch.names = self._names
            yield batch


def _source_of(X: Any) -> Source | None:
    if hasattr(type(X), "__gpupca_source__"):
        return X.__gpupca_source__()  # type: ignore[no-any-return]
    if is_anndata(X):
        stored_apart = _source_of(X.X) if X.isbacked else None
        return stored_apart and _Named(stored_apart, tuple(map(str, X.var_names)))
    if hasattr(X, "chunks") and len(getattr(X, "shape", ())) == 2 and stored.has_tall_chunks(X):
        return _Chunked(X)
    return _Backed(X) if hasattr(type(X), "to_memory") and hasattr(X, "format") else None


def is_source(X: Any) -> bool:
    return _source_of(X) is not None


def is_stream(X: Any) -> bool:
    """Whether `X` is a series of batches and not one matrix."""
    if isinstance(X, (np.ndarray, Matrix)) or is_tensor(X):
        return False
    if isinstance(X, str | bytes | PathLike):
        raise TypeError(f"expected rows, not the text {X!r}; to read files, use gpupca.open")
    if isinstance(X, list | tuple):
        return not X or _is_bundle(X[0]) or _depth(X[0]) >= 2
    if _source_of(X) or is_dask(X):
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


def as_rows(X: Any) -> Any:
    """A `Matrix` or a `Source` if `X` can be one, and else the stream as it came."""
    return (_source_of(X) or X) if is_stream(X) else as_matrix(X)


def batches(X: Any) -> Iterator[Matrix]:
    if not is_stream(X):
        yield as_matrix(X)
    elif source := _source_of(X):
        yield from source.batches()
    else:
        first_row = 0
        for item in computed_in_turn(X) if is_dask(X) else X:
            batch = as_matrix(item)
            if batch.source is None:
                batch.first_row = first_row
            first_row += batch.shape[0]
            yield batch


def dense_batches(X: Any) -> Iterator[Matrix]:
    """As NumPy arrays of bounded size, for a source whose batches may be sparse."""
    for batch in batches(X):
        for rows in slices(
            batch.shape[0], batch.shape[0] if batch.is_dense else DENSE_VALUES // batch.shape[1]
        ):
            dense = Matrix(batch.host(rows))
            dense.names, dense.source = batch.names, batch.source
            dense.first_row = batch.first_row + rows.start
            yield dense


def picked_rows(rows: Matrix | Source, numbers: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
    """The rows of these rising numbers, in NumPy blocks, each with its own numbers."""
    return rows.picked(numbers) if isinstance(rows, Source) else picked_from([rows], numbers)


def picked_from(
    stream: Iterable[Matrix], numbers: HostArray
) -> Iterator[tuple[HostArray, HostArray]]:
    first = 0
    for batch in stream:
        start, stop = np.searchsorted(numbers, [first, first + batch.shape[0]])
        for span in slices(stop, DENSE_VALUES // max(batch.shape[1], 1), start):
            yield numbers[span], batch.pick(numbers[span] - first)
        if stop == len(numbers):
            return
        first += batch.shape[0]


def rows_in(X: Any) -> int | None:
    """Of what `as_rows` gave, if that is known without reading it."""
    return X.shape[0] if isinstance(X, Matrix | Source) else None


def known_rows(X: Any) -> int:
    """The rows that a stream is known to hold, which tells a big job from its first batch."""
    return (source.shape[0] or 0) if (source := _source_of(X)) else 0


def weighted_batches(X: Any, sample_weight: Any) -> Iterator[tuple[Matrix, Matrix | None]]:
    if sample_weight is None:
        yield from ((batch, None) for batch in batches(X))
        return
    weights = adapt(sample_weight)
    if len(weights.shape) > 1:
        raise ValueError(f"sample_weight must be 1-D, not of shape {weights.shape}")
    if not weights.shape:
        same = np.float64(float(sample_weight))
        yield from ((b, Matrix(np.broadcast_to(same, b.shape[:1]))) for b in batches(X))
        return
    seen, stream = 0, is_stream(X)
    for batch in batches(X):
        span = slice(seen, seen + batch.shape[0])
        seen = span.stop
        if seen > weights.shape[0] or (seen < weights.shape[0] and not stream):
            break
        yield batch, weights.section(span)
    if seen != weights.shape[0]:
        rows = f"at least {seen:,}" if stream and seen > weights.shape[0] else f"{seen:,}"
        raise ValueError(f"sample_weight has {weights.shape[0]:,} entries, but X has {rows} rows")
