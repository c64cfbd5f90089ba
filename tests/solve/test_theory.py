"""What PCA is, as tests."""

import numpy as np
import pytest
import scipy.stats

from gpupca import PCA, Moments
from gpupca.diagnostics import bartlett_sphericity, variance_along
from tests.support.reference import correlated

ANGLES = np.radians(np.arange(0, 180, 0.25))
CIRCLE = np.c_[np.cos(ANGLES), np.sin(ANGLES)]


def pair(rng, correlation):
    return rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 100_000).astype(
        np.float32
    )


@pytest.mark.sliced
def test_two_correlated_variables(backend, rng):
    pca = PCA().fit(pair(rng, 0.85))
    np.testing.assert_allclose(pca.components_[0], [0.7071, 0.7071], atol=3e-3)
    np.testing.assert_allclose(pca.explained_variance_, [1.85, 0.15], rtol=0.02)


@pytest.mark.sliced
def test_weaker_correlation_gives_a_flatter_sweep(backend, rng):
    swings = [
        np.ptp(variance_along(Moments().update(pair(rng, r)), CIRCLE)) for r in (0.85, 0.3, 0)
    ]
    np.testing.assert_allclose(swings, [1.7, 0.6, 0], atol=0.03)


def test_sweep_peaks_at_the_first_component(backend, rng):
    pca = PCA(ddof=0).fit(correlated(rng, 500, 2))
    variances = variance_along(pca.moments_, CIRCLE)
    assert abs(CIRCLE[variances.argmax()] @ pca.components_[0]) > np.cos(np.radians(0.13))
    assert variances.max() == pytest.approx(pca.explained_variance_[0], rel=1e-5)


def test_variance_of_a_projection_is_the_quadratic_form(backend, rng):
    X, directions = correlated(rng, 500, 5), rng.standard_normal((4, 5))
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    m = Moments().update(X)
    np.testing.assert_allclose(
        variance_along(m, backend.put(directions)), (X @ units.T).var(axis=0)
    )
    with pytest.raises(ValueError, match="direction 0 is zero"):
        variance_along(m, np.zeros((1, 5)))


def test_components_are_eigenvectors_and_scores_are_uncorrelated(backend, rng):
    X = correlated(rng, 500, 6)
    pca = PCA().fit(X)
    V, variances = pca.components_.T, pca.explained_variance_
    np.testing.assert_allclose(np.cov(X.T) @ V, V * variances, atol=1e-12)
    np.testing.assert_allclose(np.cov(pca.transform(X).T), np.diag(variances), atol=1e-12)


def test_a_plane_needs_two_components_and_a_cube_three(backend, rng):
    cube = rng.uniform(-1, 1, (2000, 3))
    plane = cube[:, :2] @ [[1, 0, 1], [0, 1, -1]] + 0.01 * rng.standard_normal((2000, 3))
    assert [PCA(0.95).fit(X).n_components_ for X in (plane, cube)] == [2, 3]


@pytest.mark.parametrize("mixing", [0, 0.1, 1])
def test_bartlett(backend, rng, mixing):
    X = rng.standard_normal((80, 5)) + mixing * rng.standard_normal((80, 1))
    # det R is the product, over columns, of the share that earlier columns leave unexplained.
    centred = X - X.mean(axis=0)
    unexplained = np.linalg.qr(centred)[1].diagonal() ** 2 / (centred**2).sum(axis=0)
    statistic = -(80 - 1 - 15 / 6) * np.log(unexplained).sum()
    result = bartlett_sphericity(Moments().update(np.c_[X, np.ones(80)]))
    assert (result.statistic, result.df) == (pytest.approx(statistic), 10)
    assert result.pvalue == pytest.approx(scipy.stats.chi2(10).sf(statistic))


def test_bartlett_at_its_edges(rng):
    X = rng.standard_normal((30, 2))
    assert bartlett_sphericity(Moments().update(np.c_[X, X])).pvalue < 1e-100
    for bad in (X[:, :1], X[:2]):
        with pytest.raises(ValueError, match="needs"):
            bartlett_sphericity(Moments().update(bad))
