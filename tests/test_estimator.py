import copy
import pickle

import numpy as np
import pytest
import sklearn.decomposition
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpupca import PCA, Moments
from tests.support.reference import assert_same_fit, correlated

ATTRIBUTES = [
    *("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_"),
    *("mean_", "noise_variance_", "n_components_", "n_samples_", "n_features_in_"),
]


def exact(*args, **kwargs):
    return sklearn.decomposition.PCA(*args, svd_solver="full", **kwargs)


def expected_failures(estimator):
    reason = "with fewer rows than columns, the null directions are arbitrary"
    checks = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(checks, reason) if estimator.n_components is None else {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@parametrize_with_checks([PCA(2), PCA()], expected_failed_checks=expected_failures)
def test_scikit_learn_checks(backend, estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_components", [None, 0, 3, 0.9, "mle"])
@pytest.mark.parametrize("whiten", [False, True])
def test_matches_scikit_learn(backend, rng, n_components, whiten):
    X = correlated(rng, 400, 8)
    ours, theirs = (
        PCA(n_components, whiten=whiten).fit(X),
        exact(n_components, whiten=whiten).fit(X),
    )
    for name in ATTRIBUTES:
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-10)
    Y = ours.transform(X)
    np.testing.assert_allclose(Y, theirs.transform(X), atol=1e-10)
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()
    if Y.size:
        np.testing.assert_allclose(ours.inverse_transform(Y), theirs.inverse_transform(Y))
    # scikit-learn's model of the data changes with `whiten`, though the data does not.
    model = exact(n_components).fit(X)
    np.testing.assert_allclose(ours.get_covariance(), model.get_covariance(), atol=1e-10)
    np.testing.assert_allclose(ours.get_precision(), model.get_precision(), atol=1e-10)
    np.testing.assert_allclose(ours.score_samples(X), model.score_samples(X))
    assert ours.score(backend.put(X)) == pytest.approx(model.score(X))


@pytest.mark.parametrize("seed", range(12))
def test_mle_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    X = (
        rng.standard_normal((60 + 20 * seed, 15))
        * np.r_[rng.uniform(1, 3, seed), [1] * (15 - seed)]
    )
    assert PCA("mle").fit(X).n_components_ == exact("mle").fit(X).n_components_


@pytest.mark.sliced
def test_agrees_with_the_cpu_even_where_variances_tie(backend, rng):
    rotation = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    white = PCA(whiten=True, device="cpu").fit_transform(rng.standard_normal((3000, 6)))
    X = ((white * [5, 3, 3, 3, 1, 0.5]) @ rotation).astype(np.float32)
    fit = PCA().fit(backend.put(X))
    assert fit.device_ == backend.device
    assert_same_fit(fit, PCA(device="cpu", precision="double").fit(X), 1e-5)


def test_the_comparison_ignores_signs_but_catches_a_wrong_component(rng):
    X = correlated(rng, 500, 5)
    right, other = PCA(3).fit(X), PCA(3).fit(X)
    other.components_[1] *= -1
    assert_same_fit(other, right, 1e-5)
    other.components_[1] += 0.01 * PCA().fit(X).components_[4]
    with pytest.raises(AssertionError):
        assert_same_fit(other, right, 1e-5)


@pytest.mark.slow
def test_a_few_of_many_components(backend, rng):
    X = rng.standard_normal((1100, 1024)) * np.r_[30, 20, 10, np.ones(1021)]
    ours, theirs = PCA(3).fit(X), exact(3).fit(X)
    assert_same_fit(ours, theirs, 1e-11)
    assert ours.noise_variance_ == pytest.approx(theirs.noise_variance_)


def test_standardize_decomposes_the_correlations(backend, rng):
    X = correlated(rng, 300, 4) * [1, 1e3, 1e-3, 5]
    pca = PCA(standardize=True, ddof=0).fit(X)
    np.testing.assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.corrcoef(X.T))[::-1])
    scores = make_pipeline(StandardScaler(), exact()).fit_transform(X)
    np.testing.assert_allclose(pca.transform(X), scores, atol=1e-9)
    np.testing.assert_allclose(pca.inverse_transform(scores), X)
    assert pca.score(X) == pytest.approx(PCA(ddof=0).fit(X).score(X))


