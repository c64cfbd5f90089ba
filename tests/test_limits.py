"""The limit of the reconstruction error comes from the model, with or without its moments."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA
from gpupca.diagnostics import hotelling_t2, reconstruction_error
from tests.support.reference import correlated


def flagged(pca, X):
    t2, error = hotelling_t2(pca, X), reconstruction_error(pca, X)
    return (t2.values > t2.limit) | (error.values > error.limit)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [None, 20])
@pytest.mark.parametrize("options", [{}, {"moments": False}, {"standardize": True}])
def test_a_row_that_breaks_a_constant_column_or_a_sum_is_an_outlier(rng, dtype, k, options):
    X = correlated(rng, 500, 20)
    X = np.c_[X, np.full(500, 0.1), X[:, 0] + X[:, 1]].astype(dtype)
    pca, new = PCA(k, **options).fit(X), np.tile(X.mean(axis=0, dtype=float), (3, 1))
    new[1, 20] += 0.1
    new[2, 21] += 0.1
    assert (
        flagged(pca, new).tolist() == flagged(pca, np.float32(new)).tolist() == [False, True, True]
    )
    values, limit = reconstruction_error(pca, X)
    assert values.max() < limit


def test_without_moments_it_is_the_same_for_any_rows(rng, tmp_path):
    X = correlated(rng, 2000, 30)
    expected = reconstruction_error(whole := PCA(4).fit(X), X).limit
    whole.save(tmp_path / "model", moments=False)
    bare = PCA(4, moments=False).fit(X)
    for pca in bare, gpupca.load(tmp_path / "model"), PCA(9, moments=False).fit(X).truncate(4):
        limits = {reconstruction_error(pca, rows).limit for rows in (X, X[:1], 9 * X)}
        assert len(limits) == 1
        assert limits.pop() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("n", [50, 4300])
def test_of_wide_rows_it_passes_sound_rows_and_flags_a_batch_of_faulty_ones(rng, n):
    """By the Gram matrix, and by passes over the rows."""
    noise = scipy.sparse.random(
        n + 100, 4200, 0.03, "csr", random_state=0, data_rvs=lambda size: rng.normal(size=size)
    )
    rows = scipy.sparse.hstack([noise, 30 * rng.normal(size=(n + 100, 2))], "csr")
    pca, sound = PCA(2, moments=False).fit(rows[:n]), rows[n:]
    values, limit = reconstruction_error(pca, sound)
    assert np.median(values) < limit < 2 * np.median(values)
    assert (reconstruction_error(pca, 2 * sound).values > limit).all()
