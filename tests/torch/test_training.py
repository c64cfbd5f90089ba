"""A layer that gathers by itself, and the ways that people save, load and average a model."""

import copy
import io
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from gpupca import PCA
from gpupca.torch import PCALayer
from tests.support import ROOT
from tests.support.reference import correlated, covariance, error

X = torch.from_numpy(correlated(np.random.default_rng(0), 400, 12, np.float32, offset=30))


@pytest.fixture
def solved():
    return PCALayer(12, 4, whiten=True).fit(X)


def fresh(**options):
    return PCALayer(12, 4, whiten=True, **options)


def assert_same(layer, solved):
    torch.testing.assert_close(layer(X), solved(X), atol=2e-3, rtol=0)
    moments = layer.to_pca().moments_
    assert moments.count == len(X)
    np.testing.assert_array_equal(moments.covariance(), solved.to_pca().moments_.covariance())


def test_it_looks_after_itself_as_a_hand_written_loop_does():
    layer, by_hand = fresh(solve_every=3, momentum=0.1), fresh()
    assert torch.equal(layer.eval()(X), X[:, :4])
    assert layer.explained_variance_ratio_.isnan().all()
    for step, batch in enumerate(X.split(50), 1):
        by_hand.forget(0.9)
        by_hand.update(batch, batch[:, 0] > X[:, 0].quantile(0.2))
        if step in (1, 3, 6):
            by_hand.solve(align=True)
        assert torch.equal(
            layer.train()(batch, batch[:, 0] > X[:, 0].quantile(0.2)), by_hand(batch)
        )
        layer.eval()(batch * 9)
        if step == 4:
            state, layer = layer.state_dict(), fresh(solve_every=3, momentum=0.1)
            layer.load_state_dict(state)


def test_a_first_batch_that_is_too_small_waits():
    layer = fresh(solve_every=2)
    assert torch.equal(layer(X[:3]), X[:3, :4])
    layer(X[3:])
    shares = PCA(4).fit(X).explained_variance_ratio_
    np.testing.assert_allclose(layer.explained_variance_ratio_, shares, 1e-5)


@pytest.mark.parametrize(("size", "momentum"), [(1, 0.6), (2, 0.25), (6, 1.0), (3, None)])
def test_the_first_solve_comes_as_soon_as_it_can(backend, size, momentum):
    layer = PCALayer(12, 4, solve_every=1000, momentum=momentum)
    for batch in (X[:9] * torch.nan, X[:1].expand(3, 12), *X[:6].split(size)):
        assert layer.explained_variance_ratio_.isnan().all()
        with warnings.catch_warnings(action="ignore"):
            layer._gather(backend.put_tensor(batch), None)
        if layer.solved:
            break
    np.testing.assert_allclose(layer.weight.abs(), np.abs(layer.to_pca().components_), atol=1e-5)
    assert layer.to_pca().n_samples_ in range(5, 10)


def test_features_that_start_at_zero_are_not_whitened_to_nothing():
    layer = fresh(solve_every=1000)
    layer(torch.zeros(50, 12))
    assert torch.equal(layer.weight, torch.eye(4, 12))
    assert layer(X).std(dim=0).min() > 0.01


def test_accumulated_gradients_see_one_projection():
    whole, split = (fresh(solve_every=2, momentum=0.3) for _ in range(2))
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    handle = split.solve_at(SimpleNamespace(optimizer=optimizer))
    for batch in X.split(100):
        before = copy.deepcopy(split).eval()
        for at, part in enumerate(batch.split(25)):
            assert torch.equal(split(part), before(part))
            if at == 1:
                split.load_state_dict(split.state_dict())
        optimizer.step(), optimizer.step(), whole(batch)
        torch.testing.assert_close(split.weight, whole.weight, atol=1e-4, rtol=0)
    handle.remove()
    for layer in (whole, split, before.train()):
        last = layer.weight.clone()
        layer(X[:50] * 2), layer(X[:50] * 2)
        assert not torch.equal(layer.weight, last)
    with pytest.raises(ValueError, match="needs a layer that was made with solve_every"):
        fresh().solve_at(optimizer)


def test_made_or_moved_in_inference_mode(solved):
    with torch.inference_mode():
        made, moved = fresh(), fresh().double().float()
        made.fit(X[:50])
    for layer in (made, moved):
        assert_same(layer.fit(X), solved)
    made(X.clone().requires_grad_()).sum().backward()