def test_without_centring_it_is_the_svd(backend, rng):
    X = correlated(rng, 300, 4)
    pca = PCA(center=False).fit(X)
    np.testing.assert_allclose(pca.singular_values_, np.linalg.svd(X, compute_uv=False))
    np.testing.assert_allclose(pca.transform(X), X @ pca.components_.T, atol=1e-12)
    assert pca.explained_variance_ratio_.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True}, {"center": False}, {"whiten": True, "ddof": 0}], ids=str
)
def test_wide_fit_equals_the_covariance_fit(backend, rng, monkeypatch, options):
    X, weights = correlated(rng, 12, 40), rng.integers(1, 4, 12)
    expected = PCA(5, **options).fit(X, sample_weight=weights)
    monkeypatch.setattr("gpupca.solve.plan.WIDE_COLUMNS", 40)
    monkeypatch.setattr("gpupca.solve.gram.BLOCK_VALUES", 100)
    found = PCA(5, **options).fit(backend.put(X), sample_weight=weights)
    assert found.moments_ is None
    for name in [*ATTRIBUTES, "scale_"]:
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-9)
    with pytest.raises(ValueError, match="no moments"):
        found.partial_fit(X)
    X[7, 33] = np.nan
    with pytest.raises(ValueError, match="row 7 holds NaN"):
        PCA().fit(X)


@pytest.mark.sliced
def test_whitening_keeps_a_small_real_direction(backend, rng):
    X = (rng.standard_normal((2000, 3)) * [1, 1e-2, 1e-5]).astype(np.float32)
    scores = PCA(whiten=True).fit_transform(X)
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), 1, rtol=1e-3)


@pytest.mark.sliced
def test_fast_with_whitening_is_auto(backend, rng):
    X = correlated(rng, 600, 5, np.float32)
    fast, auto = (PCA(whiten=True, precision=p).fit(X).components_ for p in ("fast", "auto"))
    np.testing.assert_array_equal(fast, auto)


def test_truncate_is_a_smaller_fit(backend, rng):
    X = correlated(rng, 200, 6)
    full = PCA(5, whiten=True).fit(X)
    cut, direct = full.truncate(2), PCA(2, whiten=True).fit(X)
    for name in ATTRIBUTES:
        np.testing.assert_allclose(getattr(cut, name), getattr(direct, name), atol=1e-12)
    assert cut.partial_fit(X).n_components_ == 2
    assert (full.n_components_, full.n_samples_) == (5, 200)
    with pytest.raises(ValueError, match="from 0 to 5"):
        full.truncate(6)


def test_fit_moments_takes_a_copy(backend, rng):
    X = correlated(rng, 200, 4)
    m = Moments().update(X)
    pca = PCA(2).fit_moments(m)
    m.update(X + 50)
    assert_same_fit(pca, exact(2).fit(X), 1e-11)
    pca.partial_fit(X)
    assert (pca.moments_.count, m.count) == (400, 400)


def test_partial_fit_solves_when_read(rng, monkeypatch):
    solves = []
    eigh = np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: solves.append(1) or eigh(matrix))
    pca = PCA(2)
    for _ in range(5):
        pca.partial_fit(rng.random((10, 3)))
    assert not solves
    pca.transform(pca.components_)
    assert len(solves) == 1


@pytest.mark.parametrize("method", ["fit", "partial_fit", "fit_transform"])
def test_failed_call_leaves_the_model(backend, rng, method):
    X = correlated(rng, 50, 3)
    pca = PCA(2).fit(X)
    before = pickle.dumps(pca)
    for bad in (np.full((9, 3), np.nan), X[:, :1]):
        with pytest.raises(ValueError, match=r"NaN|features"):
            getattr(pca, method)(bad)
    assert pickle.dumps(pca) == before


def test_empty_input(backend):
    pca = PCA().partial_fit(np.empty((0, 3)))
    with pytest.raises(NotFittedError):
        pca.transform([[1, 2, 3]])
    for nothing in (np.empty((0, 3)), [], iter([])):
        with pytest.raises(ValueError, match="no rows"):
            pca.fit(nothing)
    assert pca.fit(np.eye(3)).transform(np.empty((0, 3))).shape == (0, 3)


@pytest.mark.parametrize(
    "option",
    [
        *({"n_components": k} for k in (-1, 1.0, True, "all", 4)),
        *({"device": "gpu"}, {"precision": "half"}, {"ddof": -1}, {"whiten": "yes"}),
    ],
    ids=str,
)
def test_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        PCA(**option).fit(np.eye(3))


def test_takes_every_scikit_learn_argument():
    theirs = sklearn.decomposition.PCA(2, svd_solver="randomized", random_state=3).get_params()
    assert clone(PCA(**theirs)).get_params().items() >= theirs.items()


def test_in_a_pipeline(backend):
    X, y = load_digits(return_X_y=True)
    ours = clone(make_pipeline(PCA(20), RidgeClassifier())).fit(X, y)
    theirs = make_pipeline(exact(20), RidgeClassifier()).fit(X, y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X), theirs.predict(X))


