"""Whitening's options, against the formula."""

import pickle

import numpy as np
import pytest

import gpupca
from gpupca import PCA, cli
from tests.support.reference import correlated


def whitened(X, rows, k, whiten, eps=0.0, shrinkage=0.0):
    """Up to the signs of the components, which ZCA does not have."""
    values, vectors = np.linalg.eigh(np.cov(X.T))
    values = (1 - shrinkage) * values + shrinkage * values.mean() + eps
    scores = (rows - X.mean(axis=0)) @ (vectors / np.sqrt(values))[:, ::-1][:, :k]
    return scores @ vectors[:, ::-1][:, :k].T if whiten == "zca" else np.abs(scores)


@pytest.mark.parametrize("whiten", [True, "zca"])
@pytest.mark.parametrize("more", [{}, {"eps": 0.5}, {"shrinkage": 0.2}, {"eps": 1, "shrinkage": 1}])
@pytest.mark.parametrize("k", [3, 6])
def test_options_follow_the_formula_and_are_stored(rng, tmp_path, whiten, more, k):
    X = correlated(rng, 200, 6)
    pca, expected = PCA(k, whiten=whiten, **more).fit(X), whitened(X, X, k, whiten, **more)
    pca.save(tmp_path / "model")
    later = PCA(k).fit(X).set_params(whiten=whiten, **more)
    for model in pca, later, gpupca.load(tmp_path / "model"), pickle.loads(pickle.dumps(pca)):
        scores = model.transform(X)
        np.testing.assert_allclose(scores if whiten == "zca" else abs(scores), expected, atol=1e-9)
        assert len(model.get_feature_names_out()) == model.quantize(X).shape[1] == scores.shape[1]
        plain = PCA(k).fit(X)
        restored = plain.inverse_transform(plain.transform(X))
        np.testing.assert_allclose(model.inverse_transform(scores), restored, atol=1e-9)


def test_shrinkage_ignores_the_scale_and_keeps_null_directions(rng):
    X, new = correlated(rng, 200, 3) @ rng.normal(size=(3, 5)), rng.normal(size=(9, 5))
    for scale in 1, 1e-6:
        found = PCA(whiten="zca", shrinkage=0.01).fit(X * scale).transform(new * scale)
        np.testing.assert_allclose(found, whitened(X, new, 5, "zca", shrinkage=0.01), atol=1e-8)


def test_the_command_takes_them(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X := correlated(rng, 200, 6))
    assert cli.run(["fit", "x.npy", "-k", "4", "--eps", "0.5", "-o", "m"]) == 2
    assert (
        cli.run(
            ["fit", "x.npy", "-k", "4", "--zca", "--eps", "0.5", "--shrinkage", "0.1", "-o", "m"]
        )
        == 0
    )
    assert cli.run(["transform", "m", "x.npy", "-o", "y.npy"]) == 0
    np.testing.assert_allclose(np.load("y.npy"), whitened(X, X, 4, "zca", 0.5, 0.1), atol=1e-9)


@pytest.mark.parametrize("bad", [{"whiten": "pca"}, {"eps": -1}, {"eps": np.nan}, {"shrinkage": 2}])
def test_bad_options_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        PCA(**bad).fit(np.eye(3))
