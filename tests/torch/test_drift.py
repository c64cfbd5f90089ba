"""Features that change: forgetting, aligning, and solving in the middle of training."""

import copy

import numpy as np
import pytest
import scipy.linalg
import torch

from gpupca import PCA, Moments
from gpupca.backends.cpu import compiled_sums
from gpupca.torch import PCALayer
from tests.support import reference
from tests.support.reference import correlated, error
from tests.support.simulator.machine import state
from tests.torch.test_layer import through_a_checkpoint


@pytest.fixture
def X(rng):
    return torch.from_numpy(correlated(rng, 1200, 8) + np.linspace(0, 3, 1200)[:, None])


def test_moments_forget_as_weights_would(backend, X):
    m, X = Moments().forget(0.1), X.numpy()
    for batch in np.split(X, 4):
        earlier = copy.copy(m)
        m.forget(0.25).update(backend.put(batch))
    weights = np.repeat(0.25 ** np.arange(3, -1, -1), 300)
    assert (m.count, m.weight, earlier.weight) == (1200, weights.sum(), 4 * weights[:900].sum())
    assert error(m.covariance(), reference.covariance(X, weights)) <= 1e-12
    np.testing.assert_allclose(m.mean, np.average(X, 0, weights), rtol=1e-12)
    m.forget(0).update(X[:99] * 1e-9)
    assert error(m.covariance(), reference.covariance(X[:99] * 1e-9)) <= 1e-12


@pytest.mark.parametrize("keep", [-0.1, 1.01, np.nan, "0.5", None, torch.tensor(0.5)], ids=repr)
def test_keep_is_a_share(keep):
    for gatherer in (Moments(), PCALayer(2)):
        with pytest.raises(ValueError, match="keep must be a number from 0 to 1"):
            gatherer.forget(keep)


def test_forgotten_rows_do_not_excuse_rounding(rng, monkeypatch):
    X = correlated(rng, 40_000, 32, np.float32)
    monkeypatch.setattr(compiled_sums, "MIN_ROUNDED_ROWS", 60_000)
    m = Moments("cpu").update(X[:, ::-1]).forget(0).update(X)
    assert error(m.covariance(), reference.covariance(X)) <= 3e-7


@pytest.mark.parametrize("carry", [lambda layer: layer, copy.deepcopy, through_a_checkpoint])
def test_a_layer_forgets_shared_restored_and_new_rows(backend, X, carry):
    layer, batches = PCALayer(8, 3, precision="double"), map(backend.put_tensor, X.split(300))
    for step, batch in enumerate(batches):
        layer.forget(0.5)
        layer = carry(layer) if step == 2 else layer
        layer.update(batch)
        if step == 0:
            layer.solve()
    pca = PCA(3).fit(X, sample_weight=np.repeat([0.125, 0.25, 0.5, 1], 300))
    np.testing.assert_allclose(layer.solve()(X), pca.transform(X), atol=1e-10)
    assert layer.to_pca().n_samples_ == 1200


def test_a_faded_weight_does_not_bound_the_rank(backend, X):
    layer = PCALayer(8)
    for batch in X[:40].split(2):
        layer.forget(0.6)
        layer.update(backend.put_tensor(batch))
    assert layer.solve().to_pca().moments_.weight < 5
    assert torch.linalg.matrix_rank(layer.weight) == 8


def test_forget_never_waits(simulated, X):
    layer, m = PCALayer(8, 3).fit([simulated.put_tensor(X)]), Moments().update(simulated.put(X))
    layer.update(simulated.put_tensor(X))
    state.waits = 0
    layer.forget(0.5), layer.forget(0.5), m.forget(0.5)
    assert state.waits == 0


@pytest.mark.parametrize("options", [{}, {"whiten": True}, {"standardize": True}], ids=str)
def test_align_is_the_closest_rotation(X, options):
    layer = PCALayer.from_pca(PCA(4, precision="double", **options).fit(X[:600]))
    last = layer(X).numpy()
    layer.update(X[600:])
    plain = copy.deepcopy(layer).solve()(X).numpy()
    turn, _ = scipy.linalg.orthogonal_procrustes(plain, last)
    np.testing.assert_allclose(layer.solve(align=True)(X), plain @ turn, atol=1e-9)


def test_aligned_output_barely_moves_and_stays_white(rng):
    X = torch.from_numpy(rng.standard_normal((20_256, 32), np.float32))
    layer = PCALayer(32, whiten=True)
    layer.update(X[:20_000])
    last = layer.solve(align=True)(X)  # there is nothing to align with yet
    layer.update(X[20_000:])
    plain, aligned = copy.deepcopy(layer).solve()(X), layer.solve(align=True)(X)
    assert (aligned - last).norm() < 0.01 * last.norm() < 0.1 * (plain - last).norm()
    torch.testing.assert_close(aligned.T.cov(), torch.eye(32), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_backward_after_a_solve_is_of_the_map_that_ran(X, compiler):
    layer, x = PCALayer(8, 3).fit([X[:600].float()]), X[:5].float().requires_grad_()
    torch.compiler.reset()
    run = torch.compile(layer, backend=compiler, fullgraph=True) if compiler else layer
    y, expected = run(x), layer.weight.sum(dim=0).expand(5, 8)
    layer.fit([X.flip(1)])
    y.sum().backward()
    torch.testing.assert_close(x.grad, expected)