def test_no_tensor_of_a_checkpoint_is_float64_and_each_is_an_attribute(solved):
    for name, tensor in solved.state_dict().items():
        assert tensor.dtype != torch.float64  # which MPS cannot hold
        assert torch.equal(getattr(solved, name), tensor)


def test_moving_averages(solved):
    in_place, by_buffers = fresh(), torch.optim.swa_utils.AveragedModel(fresh(), use_buffers=True)
    for step in range(200):
        for name, value in in_place.state_dict().items():
            new = solved.state_dict()[name]
            value.lerp_(new, 0.1) if value.is_floating_point() else value.copy_(new)
        if step == 0:  # a tenth of the way from a map that gives 0
            torch.testing.assert_close(in_place(X), solved(X) / 10, atol=1e-4, rtol=0)
    by_buffers.update_parameters(solved)
    torch.testing.assert_close(by_buffers(X), solved(X))
    torch.testing.assert_close(in_place(X), solved(X), atol=2e-3, rtol=0)
    assert in_place.to_pca().n_samples_ == len(X)


@pytest.mark.parametrize("spoil", [lambda v: (0.5 * v + 0.5 * v).to(v.dtype), torch.Tensor.float])
def test_averaged_statistics_are_refused_but_the_projection_works(solved, spoil):
    layer = fresh()
    layer.load_state_dict({name: spoil(value) for name, value in solved.state_dict().items()})
    assert torch.equal(layer(X), solved(X))
    for call in (layer.solve, layer.to_pca, copy.deepcopy(layer).solve):
        with pytest.raises(RuntimeError, match="averaged or cast"):
            call()
    assert_same(layer.fit(X), solved)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript(solved):
    with pytest.raises(TypeError, match="to_linear"):
        torch.jit.script(nn.Sequential(solved))
    torch.testing.assert_close(torch.jit.trace(solved, X[:5])(X), solved(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_before_it_is_first_called(solved):
    layer, gathering = fresh(), fresh(solve_every=1)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="no projection yet"):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(X)
    for name, buffer in layer.named_buffers():
        buffer.copy_(getattr(solved, name))
    torch.testing.assert_close(
        torch.compile(layer, fullgraph=True, backend="aot_eager")(X), solved(X)
    )
    torch.testing.assert_close(torch.compile(gathering, backend="aot_eager")(X), solved(X))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
class TestLibraries:
    def test_from_pretrained(self, solved, tmp_path):
        from tests.support.trainer_program import Config, Model

        model = Model(Config())
        model.pca.load_state_dict(solved.state_dict())
        model.save_pretrained(tmp_path)
        assert_same(Model.from_pretrained(tmp_path).pca, solved)
        assert_same(Model.from_pretrained(tmp_path, dtype=torch.bfloat16).pca, solved)
        model.save_pretrained(tmp_path, state_dict=cast(model.state_dict(), torch.bfloat16))
        assert_same(Model.from_pretrained(tmp_path).pca, solved)

    @pytest.mark.parametrize("include_buffers", [False, True])
    def test_accelerate_loads_onto_meta(self, solved, tmp_path, include_buffers):
        import accelerate
        from safetensors.torch import save_file

        save_file(nn.Sequential(solved, nn.Linear(4, 2)).state_dict(), tmp_path / "a.safetensors")
        with accelerate.init_empty_weights(include_buffers):
            model = nn.Sequential(fresh(), nn.Linear(4, 2))
        accelerate.load_checkpoint_and_dispatch(model, str(tmp_path / "a.safetensors"), {"": "cpu"})
        assert_same(model[0], solved)

    @pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
    def test_distributed_checkpoints_in_place_and_of_the_last_release(self, solved, tmp_path):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        dcp.save(get_model_state_dict(solved), checkpoint_id=tmp_path / "new")
        dcp.load((layer := fresh()).state_dict(), checkpoint_id=tmp_path / "new")
        assert_same(layer, solved)
        dcp.save(torch.load(ROOT / "tests/fixtures/v1/layer.pt"), checkpoint_id=tmp_path / "old")
        dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
        (layer := PCALayer(6, 3, whiten=True)).load_state_dict(torch.load(tmp_path / "old.pt"))
        assert layer.solve().to_pca().n_samples_ == 40
        dcp.save(torch.load(ROOT / "tests/fixtures/a6acd31/layer.pt"), checkpoint_id=tmp_path / "3")
        layer = PCALayer(16, 3, whiten="zca", eps=1e-3)
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path / "3")
        dcp.save(fresh().state_dict(), checkpoint_id=tmp_path / "empty")
        dcp.load(solved.state_dict(), checkpoint_id=tmp_path / "empty")
        with np.load(ROOT / "tests/fixtures/a6acd31/expected.npz") as old:
            found = layer.solve()(torch.from_numpy(old["rows"]).float())
            np.testing.assert_allclose(found, old["layer_solved_again"], atol=1e-5)
        with pytest.raises(ValueError, match="no rows"):
            solved.solve()


