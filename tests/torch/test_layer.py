import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gpupca import PCA
from gpupca.torch import PCALayer
from tests.support import reference
from tests.support.reference import correlated
from tests.support.simulator.machine import state


@pytest.fixture
def X(rng):
    return torch.from_numpy(correlated(rng, 1200, 8, np.float32))


def assert_projects_as(layer, pca, X, atol=1e-4):
    found = layer(X.to(layer.weight.device)).cpu()
    np.testing.assert_allclose(found, pca.transform(X.numpy()), atol=atol)


@pytest.mark.parametrize("options", [{}, {"whiten": True}, {"center": False}], ids=str)
@pytest.mark.sliced
def test_equals_the_estimator(backend, X, options):
    layer = PCALayer(8, 3, **options).to(backend.put_tensor(X).device)
    for batch in X.reshape(3, 20, 20, 8):
        layer.update(backend.put_tensor(batch).requires_grad_())
        layer.solve()  # until which a GPU multiplies in float64
    layer.update(backend.put_tensor(X[:0]))
    assert_projects_as(layer.solve(), PCA(3, **options).fit(X.double()), X)
    covariance = layer.to_pca().moments_.covariance()
    assert reference.error(covariance, reference.covariance(X.numpy())) <= 5e-5


def test_mask_hides_padding_even_if_it_is_nan(backend, X):
    batches, mask = (
        (X + 1000).reshape(4, 10, 30, 8),
        torch.arange(30) < torch.arange(40).reshape(4, 10, 1) - 10,
    )
    padded, layer = batches.masked_fill(~mask[..., None], torch.nan), PCALayer(8, 3)
    for batch, keep in zip(padded, mask.long(), strict=True):  # the first is all padding
        layer.update(backend.put_tensor(batch), backend.put_tensor(keep))
    assert_projects_as(layer.solve(), PCA(3).fit(batches[mask].double()), X + 1000)


def test_mask_over_unsigned_integers(backend, X):
    x, layer = (100 * X.abs()).to(torch.uint16), PCALayer(8, 3)
    layer.update(backend.put_tensor(x), X[:, 0] > X[:, 0].median())
    assert_projects_as(layer.solve(), PCA(3).fit(x[X[:, 0] > X[:, 0].median()]), x, atol=1e-3)


@pytest.mark.parametrize("keep", [1, 0.9])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, 1e200])
def test_only_bad_rows_are_skipped(backend, X, bad, keep):
    X, layer = X.double()[:800] if bad == 1e200 else X[:800], PCALayer(8, 3)
    X[:200], X[450, 3] = bad, bad
    for batch in X.split(200):
        layer.forget(keep)
        layer.update(backend.put_tensor(batch))
    with pytest.warns(RuntimeWarning, match="2 batch"):
        layer.solve()
    good, weights = X[:, 3].abs() < 1e100, np.repeat(keep ** np.arange(3, -1, -1), 200)
    assert_projects_as(layer.solve(), PCA(3).fit(X[good], sample_weight=weights[good]), X[good])
    assert layer.to_pca().n_samples_ == 599


@pytest.mark.parametrize("padding", [-torch.inf, torch.finfo().min, -10_000, 0.0, torch.nan])
def test_an_additive_mask_is_refused(backend, X, padding):
    layer, mask = PCALayer(8, 3), torch.where(torch.arange(1200) < 900, 0, padding)
    layer.update(backend.put_tensor(X), backend.put_tensor(torch.ones(1200)))

    def add_and_solve():  # a GPU can only tell when it is next waited for
        layer.update(backend.put_tensor(X * 9), backend.put_tensor(mask))
        layer.solve()

    with pytest.raises(ValueError, match="looks additive"):
        add_and_solve()
    assert_projects_as(layer.solve(), PCA(3).fit(X.double()), X)


