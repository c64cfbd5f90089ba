"""`PCA`: fitting, and applying the fit."""

import copy
import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpupca import inputs, migrations
from gpupca.backends import dispatch
from gpupca.backends.row_map import AffineMap, RowMap
from gpupca.base.dtypes import DType, Floats, HostArray, Precision, check_precision
from gpupca.base.locks import lock_of, locked
from gpupca.gather import cluster
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.missing import Fill
from gpupca.gather.moments import Moments, accumulator_of, moments_of
from gpupca.gather.preparation import Preparation, prepared
from gpupca.inputs import ALL, Columns, Matrix, Needs, Rows
from gpupca.io import container
from gpupca.io.atomic import new_file
from gpupca.io.marks import check_replaceable
from gpupca.io.paths import PathLike
from gpupca.model import export, model_file
from gpupca.model.attributes import FittedAttributes
from gpupca.model.fitted import Fitted
from gpupca.model.likelihood import LogDensity
from gpupca.model.quantize import KINDS, REACH, Quantizer
from gpupca.solve.assemble import Solution, check_resolved
from gpupca.solve.basis import Basis
from gpupca.solve.operators import with_squares_left
from gpupca.solve.options import Options, Whiten, checked_flag, gathering_precision, is_count
from gpupca.solve.run import plan_of_rows, solve_rows, solve_sums


