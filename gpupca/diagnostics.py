"""Questions about a fit: is it worth it, what makes a component, and which rows do not fit?"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.base.extras import require
from gpupca.base.ranges import first_true
from gpupca.gather.moments import Moments
from gpupca.inputs import ALL, adapt
from gpupca.model import outliers

if TYPE_CHECKING:
    from gpupca.model.estimator import PCA
    from gpupca.model.fitted import Fitted

__all__ = [
    "bartlett_sphericity",
    "hotelling_t2",
    "loadings",
    "reconstruction_error",
    "variance_along",
]


class Distances(NamedTuple):
    """How far out some rows are.

    Attributes
    ----------
    values : array of shape (n,)
        In the kind and on the device of the rows.
    limit : float
        The control limit, which rows like the fitted ones stay under with the given confidence.
    """

    values: Any
    limit: float


class Sphericity(NamedTuple):
    """The result of Bartlett's test.

    Attributes
    ----------
    statistic : float
    df : int
        Its degrees of freedom.
    pvalue : float
        The chance of so large a statistic if no columns were correlated.
    """

    statistic: float
    df: int
    pvalue: float


def variance_along(m: Moments, directions: Any) -> Floats:
    """vᵀCv for each row v of `directions`, normalised first. C is the 1/n covariance.

    Parameters
    ----------
    m : Moments
    directions : array of shape (k, d) or (d,)

    Examples
    --------
    >>> m = gpupca.Moments().update([[1, 1], [-1, -1]])
    >>> gpupca.diagnostics.variance_along(m, [[1, 0], [1, 1], [1, -1]]).round(9)
    array([1., 2., 0.])
    """
    covariance = m.covariance()
    vectors = np.atleast_2d(adapt(directions).host(ALL).astype(np.float64))
    if vectors.shape[1:] != (len(covariance),):
        raise ValueError(f"directions must have shape (k, {len(covariance)}), not {vectors.shape}")
    sizes = np.abs(vectors).max(axis=1, keepdims=True)
    if (row := first_true(~(np.isfinite(sizes) & (sizes > 0)))) is not None:
        raise ValueError(f"direction {row} is zero or not finite, so it points nowhere")
    vectors /= sizes
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    variances: Floats = np.maximum(((vectors @ covariance) * vectors).sum(axis=1), 0)
    return variances


def bartlett_sphericity(m: Moments) -> Sphericity:
    """Test whether the columns are all uncorrelated, which would leave PCA nothing to find.

    The statistic −(n − 1 − (2p + 5)/6) ln det R is near χ² on p(p − 1)/2 degrees of freedom if
    the rows are Gaussian and they are. Constant columns are left out.

    Parameters
    ----------
    m : Moments
        Of more rows than columns.

    Examples
    --------
    >>> m = gpupca.Moments().update([[1, 2], [2, 4], [3, 7], [4, 8], [5, 9]])
    >>> round(gpupca.diagnostics.bartlett_sphericity(m).pvalue, 3)
    0.006
    """
    from scipy.special import chdtrc

    correlation = m.correlation()
    varying = np.flatnonzero(correlation.diagonal())
    n, p = m.weight, len(varying)
    if p < 2:
        raise ValueError("Bartlett's test needs at least two columns that vary")
    if n <= p:
        raise ValueError(f"Bartlett's test needs more rows than columns, not {n:g} of {p}")
    sign, log_determinant = np.linalg.slogdet(correlation[np.ix_(varying, varying)])
    log_determinant = min(log_determinant, 0.0) if sign > 0 else -np.inf
    statistic = abs((n - 1 - (2 * p + 5) / 6) * log_determinant)
    df = p * (p - 1) // 2
    return Sphericity(float(statistic), df, float(chdtrc(df, statistic)))


def loadings(pca: "PCA", *, scaled: bool = False) -> Any:
    """A pandas frame of what each feature weighs in each component, as `prcomp`'s rotation.

    Parameters
    ----------
    pca : PCA
    scaled : bool
        Multiply by each component's deviation. With `standardize`, that gives correlations.

    Examples
    --------
    >>> gpupca.diagnostics.loadings(gpupca.PCA(1).fit([[0, 0], [3, 4], [6, 8]]))
        PC1
    x0  0.6
    x1  0.8
    """
    columns = _fitted(pca).columns
    weights = pca.components_.T * (np.sqrt(pca.explained_variance_) if scaled else 1)
    features = list(columns.names or (f"x{j}" for j in range(columns.width)))
    components = [f"PC{j + 1}" for j in range(pca.n_components_)]
    return require("pandas", "plot").DataFrame(weights, features, components)


def hotelling_t2(pca: "PCA", X: Any, confidence: float = 0.99) -> Distances:
    """Σ score² / variance for each row: how far out it lies along the components.

    Parameters
    ----------
    pca : PCA
    X : rows, in any form that `transform` takes
    confidence : float
        The limit is for new Gaussian rows; or, if `X` is all the rows of the fit, for those.

    Examples
    --------
    >>> pca = gpupca.PCA(2).fit(np.random.default_rng(0).standard_normal((100, 2)))
    >>> values, limit = gpupca.diagnostics.hotelling_t2(pca, [[1, 1], [5, 0]])
    >>> values > limit
    array([False,  True])
    """
    outliers.check_confidence(confidence)
    values = _distances(pca, X, has_error=False)[:, 0]
    return Distances(values, outliers.t2_limit(_fitted(pca), confidence, values))


def reconstruction_error(pca: "PCA", X: Any, confidence: float = 0.99) -> Distances:
    """Each row's squared distance from the components, also called Q or SPE.

    With `standardize`, it is in standardised units. Components that hold only rounding noise,
    as a constant column does, count as left out.

    Parameters
    ----------
    pca : PCA
    X : rows, in any form that `transform` takes
    confidence : float
        The limit is Jackson and Mudholkar's, and depends on the model alone.

    Examples
    --------
    >>> pca = gpupca.PCA(1).fit(np.random.default_rng(0).standard_normal((100, 2)) * [9, 1])
    >>> values, limit = gpupca.diagnostics.reconstruction_error(pca, [[50, 1], [0, 5]])
    >>> values > limit
    array([False,  True])
    """
    outliers.check_confidence(confidence)
    values = _distances(pca, X, has_error=True)[:, 1]
    return Distances(values, outliers.error_limit(_fitted(pca), confidence))


def _fitted(pca: "PCA") -> "Fitted":
    from gpupca.model.estimator import PCA, fitted_of  # only now, since it imports scikit-learn

    if not isinstance(pca, PCA):
        raise TypeError(f"expected a fitted gpupca.PCA, not {type(pca).__name__}")
    return fitted_of(pca)


def _distances(pca: "PCA", X: Any, has_error: bool) -> Any:
    from gpupca.model.estimator import apply_map

    return apply_map(outliers.DistanceMap.of(_fitted(pca), pca.device, has_error), X)
