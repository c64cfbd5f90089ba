"""Questions about a covariance, answered from its moments."""

from typing import Any, NamedTuple

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.base.ranges import first_true
from gpupca.gather.moments import Moments
from gpupca.inputs import ALL, adapt

__all__ = ["bartlett_sphericity", "variance_along"]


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
