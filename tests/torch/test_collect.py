"""The moments of a model's activations, against hooks that keep every row."""

import pickle
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpupca import PCA
from gpupca.torch import collect
from gpupca.torch.tally import Tally
from tests.support.reference import covariance, error
from tests.support.simulator.machine import state


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def gatherings(monkeypatch):
    calls, take = [], Tally.take
    monkeypatch.setattr(Tally, "take", lambda *given: calls.append(1) or take(*given))
    return calls


def assert_of(moments, rows, limit=5e-5):
    rows = rows.detach().double().reshape(-1, rows.shape[-1]).numpy()
    assert moments.count == len(rows)
    assert error(moments.covariance(), covariance(rows)) <= limit
    assert error(moments.second_moment(), rows.T @ rows / len(rows)) <= limit


def identities(*names):
    return nn.ModuleDict({name: nn.Identity() for name in names})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Llama", "Bert", "OPT"])
@pytest.mark.parametrize("of", ["input", "output"])
def test_transformers_with_padding(gatherings, kind, of):
    """BERT has a pooler with a row for each sequence, and OPT flattens its tokens."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "ffn_dim": 48, "word_embed_proj_dim": 32}
    config = getattr(transformers, f"{kind}Config")(
        **sizes, vocab_size=99, num_hidden_layers=2, num_attention_heads=2
    )
    model, seen = transformers.AutoModel.from_config(config).eval(), defaultdict(list)

    def keep(name, x):
        is_pooled = len(x) == len(mask) and x.ndim == 2
        seen[name].append(x if is_pooled else x.reshape(*mask.shape, -1)[mask > 0])

    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(
                lambda _, x, y, name=name: keep(name, x[0] if of == "input" else y)
            )
    with torch.no_grad(), collect(model, nn.Linear, of=of) as found:
        for _ in range(3):
            found.mask = mask = (torch.arange(12) < torch.randint(1, 13, (5, 1))).long()
            model(torch.randint(99, (5, 12)), attention_mask=mask)
    assert set(found) == set(seen)
    for name, rows in seen.items():
        assert_of(found[name], torch.cat(rows))
    shared = 0 if of == "output" else 2 * {"Llama": 3, "Bert": 2, "OPT": 2}[kind]
    assert len(gatherings) == 3 * (len(found) - shared)


@given(st.lists(st.sampled_from([*"qkvqkv", "new", "edit", "mask"]), max_size=16), st.booleans())
def test_modules_share_and_part_in_any_order(script, is_inference):
    model, seen = identities(*"qkv"), defaultdict(list)
    with torch.inference_mode(is_inference), collect(model, list("qkv")) as found:
        x = torch.randn(3, 4, 16)
        for step in [*script, *"qkv"]:
            if step == "new":
                x = torch.randn(3, 4, 16)
            elif step == "edit":
                x.mul_(2)
            elif step == "mask":
                found.mask = torch.randperm(12).reshape(3, 4) > 4
            else:
                model[step](x)
                seen[step].append(
                    x.reshape(12, 16).clone() if found.mask is None else x[found.mask]
                )
    for name, rows in seen.items():
        assert_of(found[name], torch.cat(rows))


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_one_tensor_is_gathered_once_and_each_result_is_its_own(gatherings, mode):
    model, X = identities(*"qkvo"), torch.randn(3, 50, 16)
    with mode(), collect(model, nn.Identity) as found:
        for x in X:
            x = x.clone()
            model["q"](x), model["o"](x + 1), model["k"](x), model["v"](x)
    model["q"](X)
    assert len(gatherings) == 6
    found["q"].update(X[0])
    assert_of(pickle.loads(pickle.dumps(found["k"])), X)
    np.testing.assert_allclose(
        PCA(2).fit_moments(found["q"]).components_,
        PCA(2).fit(X.flatten(0, 1)).components_,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("module", "shape", "axis"),
    [
        (nn.Conv1d(5, 2, 1), (6, 5, 5), 1),
        (nn.Conv2d(5, 2, 1), (5, 5, 5), 0),
        (nn.ConvTranspose3d(5, 2, 1), (2, 5, 5, 5, 5), 1),
        (nn.BatchNorm2d(5), (5, 5, 5, 5), 1),
        (nn.Linear(5, 2), (5, 5, 5, 5), 3),
        (nn.ReLU(inplace=True), (9, 5), 1),
    ],
)
def test_the_axis_of_the_features(module, shape, axis):
    x = torch.randn(shape)
    with collect(module, "") as inputs, collect(module, "", of="output") as outputs:
        y = module(input=x.clone())
    assert_of(inputs[""], x.movedim(axis, -1))
    assert_of(outputs[""], y.movedim(axis, -1))


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.int8],
    ids=str,
)
def test_any_dtype_on_any_backend(backend, dtype):
    x, mask = (20 * torch.randn(4, 30, 16)).to(dtype), torch.rand(4, 30) > 0.3
    with collect(model := nn.Identity(), nn.Identity) as found:
        found.mask = mask
        model(backend.put_tensor(x))
    assert_of(found[""], x.double()[mask], 1e-12 if dtype == torch.float64 else 5e-5)


def test_it_never_waits_and_skips_only_bad_rows(simulated):
    x, model = torch.randn(40, 16), nn.Identity()
    x[7, 3] = torch.inf
    with collect(model, nn.Identity) as found:
        model(simulated.put_tensor(x))  # the first use of a card checks it
        state.waits, found.mask = 0, simulated.put_tensor((torch.arange(40) < 30).float())
        model(simulated.put_tensor(x))
        assert state.waits == 0
    with pytest.warns(RuntimeWarning, match="2 batch.* at '' had rows with NaN"):
        assert_of(found[""], torch.cat([x[:7], x[8:], x[:7], x[8:30]]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_a_batch_once(reentrant):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(9, 4, requires_grad=True)
    with collect(model) as found:
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert_of(found["0"], x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pytorchs_encoder_drops_padding_and_never_calls_one_module():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    with torch.no_grad(), collect(model) as found:
        found.mask = torch.arange(6) < torch.tensor([[2], [6], [3]])
        model(torch.randn(3, 6, 8), src_key_padding_mask=~found.mask)
    assert [moments.count for moments in found.values()] == [11, 11]
    assert found.never_ran == ["layers.0.self_attn.out_proj"]
    with pytest.raises(KeyError, match="never ran"):
        found["layers.0.self_attn.out_proj"]
    with pytest.raises(KeyError, match="was not chosen"):
        found["layers.0"]


def test_ways_to_choose():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(), nn.Linear(2, 3)))
    for choice, names in [
        ("1.*", ["1.0", "1.1"]),
        (["1.1", nn.ReLU, nn.Conv2d], ["1.0", "1.1"]),
        (nn.ReLU | nn.Linear, ["0", "1.0", "1.1"]),
        (model[1], ["1"]),
        (lambda name, module: getattr(module, "out_features", 0) == 3, ["1.1"]),
    ]:
        assert collect(model, choice).never_ran == names
    for choice in (nn.Conv2d, ["0", "2"], []):
        with pytest.raises(ValueError, match="no module is"):
            collect(model, choice)


def test_what_is_unclear_is_refused_and_leaves_no_hook():
    model, x = identities("a"), torch.randn(2, 3, 4, 5)
    with pytest.raises(ValueError, match="say by dim="), collect(model, "a"):
        model["a"](x)
    with collect(model, "a", dim=1) as found:
        model["a"](x)
        for found.mask in (torch.ones(2, 3), torch.zeros(2, 4, 5)):
            with pytest.raises(ValueError, match=r"at the module 'a', .*mask must"):
                model["a"](x)
    assert_of(found["a"], x.movedim(1, -1))
    assert not model["a"]._forward_pre_hooks
