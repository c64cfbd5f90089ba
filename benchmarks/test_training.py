"""`collect` and `PCALayer` against what people write by hand, on distilgpt2's activations."""

import json
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from benchmarks import datasets
from gpupca.torch import PCALayer, collect
from tests.support import ROOT, reference

TABLE, MODEL = "Training", "distilbert/distilgpt2"
BATCHES, SHAPE = 3, (8, 128)
CHECKED = ["h.0.attn.c_attn", "h.3.mlp.c_fc", "h.5.attn.c_proj", "h.5.mlp.c_proj"]


@cache
def model_and_batches():
    text = " ".join(datasets._gloss_texts()[:2000])
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    batches = ids[0, : BATCHES * np.prod(SHAPE)].view(BATCHES, *SHAPE)
    return AutoModel.from_pretrained(MODEL, use_cache=False), batches


@torch.no_grad()
def forward(hooks=None):
    """`hooks` has a function of each named layer's rows."""
    model, batches = model_and_batches()

    def see(hook, module, given):
        hook(given[0].flatten(0, 1))

    handles = [
        model.get_submodule(name).register_forward_pre_hook(partial(see, hook))
        for name, hook in (hooks or {}).items()
    ]
    for batch in batches:
        model(batch)
    for handle in handles:
        handle.remove()


def by_collect():
    with collect(model_and_batches()[0], Conv1D) as found:
        forward()
    return found


def by_hooks():
    layers = [own for own in model_and_batches()[0].named_modules() if isinstance(own[1], Conv1D)]
    sums = {name: torch.zeros(layer.nx, layer.nx) for name, layer in layers}
    forward({name: lambda x, H=H: H.addmm_(x.T, x) for name, H in sums.items()})
    return sums


@cache
def activations():
    rows = {name: [] for name in CHECKED}
    forward({name: own.append for name, own in rows.items()})
    return {name: torch.cat(own) for name, own in rows.items()}


def row(job, against, mine, theirs, unit, **more):
    sizes = {"gpupca": f"{mine:,.3g} {unit}", "that": f"{theirs:,.3g} {unit}"}
    return {"job": job, "against": against, **sizes, "ratio": f"{mine / theirs:.2f}×", **more}


def test_collect(race, report):
    seconds, results = race({"collect": by_collect, "hooks": by_hooks}, 3)
    errors = []
    for name, x in activations().items():
        mean, truth = x.double().mean(0), reference.covariance(x.numpy())
        by_hand = results["hooks"][name].double() / len(x) - torch.outer(mean, mean)
        found = results["collect"][name].covariance(), by_hand.numpy()
        errors.append([reference.error(own, truth) for own in found])
    mine, theirs = np.max(errors, axis=0)
    assert (len(results["collect"]), mine <= 5e-5) == (24, True)
    job = f"`collect` on 24 layers, with the forwards of {BATCHES * np.prod(SHAPE):,} tokens"
    errors = f"{mine:.0e} and {theirs:.0e}"
    report(TABLE, row(job, "hooks with `addmm_`", *seconds.values(), "s", errors=errors))


def peak_of(job):
    """In a process of its own: MiB above what the forwards alone take, and a trace to compare."""

    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    forward()
    before = peak()
    found = {"collect": by_collect, "hooks": by_hooks}[job]()
    used, last = peak() - before, found[CHECKED[0]]
    total = last.trace() if job == "hooks" else last.second_moment().trace() * last.weight
    print(json.dumps([used, float(total)]))


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_memory_of_collect(report):
    program = "from benchmarks.test_training import peak_of; peak_of({!r})".format
    (mine, trace), (theirs, expected) = (
        json.loads(subprocess.check_output([sys.executable, "-c", program(job)], cwd=ROOT))
        for job in ("collect", "hooks")
    )
    assert trace == pytest.approx(expected, rel=1e-5)
    report(TABLE, row("its peak memory, above the forwards'", "theirs", mine, theirs, "MiB"))


@pytest.mark.parametrize(("n", "d", "k"), [(64, 256, 256), (64, 256, 32), (1024, 768, 128)])
def test_a_step_that_gathers(race, report, n, d, k):
    """With no solve, which `solve_every` makes as rare as is wanted."""
    x, momentum = activations()["h.3.mlp.c_fc"][:, :d].contiguous(), 0.01
    batches, H = x.split(n) * 4, torch.zeros(d, d)
    frozen = PCALayer(d, k, whiten=True).fit(x)
    layer = PCALayer(d, k, whiten=True, solve_every=10**9, momentum=momentum)
    layer(x)

    def steps():
        layer.reset()
        for batch in batches:
            layer(batch)
        layer._ledger.total()  # so that no batch is left waiting

    def by_hand():
        for batch in batches:
            frozen(batch)
            H.addmm_(batch.T, batch, beta=1 - momentum)

    seconds, _ = race({"layer": steps, "by hand": by_hand}, 9)
    weights = np.repeat((1 - momentum) ** np.arange(len(batches))[::-1], n)
    truth = reference.covariance(torch.cat(batches).numpy(), weights)
    assert reference.error(layer.to_pca().moments_.covariance(), truth) <= 5e-5
    job, each = f"a step of {n:,} × {d} to {k}, with `momentum`", 1e3 / len(batches)
    report(TABLE, row(job, "a forward and `addmm_`", *(s * each for s in seconds.values()), "ms"))


def test_forward(race, report):
    x = activations()["h.3.mlp.c_fc"]
    layer = PCALayer(768, 128).fit(x)

    @torch.no_grad()
    def repeat(module):
        return [module(x) for _ in range(20)][-1]

    jobs = {"layer": partial(repeat, layer), "linear": partial(repeat, layer.to_linear())}
    seconds, results = race(jobs, 9)
    torch.testing.assert_close(*results.values(), atol=1e-3, rtol=0)
    job = f"`forward` of {len(x):,} × 768 to 128"
    report(TABLE, row(job, "`nn.Linear`", *(50 * s for s in seconds.values()), "ms"))