@pytest.mark.parametrize("slicing", [False, True])
def test_update_never_waits(simulated, X, slicing):
    if slicing:
        simulated.always_slice()
    layer, x = PCALayer(8, 3), simulated.put_tensor(X)
    layer.update(x)  # the first use of a card checks it
    state.waits = 0
    layer.update(x)
    layer.update(x, x[:, 0] > 0)
    layer.update(x * torch.nan)
    assert state.waits == 0


@pytest.mark.cuda
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_update_and_forward_never_wait_on_a_card(card):
    x = torch.randn(8192, 1024, device="cuda")
    layer = PCALayer(1024, 8).cuda().fit([x])

    def step():
        layer.update(x)
        layer.update(x, x[:, 0] > 0)
        layer(x)

    for _ in range(2):  # compile the kernels, and fill PyTorch's pool
        step()
    torch.cuda._sleep(2 * 10**9)
    asleep = torch.cuda.current_stream().record_event()
    step()
    assert not asleep.query()


def test_fit_takes_tuples_and_dicts_and_starts_afresh(X):
    pca, layer = PCA(3).fit(X.double()), PCALayer(8, 3)
    layer.update(X * 9)
    assert_projects_as(layer.fit(DataLoader(TensorDataset(X, X[:, 0]), 100)), pca, X)
    assert_projects_as(layer.fit([(None, x) for x in X.split(500)], 1), pca, X)
    dicts = [{"x": torch.cat([x, x * 9]), "m": torch.arange(800) < 400} for x in X.split(400)]
    assert_projects_as(layer.fit(dicts, lambda batch: batch["x"], mask="m"), pca, X)
    with pytest.raises(TypeError, match=r"\['x', 'm'\]"):
        layer.fit(dicts)
    assert_projects_as(layer.solve(), pca, X)


def test_solve_is_in_place_and_reset_forgets(X):
    layer = PCALayer(8, 3).fit([X * 9])
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.reset()
    with pytest.raises(ValueError, match="no rows"):
        layer.solve()
    layer.update(X)
    assert_projects_as(layer.solve(), PCA(3).fit(X.double()), X)
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]


def test_eps_damps_whitening(X):
    variances = PCA(3).fit(X).explained_variance_
    scores = PCALayer(8, 3, whiten=True, eps=2).fit([X])(X)
    np.testing.assert_allclose(scores.var(dim=0), variances / (variances + 2), rtol=1e-4)


def test_misuse(X):
    layer = PCALayer(8, 3)
    for call in (lambda: layer(X), layer.to_linear):
        with pytest.raises(RuntimeError, match="solve"):
            call()
    for call in (
        *(lambda: layer.update(X[:, :4]), lambda: layer.update(X, torch.ones(3))),
        *(lambda: PCALayer(8, 9), lambda: PCALayer(8, 2, eps=-1)),
    ):
        with pytest.raises(ValueError, match=r"shape|must"):
            call()


@pytest.fixture(params=[0, 1e4], ids=["mean folded", "mean subtracted"])
def solved(request, backend, X):
    X = X - X.mean(dim=0) + request.param
    pca = PCA(3, whiten=True).fit(X.double())
    layer = PCALayer.from_pca(pca)
    assert layer._folded == (request.param == 0)
    device = backend.put_tensor(X).device
    return layer.to(device), X.to(device), pca.transform(X.double()).float().to(device)


def test_forward_is_accurate_under_autocast_and_half(solved):
    layer, X, expected = solved
    with torch.autocast(X.device.type, torch.bfloat16):
        torch.testing.assert_close(layer(X), expected)
    torch.testing.assert_close(layer.half()(X), expected)
    assert layer(X.bfloat16()).dtype == torch.bfloat16
    assert layer(X.reshape(2, 600, 8)).shape == (2, 600, 3)


def test_forward_does_not_broadcast_one_column(solved):
    layer, X, _ = solved
    with pytest.raises(ValueError, match=r"expected shape \(\.\.\., 8\)"):
        layer(X[:, :1])


