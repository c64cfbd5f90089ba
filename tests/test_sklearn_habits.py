"""What programs written for scikit-learn take for granted."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn import decomposition
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

import gpupca
from gpupca import PCA
from gpupca.torch import PCALayer
from tests.support.reference import correlated


@pytest.fixture
def X(rng):
    return correlated(rng, 200, 6)


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_whiten_set_after_the_fit_is_obeyed(X, tmp_path, whiten, method):
    def switched():
        pca = getattr(PCA(3, whiten=not whiten), method)(X)
        if method == "fit":
            pca.transform(X)
        return pca.set_params(whiten=whiten)

    theirs = decomposition.PCA(3, whiten=not whiten).fit(X).set_params(whiten=whiten)
    expected = theirs.transform(X)
    switched().save(tmp_path / "model")
    for pca in (
        switched(),
        switched().truncate(3),
        pickle.loads(pickle.dumps(switched())),
        gpupca.load(tmp_path / "model"),
    ):
        np.testing.assert_allclose(pca.transform(X), expected, atol=1e-10)
    np.testing.assert_allclose(
        switched().inverse_transform(expected), theirs.inverse_transform(expected)
    )
    assert f"whiten={whiten}" in repr(PCALayer.from_pca(switched()))
    with pytest.raises(ValueError, match="whiten must be True, False or"):
        switched().set_params(whiten="yes").transform(X)


@pytest.mark.parametrize("library", [gpupca, decomposition])
@pytest.mark.parametrize("seed", range(5))
def test_a_share_equal_to_a_cumulative_ratio_is_exceeded(library, seed):
    X = correlated(np.random.default_rng(seed), 200, 12)
    shares = library.PCA().fit(X).explained_variance_ratio_.cumsum()[:-1]
    assert [PCA(share).fit(X).n_components_ for share in shares] == list(range(2, 13))
    assert PCA(shares[3] - 1e-12).fit(X).n_components_ == 4


@pytest.mark.parametrize("rows", [1, 2])
def test_html_in_the_middle_of_partial_fit(X, rows):
    pca = PCA(4).partial_fit(X[:rows])
    assert "n_components" in estimator_html_repr(make_pipeline(pca)) + pca._repr_html_()
    assert not hasattr(pca, "components_")
    with pytest.raises(ValueError, match=r"needs 2 samples|must be between"):
        pca.components_  # noqa: B018


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_routed_weights_reach_only_the_steps_that_ask(X, is_asked_for):
    weights = np.arange(200.0)
    with sklearn.config_context(enable_metadata_routing=True):
        pca = PCA(2).set_fit_request(sample_weight=True) if is_asked_for else PCA(2)
        steps = make_pipeline(pca, Ridge().set_fit_request(sample_weight=True))
        steps.fit(X, X[:, 0], sample_weight=weights)
    np.testing.assert_allclose(pca.mean_, np.average(X, 0, weights if is_asked_for else None))


def test_incremental_pcas_names(backend, X):
    ours, theirs = (kind(3, batch_size=50) for kind in (PCA, decomposition.IncrementalPCA))
    for model in (ours, theirs):
        model.fit(X[:120]).partial_fit(X[120:])
    assert ours.n_samples_seen_ == theirs.n_samples_seen_ == 200
    np.testing.assert_allclose(ours.var_, theirs.var_)
    assert not hasattr(PCA(moments=False).fit(X), "var_")
