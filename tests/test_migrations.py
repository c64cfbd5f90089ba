"""What 0.3 and 0.4 stored. test_storage.py has earlier ones."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import gpupca
from gpupca import PCA, migrations
from gpupca.diagnostics import hotelling_t2, reconstruction_error
from gpupca.torch import PCALayer
from tests.support import ROOT
from tests.support.reference import assert_same_fit

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("gpupca.") or (module, name) == ("gpupca.torch", "PCALayer")
        return super().find_class(module, name)


@pytest.fixture(params=["as stored", "pickled again"])
def opened(request):
    if request.param == "as stored":
        return lambda thing: thing
    return lambda thing: PublicOnly(io.BytesIO(pickle.dumps(thing))).load()


@pytest.fixture
def expected(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures/a6acd31")  # its data sets name their files from there
    with np.load("expected.npz") as arrays:
        return dict(arrays)


def test_objects(expected, opened):
    X, found = expected["rows"], opened(pickle.loads(Path("objects.pickle").read_bytes()))
    for pca in (found["prepared"], gpupca.load("model.safetensors")):
        np.testing.assert_allclose(
            pca.transform(expected["gappy"]), expected["prepared"], atol=1e-12
        )
        assert (pca.n_filled_, pca.feature_names_in_[2]) == (
            np.isnan(expected["gappy"]).sum(),
            "x2",
        )
    np.testing.assert_allclose(found["no_moments"].transform(X), expected["no_moments"], atol=1e-12)
    assert_same_fit(found["mid_fit"].partial_fit(X[50:]), PCA(2).fit(X), 1e-12)
    assert found["unfitted"].get_params() == PCA(0.9, ddof=0).get_params()
    for moments in (found["moments"], found["no_rows"].update(X)):
        np.testing.assert_allclose(moments.covariance(1), np.cov(X.T), atol=1e-12)
    np.testing.assert_array_equal(np.concatenate(list(found["dataset"])), X)
    np.testing.assert_allclose(np.concatenate(list(found["described"])), X[:5, [2, 0]])
    for name in ("cosine", "ip", "l2", "clustered"):
        np.testing.assert_array_equal(codes := found[name].encode(X), expected[f"{name}_codes"])
        np.testing.assert_allclose(found[name].decode(codes), expected[name], atol=1e-5)


@pytest.mark.parametrize("is_whole", [False, True])
def test_layer(expected, opened, is_whole):
    X = torch.from_numpy(expected["rows"]).float()
    layer = PCALayer(16, 3, whiten="zca", eps=1e-3, solve_every=2, momentum=0.1).eval()
    layer.load_state_dict(torch.load("layer.pt", weights_only=True))
    layer = opened(torch.load("whole_layer.pt", weights_only=False) if is_whole else layer)
    np.testing.assert_allclose(layer(X), expected["layer"], atol=1e-5)
    np.testing.assert_allclose(layer.solve()(X), expected["layer_solved_again"], atol=1e-5)


def test_what_0_4_stored(opened, monkeypatch):
    """Its folders are in fixtures/v4."""
    monkeypatch.chdir(ROOT / "tests/fixtures/0.4.0")
    with np.load("expected.npz") as arrays:
        expected = dict(arrays)
    X, found = np.load("rows.npy"), opened(pickle.loads(Path("objects.pickle").read_bytes()))
    for name in ("zca", "bare"):
        for pca in found[name], gpupca.load(f"{name}.safetensors"):
            np.testing.assert_allclose(pca.transform(X), expected[name], atol=1e-5)
            values, limit = hotelling_t2(pca, X[:2] + 0.1 * np.eye(2, 16, 5))
            assert (values > limit).tolist() == [True, False]  # column 5 was constant
    assert reconstruction_error(pca, X).limit == pytest.approx(expected["limit"])
    np.testing.assert_allclose(found["moments"].covariance(1), np.cov(X.T), atol=1e-5)
    np.testing.assert_array_equal(np.concatenate(list(found["dataset"])), X)
    np.testing.assert_allclose(
        found["codec"].decode(expected["codes"]), expected["decoded"], atol=1e-5
    )

    fresh = PCALayer(16, 3, whiten="zca", shrinkage=0.1, solve_every=2, momentum=0.1).eval()
    fresh.load_state_dict(torch.load("layer.pt", weights_only=True))
    for layer in opened(fresh), opened(torch.load("whole_layer.pt", weights_only=False)):
        np.testing.assert_allclose(layer(x := torch.from_numpy(X)), expected["layer"], atol=1e-5)
        np.testing.assert_allclose(layer.solve()(x), expected["layer_solved_again"], atol=1e-5)


def test_a_later_releases_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "VERSION", migrations.VERSION + 1)
        later = pickle.dumps(PCA(2))
    with pytest.raises(ValueError, match="upgrade gpupca"):
        pickle.loads(later)