def test_forward_is_differentiable(solved):
    layer, X, _ = solved
    assert torch.autograd.gradcheck(layer, X[:3].double().requires_grad_())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_compiles_and_exports(solved):
    layer, X, expected = solved
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast(X.device.type, torch.bfloat16):
        torch.testing.assert_close(compiled(X), expected)
    torch.testing.assert_close(torch.export.export(layer, (X,)).module()(X), expected)
    layer.fit([X * 2 + 300])
    torch.testing.assert_close(compiled(X), layer(X))


def test_to_linear_and_from_pca(X):
    pca = PCA(3, standardize=True).fit(X[:600])
    layer = PCALayer.from_pca(pca)
    np.testing.assert_allclose(layer.to_linear()(X).detach(), pca.transform(X), atol=1e-5)
    layer.update(X[600:])
    assert_projects_as(layer.solve(), pca.partial_fit(X[600:]), X)


def through_a_checkpoint(layer):
    file, model = io.BytesIO(), torch.nn.Sequential(PCALayer(8, 3, precision="double"))
    torch.save(torch.nn.Sequential(layer).state_dict(), file)
    file.seek(0)
    model.load_state_dict(torch.load(file, weights_only=True))
    return model[0]


@pytest.mark.parametrize(
    "carry",
    [through_a_checkpoint, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), PCALayer.half],
)
def test_survives_in_the_middle_of_gathering(backend, X, carry):
    X = X.double()
    layer = PCALayer(8, 3, precision="double").fit([backend.put_tensor(X[:300])])
    layer.update(backend.put_tensor(X[300:700]))
    layer.update(backend.put_tensor(X * torch.nan))
    before, layer = layer(X), carry(layer)
    assert torch.equal(layer(X), before)
    layer.update(backend.put_tensor(X[700:]))
    with pytest.warns(RuntimeWarning, match="1 batch"):
        assert_projects_as(layer.solve(), PCA(3).fit(X), X, atol=1e-11)


def test_checkpoint_of_another_shape_or_unsolved(X):
    layer = PCALayer(8, 3).fit([X])
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(PCALayer(9, 3).state_dict())
    layer.load_state_dict(PCALayer(8, 3).state_dict())
    with pytest.raises(RuntimeError, match="solve"):
        layer(X)
    assert layer.to("meta").weight.is_meta


def test_checkpoint_keeps_the_options_that_a_constructor_cannot_give(X):
    pca, layer = PCA(3, whiten=True, standardize=True, ddof=0).fit(X), PCALayer(8, 3, whiten=True)
    layer.load_state_dict(PCALayer.from_pca(pca).state_dict())
    assert_projects_as(layer.solve(), pca, X)
    with pytest.warns(UserWarning, match="checkpoint has whiten=True, but .* whiten=False"):
        PCALayer(8, 3).load_state_dict(layer.state_dict())


def test_float32_weights_refuse_to_whiten_what_only_float64_rows_hold(rng):
    start = 1.7e12 + 6e7 * np.arange(1000)
    x = torch.tensor(np.c_[start, start + rng.integers(100, 9000, 1000), rng.random(1000)])
    with pytest.raises(ValueError, match="component 2 is too small for float32"):
        PCALayer(3, whiten=True).fit(x)
    for layer in (PCALayer(3, whiten=True, precision="double"), PCALayer(3, whiten=True).double()):
        np.testing.assert_allclose(layer.fit(x)(x).var(0), 1, 1e-3)


@pytest.mark.parametrize("whiten", [False, True])
def test_to_linear_refuses_a_mean_that_would_spoil_its_outputs(rng, whiten):
    X = rng.normal(size=(900, 3))
    x = torch.tensor(np.c_[X, X.sum(axis=1)] + 100, dtype=torch.float32)
    layer = PCALayer(4, whiten=whiten).fit(x)
    torch.testing.assert_close(layer.to_linear()(x), layer(x), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="mean is too large"):
        layer.fit(x + 1e6).to_linear()
    with pytest.raises(ValueError, match="mean is too large"):
        PCALayer.from_pca(PCA(3, whiten=whiten, moments=False).fit(X + 1e6)).to_linear()