class PCA(FittedAttributes):
    """Exact principal component analysis, in one pass over the rows.

    It stands in for scikit-learn's `PCA` and `IncrementalPCA`. Their solver arguments are
    accepted and change nothing, since the solve is always exact.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        How many to keep; or the share of the variance to exceed; or Minka's estimate; or all.
    whiten : bool or "zca"
        Scale each score to variance 1. Directions that hold only rounding noise become 0.
        "zca" then rotates back, to give d values and not k.
    center : bool
        If false, decompose the second moment about the origin, as `TruncatedSVD` does.
    standardize : bool
        Divide each column by its standard deviation, and so decompose the correlations.
    ddof : int
        Variances are over Σw − ddof.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where the work is done. "auto" uses a GPU for rows on one, and for large jobs.
    precision : "auto", "double" or "fast"
        How near to float64 the covariance must be.
    moments : bool
        Keep the covariance, where it fits in memory. If false, the model cannot go on learning,
        and wide rows are read many times instead of being summed into d × d.
    normalize : bool
        Scale each row to length 1 first, in `fit` and in `transform`, as cosines need.
    missing : "raise" or "mean"
        What to do with NaN. "mean" puts its column's mean in its place, as `SimpleImputer` does.
    eps, shrinkage : float
        Whitening divides by √((1 − shrinkage) λ + shrinkage λ̄ + eps), where λ̄ is the mean of all
        d variances. So `shrinkage`, from 0 to 1, does not depend on the features' scale.

    Attributes
    ----------
    components_ : ndarray of shape (k, d)
        Orthonormal directions, by falling variance.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray of shape (k,)
    mean_, scale_ : ndarray of shape (d,)
        What is taken from each column, and what it is then divided by.
    noise_variance_ : float
        The mean variance of the directions left out.
    n_components_, n_samples_, n_samples_seen_, n_features_in_ : int
    n_filled_ : int
        The missing cells that the fit filled.
    var_ : ndarray of shape (d,)
        Each column's variance, over Σw. Only if the model has moments.
    feature_names_in_ : ndarray of shape (d,)
        Only if the columns had names.
    moments_ : Moments or None
        A copy of what the model was solved from.
    device_ : str
        Where it was fitted.

    Examples
    --------
    >>> pca = gpupca.PCA(1).fit([[0, 0], [3, 4], [6, 8]])
    >>> pca.components_, pca.explained_variance_
    (array([[0.6, 0.8]]), array([25.]))
    >>> pca.transform([[9, 12]])
    array([[10.]])
    """

    __module__ = "gpupca"

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        whiten: Whiten = False,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        device: str = "auto",
        precision: Precision = "auto",
        copy: bool = True,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        moments: bool = True,
        batch_size: int | None = None,
        normalize: bool = False,
        missing: str = "raise",
        eps: float = 0.0,
        shrinkage: float = 0.0,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.device = device
        self.precision = precision
        self.copy = copy
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.moments = moments
        self.batch_size = batch_size
        self.normalize = normalize
        self.missing = missing
        self.eps = eps
        self.shrinkage = shrinkage

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to an array, a Dask array, or an iterable of batches."""
        options, given = self._options(), inputs.as_input(X, sample_weight)
        if isinstance(given, Matrix) and not given.shape[1]:
            raise ValueError(
                f"X has 0 feature(s) (shape={given.shape}) while a minimum of 1 is required."
            )
        with prepared(given, self.missing == "mean", bool(self.normalize)) as (rows, preparation):
            precision, gathered = gathering_precision(self.precision, self.whiten), None
            plan = plan_of_rows(rows, self.device, options, precision, self.moments)
            found = solve_rows(rows, self.device, options, precision, plan) if plan else None
            if found is None:
                gathered = self._gather(Accumulator(), rows, options, last=True)
                found = solve_sums(gathered, options, plan)
            elif plan and plan.of_sums and self.moments and isinstance(rows, Matrix):
                self._configure(gathered := Accumulator(), options).hold(rows)
        return self._keep(found, options, gathered, preparation)

    @locked
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those already seen. The solve waits until a result is read."""
        options, fitted = self._options(), self._fitted
        if not self.moments:
            raise ValueError("partial_fit needs the moments; with moments=False, use fit")
        preparation = fitted.preparation if fitted else Preparation(None, bool(self.normalize))
        if self.missing == "mean" or preparation.fill:
            raise ValueError(
                "with missing='mean', the means of all the rows are needed first; pass all the "
                "batches to one fit"
            )
        if preparation.normalize != self.normalize:
            raise ValueError("normalize has been changed since the first rows; fit again")
        if fitted and fitted.options is not options:  # a batch like the last is not checked again
            options.check_rank(fitted.columns.width, f"n_features={fitted.columns.width}")
        rows = inputs.as_input(X, sample_weight)
        if fitted and isinstance(rows, Rows):
            rows = rows.suited(Needs(fitted.columns.names))
        rows = preparation.of_rows(rows) if preparation else rows
        gathered = Accumulator() if fitted is None else fitted.gathered_to("learn from more rows")
        with lock_of(gathered):  # which a solve on another thread may be reading
            gathered = self._gather(gathered, rows, options, last=False)
        if gathered.columns is not None:
            where = gathered.backend.name
            self._fitted = Fitted(gathered.columns, options, where, gathered, None, preparation)
        return self

    def fit_moments(self, moments: Moments) -> Self:
        """Solve from a copy of moments gathered elsewhere; with `normalize`, of unit rows."""
        if not isinstance(moments, Moments):
            raise TypeError(f"expected Moments, not {type(moments).__name__}")
        options = self._options()
        own = self._configure(Accumulator(), options).plus(accumulator_of(copy.copy(moments)))
        found = solve_sums(own, options)
        check_resolved(own, options, found.basis)
        if self.missing == "mean" and self.normalize:
            raise ValueError("the moments of unit rows lack the means that missing='mean' needs")
        fill = Fill(moments_of(own).mean, 0) if self.missing == "mean" else None
        return self._keep(found, options, own, Preparation(fill, bool(self.normalize)))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit(X).transform(X)`, so `X` is read twice."""
        if isinstance(X, Iterator):
            raise TypeError("an iterator can be read only once; call fit, then transform")
        trial = copy.copy(self).fit(X, sample_weight=sample_weight)
        scores = apply_map(projection_of(trial), X)
        self._fitted = fitted_of(trial)
        return scores

    def transform(self, X: Any, *, out: Any = None) -> Any:
        """The scores, in the kind and on the device of `X`; or in `out`, of any float dtype."""
        return apply_map(projection_of(self), X, out)

    def quantize(
        self, X: Any, dtype: str = "int8", *, normalize: bool = False, reach: float = REACH
    ) -> HostArray:
        """The scores for a vector store, rotated: as "int8", or as "bits", eight to a byte.

        `normalize` scales each row of scores to length 1 first, for cosines. `reach` is the
        deviations that 127 stands for; a row that would lose by clipping is refused.
        """
        return quantizer_of(self, dtype, normalize, reach)(X)

    def inverse_transform(self, X: Any) -> Any:
        """The rows that these scores stand for."""
        affine, columns = self._state.affine(inverse=True), Columns(self._basis.width)
        return apply_map(AffineMap(affine, columns, self.device, self.precision), X)

    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under probabilistic PCA."""
        return apply_map(self._log_density(), X)[:, 0]

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        log_density, total, count = self._log_density(), 0.0, 0
        for batch in log_density.rows_of(X).batches():
            total += float(log_density.of_batch(batch).host(ALL).sum(dtype=np.float64))
            count += batch.shape[0]
        if not count:
            raise ValueError("there are no rows to score")
        return total / count

    def get_covariance(self) -> Floats:
        """The covariance of the probabilistic model, in the units of the input."""
        return self._basis.covariance()

    def get_precision(self) -> Floats:
        """The inverse of `get_covariance()`."""
        return self._basis.precision()

    @locked
    def truncate(self, k: int) -> Self:
        """A new model of the first `k` components, with no refit."""
        fitted = self._state
        if not (is_count(k) and k <= self.n_components_):
            raise ValueError(f"k must be a whole number from 0 to {self.n_components_}, not {k!r}")
        options, gathered = replace(fitted.options, n_components=k), copy.copy(fitted.gathered)
        model = self._holding(
            replace(fitted, options=options, gathered=gathered, solved=fitted.basis.truncate(k))
        )
        model.n_components = k
        return model

    @locked
    def save(self, path: PathLike, *, moments: bool = True, overwrite: bool = False) -> None:
        """Write one safetensors file. With the moments it can go on learning, or be merged.

        It replaces a model, and anything else only with `overwrite`.
        """
        parameters = {name: getattr(self, name) for name in model_file.PARAMETERS}
        model_file.write(path, parameters, self._state, moments, overwrite)

    def to_faiss(self, index: Any = None) -> Any:
        """A trained `faiss.LinearTransform` equal to `transform`; or that before an `index`."""
        return export.to_faiss(self._state, index)

    def to_onnx(self, path: PathLike, *, normalize: bool = False, overwrite: bool = False) -> None:
        """Write `transform` as a graph from "rows" to "scores". `normalize` scales the scores."""
        graph = export.to_onnx(self._state, normalize)
        check_replaceable(path, "onnx", overwrite)
        with new_file(path) as file:
            file.write(graph)

    def to_sentence_transformers(self, *, normalize: bool = False) -> Any:
        """A module equal to `transform`, to append to a `SentenceTransformer`.

        The saved model loads without gpupca. `normalize` scales each row of scores to length 1.
        """
        return export.to_sentence_transformers(self._state, normalize)

    @locked
    def __copy__(self) -> Self:
        """A copy that can go on learning without changing this one."""
        fitted = self._fitted
        return self._holding(fitted and replace(fitted, gathered=copy.copy(fitted.gathered)))

    def __getstate__(self) -> dict[str, Any]:
        fitted = self._fitted and self._fitted.stored()
        return migrations.stamped(super().__getstate__() | {"_fitted": fitted})

    def __setstate__(self, state: dict[str, Any]) -> None:
        fitted = (state := migrations.current("PCA", state)).pop("_fitted", None)
        super().__setstate__(state | ({"_fitted": Fitted.restored(fitted)} if fitted else {}))

    def _holding(self, fitted: Fitted | None) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _fitted=fitted)
        if config := self.__dict__.get("_sklearn_output_config"):
            twin.__dict__.update(_sklearn_output_config=dict(config))
        return twin

    def _options(self) -> Options:
        given = _PARAMETERS(self)
        try:
            return _checked(*given)
        except TypeError:  # one cannot be hashed
            return _checked.__wrapped__(*given)

    def _configure(self, accumulator: Accumulator, options: Options) -> Accumulator:
        accumulator.device = self.device
        accumulator.precision = gathering_precision(self.precision, self.whiten)
        accumulator.aim_at(options.kept)
        return accumulator

    def _gather(
        self, gathered: Accumulator, rows: Matrix | Rows, options: Options, *, last: bool
    ) -> Accumulator:
        def check(batch: Matrix) -> None:
            if gathered.columns is not None:
                gathered.columns.join(Columns.of(batch), "PCA", batch.source)
            options.check_rank(batch.shape[1], f"n_features={batch.shape[1]}")

        self._configure(gathered, options)
        if isinstance(rows, Matrix) or not rows.on_workers:
            return gathered.update(rows, None, check, last=last)
        check(Matrix(np.empty((0, rows.shape[1]))))
        more = cluster.moments(rows, self.device, gathered.precision, gathered.components)
        return gathered.plus(accumulator_of(more))

    @locked
    def _keep(
        self,
        found: Solution,
        options: Options,
        gathered: Accumulator | None,
        preparation: Preparation,
    ) -> Self:
        basis = found.basis
        if gathered and not self.moments:
            basis, gathered = with_squares_left(basis, gathered, options), None
        self._fitted = Fitted(found.columns, options, found.device, gathered, basis, preparation)
        return self

    def _load(self, file: container.Contents) -> Self:
        try:
            options = self._options()
        except ValueError as error:
            raise file.damaged(str(error)) from None
        device = dispatch.for_applying(self.device, None, 0).name
        self._fitted = model_file.read_fitted(file, options, device)
        self._fitted.set_whitening(self.whiten, self.eps, self.shrinkage)
        if self._fitted.gathered is not None:
            self._configure(self._fitted.gathered, options)
        return self

    def _log_density(self) -> RowMap:
        fitted = self._state
        return fitted.preparation.before(LogDensity(self._basis, fitted.columns, self.device))


_PARAMETERS = operator.attrgetter(
    *("moments", "normalize", "missing", "device", "precision"), *Options.__match_args__
)


@functools.lru_cache(typed=True)  # since `partial_fit` asks for every batch
def _checked(
    moments: Any, normalize: Any, missing: Any, device: Any, precision: Any, *of_solve: Any
) -> Options:
    options = Options.checked(*of_solve)
    checked_flag("moments", moments)
    checked_flag("normalize", normalize)
    if not (isinstance(missing, str) and missing in ("raise", "mean")):
        raise ValueError(f"missing must be 'raise' or 'mean', not {missing!r}")
    dispatch.check_device(device)
    check_precision(precision)
    return options


def fitted_of(pca: PCA) -> Fitted:
    """What the rest of gpupca works with, inside the public wrapper."""
    return pca._state  # noqa: SLF001


def pca_from(file: container.Contents, device: str) -> PCA:
    return PCA(**model_file.read_parameters(file), device=device)._load(file)  # noqa: SLF001


def projection_of(pca: PCA, *, dtype: DType | None = None, normalize: bool = False) -> RowMap:
    fitted = fitted_of(pca)

    def build(_: Basis) -> RowMap:
        given = fitted.affine(), fitted.columns, pca.device, pca.precision
        return fitted.preparation.before(AffineMap(*given, dtype=dtype, normalize=normalize))

    return fitted.derived((pca.device, pca.precision, dtype, normalize), build)


def quantizer_of(pca: PCA, kind: str, normalize: bool, reach: float) -> Quantizer:
    if kind not in KINDS:
        raise ValueError(f"dtype must be 'int8' or 'bits', not {kind!r}")
    if not 0 < reach < np.inf:
        raise ValueError(f"reach must be a positive number of deviations, not {reach!r}")
    fitted, given = fitted_of(pca), (kind, bool(normalize), pca.device, pca.precision, reach)
    return fitted.derived(given, lambda _: Quantizer(fitted, *given))


def apply_map(row_map: RowMap, X: Any, out: Any = None) -> Any:
    return cluster.map_lazily(row_map, X) if out is None and inputs.is_dask(X) else row_map(X, out)
