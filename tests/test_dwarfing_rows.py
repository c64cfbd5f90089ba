"""Beside a few huge rows, such as fill values, the others' variances are right or are refused."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import gpupca
from gpupca import PCA, Moments
from tests.test_small_variances import WAYS, rotated, streamed, true_variances


def filled(rng, value, dtype="f4", columns=slice(None), shape=(240, 8), rows=(100,)):
    X = rng.normal(size=shape) * np.linspace(1, 0.5, shape[1]) ** 2
    X[list(rows), columns] = value
    return X.astype(dtype)


def assert_whitens(pca, X):
    scores = pca.transform(X).astype(np.float64)
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), 1, atol=0.01)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("columns", [slice(None), slice(2)])
@pytest.mark.parametrize(
    ("dtype", "value"), [("f4", 1e8), ("f4", 1e10), (ml_dtypes.bfloat16, 1e4), ("f2", 6e4)]
)
def test_the_other_rows_are_whitened(rng, way, columns, dtype, value):
    pca = WAYS[way](X := filled(rng, value, dtype, columns), np.asarray).set_params(whiten=True)
    expected = true_variances(X)[: pca.n_components_]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=2e-3)
    assert_whitens(pca, X)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("columns", [slice(None), slice(2)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_past_what_float64_holds_they_are_refused(backend, rng, way, columns, dtype):
    with pytest.raises(ValueError, match=r"fill values .* component"):
        WAYS[way](filled(rng, 1e20, dtype, columns), backend.put).transform(np.ones((1, 8)))


@pytest.mark.parametrize("place", [0, 1, 5, 30])
@pytest.mark.parametrize("columns", [slice(None), slice(2)])
def test_one_row_at_a_time(rng, place, columns):
    X, weighted = filled(rng, 1e9, "f4", columns, (40, 8), [place]), PCA(whiten=True)
    for row in X:
        weighted.partial_fit(row[None], sample_weight=[1])
    merged = sum((Moments().update(row[None]) for row in X), Moments())
    for pca in weighted, PCA(whiten=True).fit_moments(merged):
        assert_whitens(pca, X)


@pytest.mark.parametrize("shape", [(40, 4200), (300, 1600), (100, 600)])
def test_wide_rows(rng, shape):
    X = filled(rng, 1e8, shape=shape, rows=[7])
    assert_whitens(PCA(3, whiten=True).fit(X), X)
    X[7] = 1e20
    with pytest.raises(ValueError, match="fill values"):
        PCA(3).fit(X)


def test_a_null_direction_is_still_zeroed(rng):
    X = filled(rng, 1e4, ml_dtypes.bfloat16)
    pca = PCA(whiten=True).fit(X := np.c_[X, X[:, 5] + X[:, 6]])
    np.testing.assert_allclose(pca.transform(X).var(axis=0), [1] * 8 + [0], atol=0.01)


def filled_beside_a_total(rng, dtype, value, n=240):
    """Two columns hold a fill value. The last is the sum of two others, so only 7 vary."""
    X = filled(rng, value, "f8", slice(2), (n, 7), [n // 3])
    return np.c_[X, X[:, 5] + X[:, 6]].astype(dtype)


def assert_zeroes_only_the_total(scores):
    variances = np.asarray(scores, np.float64).var(axis=0, ddof=1)
    np.testing.assert_allclose(variances, [1] * 7 + [0], atol=0.01)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "value"), [("f2", 6e4), ("f4", 1e7), ("f4", 1e9), ("f8", 1e9)])
def test_the_other_columns_keep_their_own_rounding(rng, way, dtype, value):
    X = filled_beside_a_total(rng, dtype, value)
    moments = WAYS[way](X, np.asarray).moments_
    assert_zeroes_only_the_total(PCA(whiten=True).fit_moments(moments).transform(X))


def test_which_columns_are_dwarfed_is_stored(rng, tmp_path):
    from gpupca.torch import PCALayer

    X = filled_beside_a_total(rng, "f4", 1e9)
    (pca := PCA(whiten=True).fit(X)).save(tmp_path / "model")
    restored = PCALayer(8, whiten=True, precision="double")
    restored.load_state_dict(PCALayer.from_pca(pca).state_dict())
    for own in gpupca.load(tmp_path / "model"), pickle.loads(pickle.dumps(pca)), restored.to_pca():
        assert_zeroes_only_the_total(PCA(whiten=True).fit_moments(own.moments_).transform(X))


def test_sparse_and_skewed_columns_are_not_taken_for_dwarfed(rng):
    X = rng.normal(size=(2000, 6)) * (rng.random((2000, 6)) < 0.05)
    skewed = np.exp(-60 * rng.random(2000))
    X = np.c_[X, X[:, 0] + X[:, 1], skewed, skewed]
    for rows in X, X.astype("f4"):
        for pca in PCA(whiten=True).fit(rows), streamed(PCA(whiten=True), np.split(rows, 10)):
            assert np.count_nonzero(pca.transform(rows).any(axis=0)) == 7


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16])
def test_short_rows_of_low_rank_are_not_taken_for_dwarfed(dtype):
    for rng in map(np.random.default_rng, range(60)):
        X = np.outer(rng.normal(size=300), rng.normal(size=30) * np.logspace(-3, 0, 30))
        scores = PCA(whiten=True).fit_transform(X.astype(dtype))
        assert np.count_nonzero(scores.any(axis=0)) == 1


def test_a_fill_value_in_one_column_hides_nothing(rng):
    X = filled(rng, 9.97e36, "f8", slice(1))
    others = np.delete(X[:, 1:], 100, axis=0)
    expected = true_variances(others) * 238 / 239
    np.testing.assert_allclose(PCA().fit(X).explained_variance_[1:], expected, rtol=1e-6)


def test_the_solver_s_rounding_of_a_direction_that_many_columns_share(rng):
    X = rng.normal(size=(3600, 900))
    X[7] = 7e6
    np.testing.assert_allclose(PCA().fit(X).explained_variance_, true_variances(X), rtol=1e-3)


def test_it_is_stored_with_the_moments_and_no_float32_form_is_given(rng, tmp_path):
    import torch

    from gpupca.torch import PCALayer

    (pca := PCA(whiten=True).fit(X := filled(rng, 1e9))).save(tmp_path / "model")
    layer, restored = PCALayer.from_pca(pca), PCALayer(8, whiten=True, precision="double")
    restored.load_state_dict(layer.state_dict())
    for own in gpupca.load(tmp_path / "model"), pickle.loads(pickle.dumps(pca)), restored.to_pca():
        assert_whitens(PCA(whiten=True).fit_moments(own.moments_), X)
    np.testing.assert_allclose(layer(torch.from_numpy(X)).var(0), 1, atol=0.01)
    with pytest.raises(ValueError, match="export computes in float32"):
        pca.to_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("seed", "value", "share"),
    [(1, -9999, 0.05), (14, -9999999, 0.001), (1, -9999999, 0.05), (3, -300, 0.5)],
)
def test_fill_values_in_one_column_of_a_doubtful_direction(backend, way, seed, value, share):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(4200, 12)) @ rng.normal(size=(12, 12)) + 10).astype("f4")
    X[500:][rng.random(3700) < share, 3] = value
    pca = WAYS[way](X, backend.put)
    expected = true_variances(X)[: pca.n_components_]
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=2e-3)
    np.testing.assert_allclose(pca.var_, X.var(axis=0, dtype=np.float64), rtol=5e-5)


def test_a_layer_that_cannot_look_takes_no_scores(card, rng):
    import torch

    from gpupca.torch import PCALayer

    X = rotated(rng, 1200, np.r_[np.linspace(1, 0.3, 15), 1e-3]).astype("f4")
    X[900, 3] = -9999
    layer, (first, second) = PCALayer(16), map(card.put_tensor, torch.from_numpy(X).split(600))
    layer.fit([first]).update(second)
    found = layer.solve().to_pca().explained_variance_
    np.testing.assert_allclose(found, true_variances(X), rtol=2e-3)


def test_collect_refuses_what_massive_activations_hide(rng):
    import torch

    from gpupca.torch import collect

    x = torch.from_numpy(filled(rng, 6e4, "f4", slice(2), (2048, 32), range(0, 2048, 128)))
    with collect(model := torch.nn.Sequential(torch.nn.Identity()), "0") as found:
        model(x.bfloat16())
    with pytest.raises(ValueError, match="too small for these moments"):
        PCA().fit_moments(found["0"])


def test_constant_columns_are_null_and_stop_no_export(tmp_path):
    from sklearn.datasets import load_digits

    pca = PCA(whiten=True).fit(X := load_digits().data)
    assert not pca.explained_variance_[61:].any()
    assert not pca.transform(X + 1)[:, 61:].any()
    pca.to_onnx(tmp_path / "model.onnx")
