"""What scikit-learn expects of an estimator: attributes that end in an underscore, and its tags."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError

from gpupca.base.dtypes import Floats
from gpupca.base.loans import lend
from gpupca.gather.moments import Moments, accumulator_of, moments_of
from gpupca.model.fitted import Fitted
from gpupca.solve.basis import Basis
from gpupca.solve.options import Whiten


class FittedAttributes(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    whiten: Whiten
    eps: float
    shrinkage: float
    missing: str
    _fitted: Fitted | None = None
    # With metadata routing, weights pass this step by unless it asks for them.
    __metadata_request__fit: ClassVar = {"sample_weight": False}
    __metadata_request__partial_fit: ClassVar = {"sample_weight": False}
    __metadata_request__transform: ClassVar = {"out": False}

    @property
    def components_(self) -> Floats:
        return lend(self._basis.components)

    @components_.setter
    def components_(self, value: ArrayLike) -> None:
        self._state.assign("components", value)

    @property
    def explained_variance_(self) -> Floats:
        return lend(self._basis.variances)

    @explained_variance_.setter
    def explained_variance_(self, value: ArrayLike) -> None:
        self._state.assign("variances", value)

    @property
    def explained_variance_ratio_(self) -> Floats:
        return self._basis.shares

    @property
    def singular_values_(self) -> Floats:
        return np.sqrt(self._basis.variances * self._basis.divisor)

    @property
    def mean_(self) -> Floats:
        return lend(self._basis.mean)

    @mean_.setter
    def mean_(self, value: ArrayLike) -> None:
        self._state.assign("mean", value)

    @property
    def scale_(self) -> Floats:
        return lend(self._basis.scale)

    @property
    def noise_variance_(self) -> float:
        return np.float64(self._basis.noise_variance)

    @property
    def n_components_(self) -> int:
        return len(self._basis.variances)

    @property
    def n_samples_(self) -> int:
        gathered = self._state.gathered
        return self._basis.count if gathered is None else gathered.count

    @property
    def n_samples_seen_(self) -> int:
        return self.n_samples_

    @property
    def var_(self) -> Floats:
        if (moments := self.moments_) is None:
            raise AttributeError("this PCA has no moments, so no variances of columns")
        gathered = accumulator_of(moments)
        return gathered.read(lambda sums: sums.scatter.diagonal() / sums.weight)

    @property
    def n_features_in_(self) -> int:
        return self._state.columns.width

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        if self._state.columns.names is None:
            raise AttributeError("this PCA was fitted on columns without names")
        return np.array(self._state.columns.names, dtype=object)

    @property
    def moments_(self) -> Moments | None:
        """A copy of the moments; None if they were not kept, or the rows were too wide for them."""
        gathered = self._state.gathered
        return None if gathered is None else moments_of(gathered)

    @property
    def n_filled_(self) -> int:
        fill = self._state.preparation.fill
        return fill.cells if fill else 0

    @property
    def device_(self) -> str:
        return self._state.device

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.missing == "mean"
        return tags

    @property
    def _state(self) -> Fitted:
        if self._fitted is None:
            raise NotFittedError("this PCA is not fitted yet; call fit first")
        own, terms = self._fitted.options, (self.eps, self.shrinkage)
        is_same = self.whiten is own.whiten or self.whiten == own.whiten == "zca"
        if not is_same or terms != (own.eps, own.shrinkage):  # one was set after the fit
            self._fitted.set_whitening(self.whiten, *terms)
        return self._fitted

    @property
    def _basis(self) -> Basis:
        fitted = self._state
        try:
            return fitted.basis
        except ValueError as error:  # `partial_fit` has had too few rows so far
            raise NotFittedError(*error.args) from None

    @property
    def _n_features_out(self) -> int:
        return self._basis.width