def test_a_float32_layer_refuses_to_whiten_what_its_weights_would_cancel(rng):
    start = 1.7e9 + rng.uniform(0, 3e7, 3000)
    x = torch.tensor(np.c_[start, start + rng.normal(3600, 600, 3000)], dtype=torch.float32)
    with pytest.raises(ValueError, match="too small for float32"):
        PCALayer(2, whiten=True, center=False).fit(x)


def test_training_outlasts_a_dead_unit_and_a_spike(rng):
    layer = PCALayer(4, whiten=True, solve_every=1, momentum=0.8)
    for step in range(140):
        x = torch.tensor(rng.random((64, 4)) * [1, 1, 1e-6, step < 3], dtype=torch.float32)
        x[0] *= 1e7 if step == 10 else 1
        y = layer(x)
    assert layer.weight[:, 3].abs().max() < 1e-3
    assert torch.linalg.matrix_rank(y, atol=0.1) == 3


@pytest.mark.parametrize("precision", ["auto", "double"])
@pytest.mark.parametrize("spike", [1e5, 1e8, 1e10, 1e12, 1e15])
def test_training_whitens_the_other_rows_beside_a_spike_or_refuses(rng, precision, spike):
    layer = PCALayer(8, whiten=True, solve_every=1, precision=precision)
    x = torch.tensor(rng.normal(size=(3, 1000, 8)), dtype=torch.float32)
    x[1, 0] *= spike
    layer(x[0])
    if spike < (1e13 if precision == "double" else 1e9):
        layer(x[1])
        np.testing.assert_allclose(torch.linalg.eigvalsh(layer(x[2]).T.cov())[1:], 1, atol=0.25)
    else:
        with pytest.raises(ValueError, match="times the rest"):
            layer(x[1])
        layer.reset()
        assert layer(x[2]).var(0).min() > 0.99


@pytest.mark.parametrize("whiten", [False, True])
def test_training_outlasts_a_spike_among_rows_of_low_rank(rng, whiten):
    layer = PCALayer(16, whiten=whiten, solve_every=2, momentum=0.1)
    for step, x in enumerate(torch.tensor(rng.normal(size=(30, 64, 16)), dtype=torch.float32)):
        x = torch.nn.functional.layer_norm(x, [16])
        x[3] *= 1e6 if step == 6 else 1
        y = layer(x)
    assert torch.linalg.matrix_rank(y, atol=0.5) >= 14


def test_a_small_centred_unit_is_not_dead(rng):
    layer = PCALayer(3, whiten=True, solve_every=1, momentum=0.1)
    for _ in range(5):
        x = torch.tensor(rng.normal(size=(64, 3)) * [1e3, 1, 1e-3], dtype=torch.float32)
        y = layer(x - x.mean(0))
    assert torch.linalg.eigvalsh(y.T.cov()).min() > 0.3


@pytest.mark.parametrize("options", [{"eps": 1e-5}, {"shrinkage": 0.1}])
def test_a_bounded_gain_needs_no_more_than_float32(rng, options):
    x = torch.softmax(torch.tensor(rng.normal(size=(500, 8)), dtype=torch.float32), 1).double()
    narrow, wide = (PCALayer(8, whiten="zca", precision=p, **options) for p in ("auto", "double"))
    torch.testing.assert_close(narrow.fit(x)(x), wide.fit(x)(x), atol=1e-3, rtol=0)


def test_a_pickle_in_mid_step_holds_no_batch():
    layer, x = PCALayer(4, solve_every=1), torch.rand(10_000, 4)
    layer.solve_at(optimizer := torch.optim.SGD([torch.zeros(1)]))
    layer(x)
    assert len(pickle.dumps(layer)) < x.nbytes / 10
    optimizer.step()
