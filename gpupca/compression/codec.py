"""The public face of compression."""

from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.adapt import result_like
from gpupca.backends.matrix import ALL, Matrix, row_ranges
from gpupca.backends.protocol import Affine, Backend, Step
from gpupca.compression import coding, scan, stored, unit_rows
from gpupca.compression.design import Design, Metric, Spectrum
from gpupca.dtypes import FLOAT32, FLOAT64, Array, DType, Floats, result_dtype
from gpupca.inputs import Columns
from gpupca.io import container
from gpupca.io.atomic import PathLike
from gpupca.mapping import RowMap
from gpupca.moments import Moments

if TYPE_CHECKING:
    from gpupca.estimator import PCA

BYTES: DType = np.dtype(np.uint8)
UNIT_TOLERANCE = 2e-3


class Codec:
    """Stores each row in `bytes_per_vector` bytes, giving components bits by their variance.

    It does the job of faiss's `PQ`, but is built from a covariance, with no k-means. It uses the
    model's moments alone, so the model's `n_components` and whitening do not matter.
    """

    def __init__(self, pca: "PCA", bytes_per_vector: int = 96, metric: Metric = "cosine") -> None:
        from gpupca.estimator import PCA

        if not isinstance(pca, PCA):
            raise TypeError(f"expected a fitted PCA, not {type(pca).__name__}; see Codec.fit")
        moments = pca._moments_to("build a codec")
        check_options(bytes_per_vector, metric, pca.n_features_in_)
        if metric == "cosine":
            _check_unit_rows(moments)
        self._design = Spectrum(moments, metric).design(int(bytes_per_vector))
        self._columns, self._device = pca._state.columns, pca.device

    @classmethod
    def fit(
        cls, X: Any, bytes_per_vector: int = 96, metric: Metric = "cosine", *, device: str = "auto"
    ) -> Self:
        """Build a codec in one pass over an array, an iterable of batches or `gpupca.open`."""
        moments = gather(X, bytes_per_vector, metric, device)
        design = Spectrum(moments, metric).design(int(bytes_per_vector))
        return cls._of(design, moments._columns, device)

    @property
    def bytes_per_vector(self) -> int:
        return self._design.size

    @property
    def metric(self) -> Metric:
        return self._design.metric

    def encode(self, X: Any) -> Any:
        """(n, bytes_per_vector) uint8, in the kind and on the device of `X`."""
        return self._encoding()(X)

    def decode(self, codes: Any) -> Any:
        """The float32 rows that `codes` stand for; of length 1 if the metric is cosine."""
        return self._decoding()(codes if inputs.is_stream(codes) else self._as_codes(codes))

    def search(self, queries: Any, codes: Any, k: int = 10) -> tuple[Any, Any]:
        """The `(scores, indices)` of each query's k nearest decoded rows, nearest first.

        Scores are cosines, inner products or squared distances. With fewer than k codes, there
        are that many columns.
        """
        if not (isinstance(k, Integral) and k > 0):
            raise ValueError(f"k must be a positive whole number, not {k!r}")
        queries, codes = inputs.as_matrix(queries), self._as_codes(codes)
        self._columns.join(Columns.of(queries), "the codec", "each query")
        count, k = queries.shape[0], min(int(k), codes.shape[0])
        dtype = result_dtype(queries.dtype)
        scores = result_like(queries, (count, k), dtype)
        indices = result_like(queries, (count, k), np.dtype(np.int64))
        placed = queries if codes.gpu is None else codes
        products = count * codes.shape[0] * queries.shape[1]
        backend = dispatch.for_applying(self._device, placed, products)
        for span in row_ranges(count if k else 0, scan.QUERY_ROWS):
            points = self._points(queries.section(span))
            with backend.scope(placed):
                costs, found = self._nearest(backend, points, codes, k, dtype)
                values = scan.scores_from_costs(self._design, points, costs).astype(dtype)
            if not np.isfinite(values).all():
                raise ValueError(f"the scores overflow {dtype}; pass float64 queries")
            scores.write(span, values)
            indices.write(span, found)
        return scores.result(), indices.result()

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `gpupca.load` opens."""
        container.write(path, stored.KIND, *stored.contents(self._design, self._columns))

    def __repr__(self) -> str:
        return (
            f"<Codec of {self._columns.width:,} values in {self._design.size} bytes, {self.metric}>"
        )

    @classmethod
    def _of(cls, design: Design, columns: Columns | None, device: str) -> Self:
        assert columns is not None
        codec = object.__new__(cls)
        codec._design, codec._columns, codec._device = design, columns, device
        return codec

    def _encoding(self) -> RowMap:
        design = self._design
        grid = coding.to_grid(design)

        def step(backend: Backend, _: DType, source: DType) -> Step:
            return coding.encoder(design, backend, grid.safe_dtype(result_dtype(source)))

        find_fault = unit_rows.find_fault if design.metric == "cosine" else inputs.find_fault
        return RowMap(
            self._columns,
            design.size,
            "the codec",
            self._device,
            step,
            lambda _: (BYTES, BYTES),
            find_fault,
        )

    def _decoding(self) -> RowMap:
        design = self._design
        affine = Affine(np.zeros(len(design.axes)), design.axes, design.origin)

        def step(backend: Backend, dtype: DType, source: DType) -> Step:
            _check_bytes(source)
            coordinates = coding.coordinates(design, backend, dtype)
            project = backend.projector(affine, dtype)
            return lambda codes, into: project(coordinates(codes), into)

        width = self._columns.width
        return RowMap(
            Columns(design.size),
            width,
            "the codec",
            self._device,
            step,
            lambda _: (FLOAT32, FLOAT32),
        )

    def _as_codes(self, codes: Any) -> Matrix:
        matrix = inputs.as_matrix(codes)
        _check_bytes(matrix.dtype)
        if matrix.shape[1] != self._design.size:
            raise ValueError(
                f"the codes have {matrix.shape[1]} bytes a row, but this codec's have "
                f"{self._design.size}"
            )
        return matrix

    def _points(self, queries: Matrix) -> Floats:
        if self.metric == "cosine":
            queries = unit_rows.unit_rows(queries)
        points: Floats = queries.host(ALL).astype(np.float64)
        if not np.isfinite(points).all():
            raise inputs.explain_sums(queries, None)
        return points

    def _nearest(
        self, backend: Backend, points: Floats, codes: Matrix, k: int, dtype: DType
    ) -> tuple[Array, Array]:
        if not 1e-15 < self._design.spreads[self._design.rest].max(initial=0) < 1e15:
            dtype = FLOAT64  # or their squares would leave float32's range
        score, best = scan.code_scorer(self._design, backend, points, dtype), scan.Best(backend, k)
        for rows in row_ranges(codes.shape[0], scan.block_rows(*points.shape)):
            labels = backend.xp.arange(rows.start, rows.stop, dtype=np.int64)
            best.add(score(backend.fetch(codes, rows)), labels)
        return best.in_order()


def gather(X: Any, largest_size: int, metric: Metric, device: str) -> Moments:
    check_options(largest_size, metric, None)
    moments = Moments(device)
    rows = unit_rows.unit_batches(X) if metric == "cosine" else X
    moments._update(rows, None, lambda batch: check_options(largest_size, metric, batch.shape[1]))
    return moments


def check_options(size: object, metric: object, width: int | None) -> None:
    if metric not in get_args(Metric):
        raise ValueError(f"metric must be 'cosine', 'ip' or 'l2', not {metric!r}")
    if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < 1:
        raise ValueError(f"bytes_per_vector must be a positive whole number, not {size!r}")
    if width is not None and int(size) > width:
        raise ValueError(
            f"{size} bytes is more than rows of {width} values can use, at 8 bits each; "
            f"ask for at most {width} bytes"
        )


def _check_bytes(dtype: DType) -> None:
    if dtype != BYTES:
        raise ValueError(f"codes are uint8, as `encode` gives them, not {dtype}")


def _check_unit_rows(moments: Moments) -> None:
    mean_square = float(moments.covariance().trace() + moments.mean @ moments.mean)
    if abs(mean_square - 1) > UNIT_TOLERANCE:
        raise ValueError(
            f"cosine needs a model fitted on unit rows, but this one's have a typical length of "
            f"{np.sqrt(mean_square):.4g}; fit the codec on the rows, or use the metric ip or l2"
        )
