"""ZCA, other axes, and the ways out of a layer."""

import numpy as np
import pytest
import scipy.linalg
import torch

from gpupca import PCA
from gpupca.torch import PCALayer
from tests.support.reference import correlated


@pytest.fixture
def X(rng):
    return torch.from_numpy(correlated(rng, 1200, 8))


def reloaded(layer, **options):
    twin = PCALayer(layer.n_features, layer.n_components, **options).to(layer.weight.dtype)
    twin.load_state_dict(layer.state_dict())
    return twin


@pytest.mark.parametrize("eps", [0, 0.5])
def test_zca_is_the_inverse_root_of_the_covariance(X, eps):
    options = {"whiten": "zca", "eps": eps, "precision": "double"}
    root = scipy.linalg.sqrtm(X.T.cov().numpy() + eps * np.eye(8))
    layer = reloaded(PCALayer(8, **options).fit([X]), **options).solve()
    np.testing.assert_allclose(layer(X), np.linalg.solve(root, (X - X.mean(0)).T).T, atol=1e-10)
    assert "whiten='zca'" in repr(layer)
    with pytest.warns(UserWarning, match="checkpoint has whiten='zca', but .* whiten=True"):
        reloaded(layer, whiten=True, eps=eps)


def test_zca_of_fewer_components_still_has_every_column(X):
    layer, pca = PCALayer(8, 3, whiten="zca").fit([X]), PCA(3, whiten=True).fit(X)
    np.testing.assert_allclose(layer(X), pca.transform(X).numpy() @ pca.components_, atol=1e-5)
    torch.testing.assert_close(layer.to_linear()(X.float()), layer(X.float()))


@pytest.mark.parametrize("whiten", ["pca", "ZCA", "False", 1, None, np.array([True])], ids=repr)
def test_other_whitenings_are_refused(whiten):
    with pytest.raises(ValueError, match="whiten must be True, False or 'zca'"):
        PCALayer(8, 3, whiten=whiten)


@pytest.mark.parametrize("dim", [0, 1, -2, 3])
def test_features_along_any_axis(backend, X, dim):
    keep = X[:, 0] > X[:, 0].median()
    images = X.reshape(10, 12, 10, 8).movedim(-1, dim).contiguous()
    layer, pca = PCALayer(8, 3, dim=dim), PCA(3).fit(X[keep])
    layer.update(backend.put_tensor(images), backend.put_tensor(keep.reshape(10, 12, 10)))
    y = layer.solve()(images)
    assert y.is_contiguous()
    np.testing.assert_allclose(y.movedim(dim, -1).reshape(-1, 3), pca.transform(X), atol=1e-5)
    torch.testing.assert_close(PCALayer.from_pca(pca, dim=dim)(images), y, atol=1e-5, rtol=0)
    restored = layer.inverse(y).movedim(dim, -1).reshape(-1, 8)
    np.testing.assert_allclose(restored, pca.inverse_transform(pca.transform(X)), atol=1e-5)


def test_a_wrong_axis_is_named(X):
    layer = PCALayer(8, 3, dim=1).fit([X])
    for x in (X.reshape(-1, 4, 8), X[0]):
        for call in (layer, layer.update):
            with pytest.raises(ValueError, match="expected 8 along dim 1"):
                call(x)
    with pytest.raises(ValueError, match="expected 3 along dim 1"):
        layer.inverse(X)


@pytest.mark.parametrize("k", [3, 8])
@pytest.mark.parametrize("whiten", [False, True, "zca"])
@pytest.mark.parametrize("align", [False, True])
def test_inverse_is_the_nearest_row_within_the_components(X, k, whiten, align):
    X[:, 5], options = 7, {"whiten": whiten, "eps": 0.01}
    layer = PCALayer(8, k, **options).fit([X[:100] * X[:100].sin()])
    layer.inverse(layer(X))  # of a map that is then replaced
    layer.reset()
    layer.update(X)
    layer.solve(align=align)
    pca = PCA(k).fit(X)
    for each in (layer, reloaded(layer, **options), reloaded(layer, **options).double()):
        y = each(X.float()).requires_grad_()
        np.testing.assert_allclose(
            each.inverse(y).detach(), pca.inverse_transform(pca.transform(X)), atol=1e-4
        )
        assert each.inverse(y + 1e-3).sub(each.inverse(y)).abs().max() < 0.1


def test_inverse_of_mixed_scales_and_of_standardized_columns(X):
    X = X * torch.logspace(0, 6.5, 8)
    layer = PCALayer(8, whiten=True).fit([X])
    assert ((layer.inverse(layer(X)) - X).abs() / X.std(0)).max() < 1e-4
    pca = PCA(3, standardize=True).fit(X)
    layer, expected = PCALayer.from_pca(pca), pca.inverse_transform(pca.transform(X))
    for each in (layer, reloaded(layer)):
        assert ((each.inverse(each(X)) - expected).abs() / X.std(0)).max() < 1e-5
    layer.reset()
    assert torch.equal(reloaded(layer).inverse(layer(X)), layer.inverse(layer(X)))


def test_to_pca(backend, X):
    layer = PCALayer(8, 3, whiten=True, center=False)
    with pytest.raises(ValueError, match="no rows"):
        layer.to_pca()
    pca = layer.fit([backend.put_tensor(X[:600])]).to_pca()
    np.testing.assert_allclose(pca.transform(X), layer(X), atol=1e-5)
    layer.update(backend.put_tensor(X[600:]))
    with pytest.warns(UserWarning, match="scores differ from the layer's"):
        later = layer.to_pca()
    np.testing.assert_allclose(later.components_, pca.partial_fit(X[600:]).components_, atol=1e-10)


@pytest.mark.parametrize("whiten", [True, "zca"])
@pytest.mark.parametrize(
    "options", [{"eps": 0.3}, {"shrinkage": 0.2, "center": False, "standardize": True, "ddof": 0}]
)
def test_from_pca_and_to_pca_lose_nothing(X, whiten, options):
    pca = PCA(3, whiten=whiten, precision="double", **options).fit(X)
    layer = PCALayer.from_pca(pca, solve_every=9).eval()
    assert (layer.to_pca().get_params(), layer.solve_every) == (pca.get_params(), 9)
    for found in (layer(X), layer.to_pca().transform(X), layer.solve()(X)):
        np.testing.assert_allclose(found, pca.transform(X), atol=1e-10)


def test_shrinkage_does_not_depend_on_the_scale(X):
    small, large = (PCALayer(8, whiten="zca", shrinkage=0.1).fit(X * s)(X * s) for s in (1e-3, 1e3))
    covariance = X.T.cov().numpy()
    root = scipy.linalg.sqrtm(0.9 * covariance + 0.1 * covariance.trace() / 8 * np.eye(8))
    for found in (small, large):
        np.testing.assert_allclose(found, np.linalg.solve(root, (X - X.mean(0)).T).T, atol=1e-5)


@pytest.mark.parametrize("momentum", [None, 0.01])
def test_small_float32_variances(backend, rng, momentum):
    X = rng.standard_normal((600, 16)) * np.geomspace(1, 1e-4, 16)
    X = torch.from_numpy(X @ np.linalg.qr(rng.standard_normal((16, 16)))[0]).float()
    layer = PCALayer(16, whiten=True, solve_every=2, momentum=momentum)
    for batch in X.split(100):
        layer._gather(backend.put_tensor(batch), None)
    weights = np.repeat((1 - (momentum or 0)) ** np.arange(5, -1, -1), 100)
    found = np.cov(layer.eval()(X).T, aweights=weights)
    np.testing.assert_allclose(found, np.eye(16), atol=0.01)