@pytest.mark.parametrize(
    ("dtype", "result"),
    [*((d, np.float32) for d in "?bBhHef"), *((d, np.float64) for d in "iIqQd")],
)
def test_result_dtype_and_place(backend, rng, dtype, result):
    X = rng.integers(0, 3, (30, 4)).astype(dtype)
    pca, resident = PCA(2).fit(X), backend.put(X)
    Y = pca.transform(resident)
    assert (type(Y), backend.get(Y).dtype) == (type(resident), result)
    assert pca.components_.dtype == np.float64
    np.testing.assert_allclose(backend.get(Y), (X - pca.mean_) @ pca.components_.T, atol=1e-5)
    assert type(pca.inverse_transform(Y)) is type(resident)
    assert type(pca.transform(X.tolist())) is np.ndarray


@pytest.mark.sliced
def test_transform_is_accurate_at_a_large_offset(backend, rng, monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    X = correlated(rng, 500, 8, np.float32, offset=1e5)
    pca = PCA(3).fit(X)
    expected = (X - pca.mean_) @ pca.components_.T
    np.testing.assert_allclose(backend.get(pca.transform(backend.put(X))), expected, atol=5e-6)


@pytest.mark.sliced
def test_whitening_of_subnormal_float32(backend, rng):
    X = (correlated(rng, 500, 3) * 1e-40).astype(np.float32)
    np.testing.assert_allclose(np.cov(PCA(whiten=True).fit_transform(X).T), np.eye(3), atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_transform_into_a_memmap(backend, rng, tmp_path, dtype, order):
    X = correlated(rng, 300, 5, np.float32)
    pca = PCA(2).fit(X)
    for rows in (X, backend.put(X), np.array_split(X, 4)):
        out = np.memmap(tmp_path / "out", dtype, "w+", shape=(300, 2), order=order)
        assert pca.transform(rows, out=out) is out
        np.testing.assert_allclose(out, pca.transform(X), rtol=np.finfo(dtype).eps, atol=1e-5)


def test_bad_out_is_refused(backend, rng):
    X = rng.random((10, 2))
    pca = PCA().fit(X)
    frozen = np.empty((10, 2))
    frozen.flags.writeable = False
    for out, message in [
        (np.empty((9, 2)), "9 rows"),
        (np.empty((11, 2)), "11 rows"),
        (np.empty((10, 3)), "shape"),
        (np.empty((10, 2), int), "float dtype"),
        (frozen, "read-only"),
        (X, "overlaps"),
    ]:
        with pytest.raises(ValueError, match=message):
            pca.transform(X, out=out)
    with pytest.raises(ValueError, match="overflow float16"):
        pca.transform(X * 1e6, out=np.empty((10, 2), np.float16))


def test_transform_names_a_bad_row(backend, rng):
    X = rng.random((50, 3))
    pca = PCA(1).fit(X)
    X[31, 0] = np.inf
    for rows in (backend.put(X), np.split(X, 5)):
        with pytest.raises(ValueError, match="row 31 holds infinity"):
            pca.transform(rows)


def test_transform_of_many_blocks_and_batches(backend, rng):
    X = correlated(rng, 40_000, 64, np.float32)
    pca = PCA(3).fit(X)
    expected = (X - pca.mean_) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(X), expected, atol=2e-5)
    np.testing.assert_allclose(pca.transform(iter(np.array_split(X, 3))), expected, atol=2e-5)
    with torch.inference_mode():
        np.testing.assert_allclose(pca.transform(torch.from_numpy(X)), expected, atol=2e-5)


def test_a_copy_learns_on_its_own(backend, rng):
    X = correlated(rng, 60, 4)
    pca = PCA(2).partial_fit(X[:30])
    assert_same_fit(copy.copy(pca).partial_fit(X[30:]), PCA(2).fit(X), 1e-12)
    assert_same_fit(pca, PCA(2).fit(X[:30]), 1e-12)


def test_attributes_can_be_assigned(rng):
    X = correlated(rng, 60, 4)
    pca = PCA(2, whiten=True).fit(X)
    scores = pca.transform(X)
    pca.components_ *= -1
    pca.explained_variance_ = 4 * pca.explained_variance_
    pca.mean_ += 1
    with pytest.raises(ValueError, match="truncate"):
        pca.components_ = pca.components_[:1]
    with pytest.raises(ValueError, match="not negative"):
        pca.explained_variance_ = [1, -1]
    np.testing.assert_allclose(pca.transform(X + 1), -scores / 2)