def cast(state, dtype):
    return {name: v.to(dtype) if v.is_floating_point() else v for name, v in state.items()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("moments", [True, False])
def test_a_cast_is_undone(dtype, moments):
    layer = PCALayer.from_pca(PCA(4, whiten=True, missing="mean", moments=moments).fit(X))
    x = X.masked_fill(X.quantile(0.9) < X, torch.nan)
    if moments:
        layer.update(X * 2)  # so that no solve could give the projection back
    narrow, twins = cast(layer.state_dict(), dtype), [fresh() for _ in range(3)]
    twins[0].load_state_dict(narrow)
    twins[1].load_state_dict(copy.deepcopy(narrow), assign=True)
    twins[2].load_state_dict(cast(narrow, torch.float32))
    for then in (lambda m: m, copy.deepcopy, PCALayer.cpu, partial(torch.compile, backend="eager")):
        for buffer in (twin := copy.deepcopy(layer)).buffers():
            buffer.data = buffer.to(dtype)  # as FSDP does
        twins.append(then(twin))
    for twin in twins[:-1]:
        assert torch.equal(twin(x), layer(x))
    torch.testing.assert_close(twins[-1](x), layer(x), atol=1e-4, rtol=0)


def test_a_cast_of_float64_is_undone_to_the_last_bit():
    layer, twin = (fresh(precision="double") for _ in range(2))
    x = X.double() + 1e6
    twin.load_state_dict(cast(layer.fit(x).state_dict(), torch.bfloat16), assign=True)
    assert torch.equal(twin(x), layer(x))


def test_a_cast_that_cannot_be_undone_is_refused(solved):
    with pytest.raises(RuntimeError, match=r"cast to .*bfloat16"):
        fresh().load_state_dict({name: v.bfloat16() for name, v in solved.state_dict().items()})
    for buffer in (layer := copy.deepcopy(solved)).buffers():
        buffer.data = (buffer * 3).bfloat16()
    with pytest.raises(RuntimeError, match=r"cast to .*bfloat16"):
        layer(X)
    assert_same(layer.solve(), solved)


@pytest.mark.parametrize("d", [1, 2, 3, 300])
def test_a_checkpoint_keeps_its_shape_and_an_empty_one_is_saved_short(d):
    x, k = torch.randn(20, d, generator=torch.manual_seed(0)), min(d, 3)
    layer, other = PCALayer(d, k).fit(x), PCALayer(d, k)
    assert layer.statistics.shape == other.statistics.shape
    other.load_state_dict(cast(layer.state_dict(), torch.bfloat16))
    assert (torch.equal(other(x), layer(x)), other.to_pca().n_samples_) == (True, 20)
    layer.reset()
    torch.save(copy.copy(layer.state_dict()), file := io.BytesIO())
    assert file.tell() < 20_000
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(other.explained_variance_ratio_, layer.explained_variance_ratio_)
    assert torch.equal(other.fit(x)(x), layer(x))


def test_assigned_to_a_layer_on_meta(solved):
    with torch.device("meta"):
        layer, emptied = fresh(), fresh()
    torch.save(solved.state_dict(), file := io.BytesIO())
    layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert_same(layer, solved)
    with pytest.raises(RuntimeError, match="no projection yet"):
        emptied.to_empty(device="cpu")(X)
    assert error(emptied.fit(X).to_pca().moments_.covariance(), covariance(X)) < 1e-6
