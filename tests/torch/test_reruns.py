"""Activation checkpointing changes neither the gradients nor the statistics."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import checkpoint as checkpointing

from gpupca.torch import PCALayer
from tests.support.reference import correlated

X = torch.from_numpy(correlated(np.random.default_rng(0), 90, 6, np.float32))


class ByHand(torch.autograd.Function):
    """As DeepSpeed and Megatron do it."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.block(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return None, x.grad


class WithNoContext(ByHand):
    @staticmethod
    def forward(block, x):
        return block(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.block, ctx.x = inputs


BY_HOOKS = partial(checkpointing.checkpoint, use_reentrant=False)
SAVING = partial(checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
WAYS = {
    "plain": lambda block, x: block(x),
    "hooks": BY_HOOKS,
    "reentrant": partial(checkpointing.checkpoint, use_reentrant=True),
    "by hand": ByHand.apply,
}


def trained(outer, inner, views, order=None, **options):
    """The layer runs twice in each of several forwards, before any backward."""
    layer = PCALayer(6, whiten=True, **options)
    layer = layer if options else layer.fit(X[:20])
    inputs, losses = [X.split(30)[view].clone().requires_grad_() for view in views], []
    for x in inputs:
        y = outer(lambda x: layer(inner(lambda x: layer(x).tanh(), x)).sin(), x)
        losses.append(y.square().sum())
        if not options:
            layer.update(x)
            layer.solve()
    for at in order or range(len(views)):
        losses[at % len(views)].backward(retain_graph=bool(order))
    layer.solve()
    return [x.grad for x in inputs], layer.to_pca().n_samples_


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=40)
@given(
    *[st.sampled_from(list(WAYS))] * 2,
    st.lists(st.integers(0, 2), min_size=2, max_size=3),
    st.lists(st.integers(0, 2), max_size=4),
    st.sampled_from([{}, {"solve_every": 1}, {"solve_every": 3, "momentum": 0.3}]),
)
def test_any_nesting_and_any_order_of_backwards(outer, inner, views, order, options):
    expected = trained(WAYS["plain"], WAYS["plain"], views, order, **options)
    found = trained(WAYS[outer], WAYS[inner], views, order, **options)
    torch.testing.assert_close(found, expected)


def test_selective_checkpointing():
    ways = WAYS["plain"], partial(BY_HOOKS, context_fn=SAVING)
    torch.testing.assert_close(*(trained(w, WAYS["plain"], [0, 1], solve_every=1) for w in ways))


def test_a_kind_that_cannot_be_followed_is_refused_only_if_the_projection_moved():
    layer, x = PCALayer(6, solve_every=1), X.clone().requires_grad_()
    for _ in range(2):
        WithNoContext.apply(layer, x).sum().backward()
    assert layer.solve().to_pca().n_samples_ == 2 * len(X)
    with pytest.raises(RuntimeError, match="cannot follow"):
        (WithNoContext.apply(layer, x) + WithNoContext.apply(layer, 2 * x)).sum().backward()


@pytest.mark.parametrize("way", ["hooks", "reentrant", "by hand"])
def test_hooks_on_gradients_are_not_reruns(way):
    watcher, gradients, whitener = PCALayer(6), PCALayer(6), PCALayer(6, solve_every=1)

    class Block(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                watcher.update(x)
            if (y := x * 2).requires_grad:
                y.register_hook(gradients.update)
                y.register_hook(whitener)
            return y.sin()

    WAYS[way](Block(), X.clone().requires_grad_()).sum().backward()
    assert [own.to_pca().n_samples_ for own in (watcher, gradients, whitener)] == [len(X)] * 3
