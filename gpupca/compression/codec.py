"""The public wrapper of compression."""

from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpupca import inputs, migrations
from gpupca.base.dtypes import HostArray, result_dtype
from gpupca.base.memo import remembered
from gpupca.compression import layouts
from gpupca.compression.layouts import Layout, Metric, Spectrum
from gpupca.compression.maps import Decoding, Encoding, check_bytes
from gpupca.compression.rerank import by_originals
from gpupca.compression.search import EVERY_CLUSTER, Allowed, Corpus, narrowed, search
from gpupca.compression.training import ClusterCount, Training, check_options, usual_size
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.moments import Moments, accumulator_of, are_unit, mean_square, no_moments_to
from gpupca.inputs import Columns, Matrix, Rows
from gpupca.io.container import Contents
from gpupca.io.paths import PathLike
from gpupca.native import kernels

if TYPE_CHECKING:
    from gpupca.model.estimator import PCA


class Codec:
    """Stores each row in `bytes_per_vector` bytes, giving components bits by their variance.

    It does the job of faiss's `PQ`, but is built from a covariance. It uses the
    model's moments alone, so the model's `n_components` and whitening do not matter.

    Parameters
    ----------
    pca : PCA
        Fitted, with moments; for cosine, on rows of length 1. `Codec.fit` starts from rows instead.
    bytes_per_vector : int
        At most one for each column; by default 96, or as many as the columns if that is fewer.
    metric : "cosine", "ip" or "l2"
        How the rows will be searched.

    Attributes
    ----------
    bytes_per_vector : int
    metric : str
    clusters : int
        The number of centroids, or 0.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((1000, 32))
    >>> codec = gpupca.Codec.fit(X, bytes_per_vector=16)
    >>> codes = codec.encode(X)
    >>> codes.shape
    (1000, 16)
    >>> scores, indices = codec.search(X[7:8], codes, k=1)
    >>> indices
    array([[7]])
    """

    __module__ = "gpupca"

    def __init__(
        self, pca: "PCA", bytes_per_vector: int | None = None, metric: Metric = "cosine"
    ) -> None:
        if not hasattr(type(pca), "moments_"):
            raise TypeError(f"expected a fitted PCA, not {type(pca).__name__}; see Codec.fit")
        if (moments := pca.moments_) is None:
            raise no_moments_to("build a codec")
        check_options(bytes_per_vector, metric, pca.n_features_in_)
        if metric == "cosine":
            _check_unit_rows(moments)
        gathered = accumulator_of(moments)
        layout = layouts.design(
            Spectrum(gathered), metric, usual_size(pca.n_features_in_, bytes_per_vector)
        )
        self._hold(layout, gathered, pca.device)

    @classmethod
    def fit(
        cls,
        X: Any,
        bytes_per_vector: int | None = None,
        metric: Metric = "cosine",
        *,
        device: str = "auto",
        clusters: ClusterCount = "auto",
    ) -> Self:
        """Build a codec in one pass over an array, an iterable of batches or `gpupca.open`.

        With `clusters`, a code is the number of a k-means centroid and the row's residual from it.
        "auto" tries that on held-out rows, and keeps it only if it finds more neighbours.
        None is quicker.
        """
        training = Training(X, bytes_per_vector, metric, clusters, device)
        codec: Codec = object.__new__(cls)
        assert training.gathered.columns is not None
        size = usual_size(training.gathered.columns.width, bytes_per_vector)
        codec._hold(training.design(size), training.gathered, device)
        return codec  # type: ignore[return-value]

    @property
    def clusters(self) -> int:
        centroids = self._layout.centroids
        return len(centroids.steps) if centroids else 0

    @property
    def bytes_per_vector(self) -> int:
        return self._layout.size

    @property
    def metric(self) -> Metric:
        return self._layout.metric

    def encode(self, X: Any) -> Any:
        """(n, bytes_per_vector) uint8, in the kind and on the device of `X`."""
        return encoding_of(self)(X)

    def decode(self, codes: Any) -> Any:
        """The float32 rows that `codes` stand for; of length 1 if the metric is cosine."""
        return decoding_of(self)(codes if inputs.is_stream(codes) else self._as_codes(codes))

    def search(
        self, queries: Any, codes: Any, k: int = 10, *, rerank: Any = None, allowed: Any = None
    ) -> tuple[Any, Any]:
        """The `(scores, indices)` of each query's k nearest decoded rows, nearest first.

        Scores are cosines, inner products or squared distances. `rerank` is the original rows, by
        which a longer list is then scored exactly. `allowed` is a mask of the rows that may be
        found. With fewer than k to choose from, there are that many columns.
        """
        check_k(k)
        queries, codes = queries_for(self, queries), inputs.as_input(codes)
        if isinstance(codes, Matrix):
            self._as_codes(codes)
        elif not codes.is_steady:
            raise TypeError(
                "codes are read more than once, so must be an array or gpupca.open(...)"
            )
        elif (codes := codes.counted()).shape[0]:
            self._as_codes(next(codes.batches()))
        n, dtype = codes.shape[0] or 0, result_dtype(queries.dtype)
        if rerank is not None:
            rerank = by_originals(originals_for(self, rerank, n), self._layout, codes)
        corpus, allowed = Corpus(self._layout, codes, self._device), Allowed.checked(allowed, n)
        scores, rows = search(corpus, queries, int(k), allowed, EVERY_CLUSTER, rerank, dtype)
        return _like(queries, narrowed(scores, dtype)), _like(queries, rows)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one safetensors file, which `gpupca.load` opens."""
        layouts.write(path, self._layout, self._columns, overwrite)

    def __repr__(self) -> str:
        return (
            f"<Codec of {self._columns.width:,} values in {self._layout.size} bytes, {self.metric}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """What its file holds."""
        settings, tensors = self._layout.contents()
        file = {"version": self._layout.VERSION, "settings": settings, "tensors": tensors}
        return migrations.stamped(file | {"names": self._columns.names, "device": self._device})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.current("Codec", state)
        names, self._device = state.pop("names"), state.pop("device")
        self._layout, columns = layouts.read(Contents(Path("the pickle"), layouts.KIND, **state))
        self._columns = Columns(columns.width, names)

    def _hold(self, layout: Layout, gathered: Accumulator, device: str) -> None:
        assert gathered.columns is not None
        self._layout, self._columns, self._device = layout, gathered.columns, device

    def _as_codes(self, codes: Any) -> Matrix:
        matrix = inputs.as_matrix(codes)
        check_bytes(matrix.dtype)
        if matrix.shape[1] != self._layout.size:
            raise ValueError(
                f"the codes have {matrix.shape[1]} bytes a row, but this codec's have "
                f"{self._layout.size}"
            )
        return matrix


def codec_from(layout: Layout, columns: Columns, device: str) -> Codec:
    codec = object.__new__(Codec)
    codec.__dict__.update(_layout=layout, _columns=columns, _device=device)
    return codec


def layout_of(codec: Codec) -> Layout:
    return codec._layout  # noqa: SLF001


def encoding_of(codec: Codec) -> Encoding:
    given = codec._layout, codec._columns, codec._device  # noqa: SLF001
    return remembered(codec, kernels.chosen(), lambda: Encoding(*given))


def decoding_of(codec: Codec) -> Decoding:
    return Decoding(codec._layout, codec._device)  # noqa: SLF001


def features_of(codec: Codec) -> tuple[str, ...]:
    return codec._columns.names or ()  # noqa: SLF001


def device_of(codec: Codec) -> str:
    return str(codec._device)  # noqa: SLF001


def queries_for(codec: Codec, given: Any) -> Matrix:
    """A data set's columns are picked by the codec's names, as those of rows are."""
    columns = codec._columns  # noqa: SLF001
    if type(given) is Matrix and given.shape[1:] == (columns.width,) and not given.names:
        return given
    if not inputs.is_stream(given):
        queries = inputs.as_matrix(given)
        columns.join(Columns.of(queries), "the codec", "each query")
        return queries
    batches = encoding_of(codec).rows_of(given).dense_batches()
    blocks = [queries_for(codec, batch).data for batch in batches]
    return Matrix(np.concatenate([np.empty((0, columns.width), np.float32), *blocks]))


def originals_for(codec: Codec, given: Any, n: int) -> Rows:
    """Of n codes."""
    encoding = encoding_of(codec)
    if not (originals := encoding.rows_of(given)).is_steady:
        raise TypeError("rerank must be an array or gpupca.open(...), whose rows can be picked")
    count, width = originals.counted().shape
    names = None if inputs.is_stream(given) else next(originals.batches()).names
    encoding.columns.join(Columns(width, names), "the codec", "rerank")
    if count != n:
        raise ValueError(
            f"rerank has {count:,} rows, but there are {n:,} codes; give every row that was "
            "encoded, in that order, with any that were removed or replaced since"
        )
    return originals


def _like(queries: Matrix, found: HostArray) -> Any:
    result = inputs.result_like(queries, found.shape, found.dtype)
    if found.size:
        result.write(slice(0, len(found)), np.ascontiguousarray(found))
    return result.result()


def check_k(k: object) -> None:
    if not (isinstance(k, (int, Integral)) and int(k) > 0):
        raise ValueError(f"k must be a positive whole number, not {k!r}")


def _check_unit_rows(moments: Moments) -> None:
    if not are_unit(moments):
        length = mean_square(moments) ** 0.5
        raise ValueError(
            f"cosine needs a model fitted on unit rows, but this one's have a typical length of "
            f"{length:.4g}; fit the codec on the rows, or use the metric ip or l2"
        )
