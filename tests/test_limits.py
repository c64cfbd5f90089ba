"""The limit of the reconstruction error comes from the model, with or without its moments."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA
from gpupca.diagnostics import hotelling_t2, reconstruction_error
from gpupca.solve.basis import Basis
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


@pytest.mark.parametrize("moments", [True, False])
@pytest.mark.parametrize(
    ("n", "d", "k"), [(1000, 200, 150), (200, 100, 50), (60, 50, 10), (500, 20, 3), (100, 300, 70)]
)
def test_new_rows_pass_though_the_model_has_many_components_for_its_rows(rng, n, d, k, moments):
    rows = rng.normal(size=(n + 2000, d)) * np.arange(1, d + 1) ** -0.5
    values, limit = reconstruction_error(PCA(k, moments=moments).fit(rows[:n]), rows[n:])
    assert (values > limit).mean() < 0.05
    assert limit < 3 * np.quantile(values, 0.99)


@pytest.mark.parametrize(("value", "broken"), [(0.001, 0.5), (1.7e9, 1.7e9 + 900), (0, 1e-3)])
@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"moments": False}])
def test_a_small_break_of_a_constant_column_is_seen_beside_other_errors(
    rng, tmp_path, value, broken, options
):
    X = np.c_[correlated(rng, 300, 8), np.full(300, value)]
    PCA(2, **options).fit(X).save(tmp_path / "model")
    new = np.c_[np.tile(X[:, :8].mean(axis=0), (2, 1)), [value, broken]]
    assert flagged(gpupca.load(tmp_path / "model"), new).tolist() == [False, True]


@pytest.mark.parametrize("center", [True, False])
def test_without_moments_a_constant_keeps_the_rounding_that_it_came_with(rng, tmp_path, center):
    X = np.c_[rng.normal(size=(1000, 6)), np.full(1000, 0.1)].astype("f4")
    PCA(2, center=center).fit(X.astype("f2")).save(tmp_path / "model", moments=False)
    assert flagged(gpupca.load(tmp_path / "model"), X).mean() < 0.04


def test_the_moments_know_the_constants_that_an_earlier_model_lacks(rng, tmp_path, monkeypatch):
    pca = PCA(2, center=False).fit(X := np.c_[rng.normal(size=(500, 4)), np.full(500, 7.0)])
    monkeypatch.setattr("gpupca.model.model_file.CONSTANTS", ())
    pca.save(tmp_path / "model")
    assert flagged(gpupca.load(tmp_path / "model"), X + np.array([0, 0, 0, 0, 0.01])).all()
    # Nor does such a file say that its rows were float64.
    monkeypatch.setattr(
        "gpupca.model.model_file.Basis", lambda input_roundoff, **rest: Basis(**rest)
    )
    assert flagged(gpupca.load(tmp_path / "model"), X + np.array([0, 0, 0, 0, 1e-6])).all()


def test_a_column_that_dwarfs_the_rest_and_weights_that_are_shares(rng):
    X = rng.normal(size=(1000, 6)) * [1e9, 3, 2, 1, 1, 1]
    bare, whole = (reconstruction_error(PCA(3, moments=m).fit(X), X).limit for m in (False, True))
    assert bare == pytest.approx(whole, rel=0.1)
    shares = PCA(3, ddof=0).fit(X, sample_weight=np.full(1000, 1e-3))
    assert hotelling_t2(shares, X[:9]).limit == pytest.approx(
        hotelling_t2(PCA(3, ddof=0).fit(X), X[:9]).limit
    )


@pytest.mark.parametrize("moments", [True, False])
@pytest.mark.parametrize("offset", [[0, 0, 0, 20240101], [5e5, 5.4e6, 100, 0]])
def test_a_large_mean_does_not_blind_the_limit(rng, moments, offset):
    X = rng.normal(size=(3000, 4)) * [50, 0.1, 20, 0] + offset
    pca = PCA(2, moments=moments).fit(X)
    assert 0.005 < flagged(pca, X).mean() < 0.04
    assert flagged(pca, X + np.array([0, 2, 0, 0])).all()


@pytest.mark.parametrize("moments", [True, False])
@pytest.mark.parametrize("k", [2, None])
@pytest.mark.parametrize(("fitted", "judged"), [("f4", "f8"), ("f8", "f4"), ("f4", "f2")])
def test_a_constant_holds_in_another_dtype(backend, rng, moments, k, fitted, judged):
    X = np.c_[rng.normal(size=(1000, 6)), np.full(1000, 0.1)]
    X[:, 0] = X[:, 1] + X[:, 2] + 1000 * (judged == "f4")
    pca = PCA(k, moments=moments).fit(backend.put(X.astype(fitted)))
    assert flagged(pca, X.astype(judged)).mean() < 0.04


@pytest.mark.parametrize(("dtype", "center"), [("f2", True), ("f8", False)])
def test_a_changed_year_is_an_outlier(rng, tmp_path, dtype, center):
    X = np.c_[rng.normal(100, 20, (500, 5)), np.full(500, 2024)].astype(dtype)
    PCA(2, center=center).fit(X).save(tmp_path / "model", moments=False)
    assert flagged(pca := gpupca.load(tmp_path / "model"), X).mean() < 0.04
    X[:, 5] = 2030
    assert flagged(pca, X).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_rest_that_is_only_rounding_still_has_a_limit(seed):
    rng = np.random.default_rng(seed)
    times, shares = 1.7e9 + rng.uniform(0, 3e7, 500), rng.dirichlet([4, 3, 5], 500)
    X = np.c_[times, shares, rng.integers(2015, 2025, 500)].astype("f4")
    pca, faulty = PCA().fit(X), X[:1].copy()
    faulty[0, 1:4] = 0.9
    assert flagged(pca, X).mean() < 0.05
    assert reconstruction_error(pca, faulty).values > reconstruction_error(pca, X).limit


def test_times_that_add_up_do_not_blind_the_limit(rng):
    start, took = 1.7e9 + rng.uniform(0, 3e7, 3000), rng.normal(3600, 600, 3000)
    X = np.c_[start, start + took, took, rng.normal(size=(3000, 2)) * [3, 0.05]]
    assert flagged(pca := PCA(3).fit(X), X).mean() < 0.04
    assert flagged(pca, X + np.array([0, 0, 0, 0, 0.5])).all()


@pytest.mark.parametrize("moments", [True, False])
def test_bfloat16_rows_keep_their_distances(rng, moments):
    X = rng.normal(size=(2000, 8)) @ rng.normal(size=(8, 64)) + rng.normal(0, 0.03, (2000, 64))
    pca = PCA(8, moments=moments).fit(X := X.astype(ml_dtypes.bfloat16))
    found, expected = (reconstruction_error(pca, rows).values for rows in (X, X.astype("f8")))
    np.testing.assert_allclose(found, expected, 1e-3)
