"""Real processes, talking over loopback."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpupca import PCA
from gpupca.torch import PCALayer, ranks
from tests.support import ROOT
from tests.support.reference import correlated

LOOPBACK = socket.if_indextoname(1)
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}


def run_ranks(folder, stage, world, backend):
    command = [sys.executable, "-m", "tests.support.rank_program", folder, stage]
    processes = [
        subprocess.Popen([*command, str(r), str(world), backend], env=ENVIRONMENT)
        for r in range(world)
    ]
    try:
        assert [rank.wait(120) for rank in processes] == [0] * world
    finally:
        for rank in processes:
            rank.kill()
    return [torch.load(folder / f"{stage}{rank}") for rank in range(world)]


def check(results, X, weights=None, warnings=("skipped",)):
    (state, said), *others = results
    for other in others:
        assert all(
            torch.equal(state[name], other[0][name]) for name in state.keys() - {"statistics"}
        )
        assert torch.equal(
            state["statistics"][8:], other[0]["statistics"][8:]
        )  # past the rank's number
        assert other[1] == said
    layer, pca = PCALayer(8, 3, precision="double"), PCA(3).fit(X, sample_weight=weights)
    layer.load_state_dict(state)
    assert (layer.to_pca().n_samples_, layer.to_pca().moments_.weight) == (
        len(X),
        pca.moments_.weight,
    )
    assert all(word in message for word, message in zip(warnings, said, strict=True))
    np.testing.assert_allclose(layer(X), pca.transform(X), atol=1e-11)


def save_unsynced(rows, path):
    layer = PCALayer(8, 3, precision="double")
    layer.update(rows)
    torch.save(layer.state_dict(), path)


@pytest.mark.slow
def test_unsynced_checkpoints_count_once_and_all_ranks_forget(tmp_path, rng):
    X = torch.from_numpy(correlated(rng, 1000, 8))
    torch.save(X, tmp_path / "rows")
    for name, rows in {"alone": X[:300], "part1": X[:500], "part2": X[500:]}.items():
        save_unsynced(rows, tmp_path / name)
    weights = np.repeat([0.25, 0.5, 1], [300, 350, 350])
    check(run_ranks(tmp_path, "drifting", 2, "gloo"), X, weights)
    check(run_ranks(tmp_path, "own", 3, "gloo"), X, warnings=("forget alike", "skipped"))


@pytest.mark.parametrize(
    ("config", "layer_on", "carrier"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda:3", "cpu"),
        ("xpu:xccl", "xpu:1", "xpu:1"),
    ],
)
def test_messages_go_by_a_device_that_the_group_carries(monkeypatch, config, layer_on, carrier):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: config)
    assert ranks._carrier(torch.device(layer_on)) == torch.device(carrier)


@pytest.mark.slow
def test_uneven_ranks_then_another_world_size(tmp_path, rng):
    X = torch.from_numpy(correlated(rng, 1000, 8))
    torch.save(X, tmp_path / "rows")
    check(run_ranks(tmp_path, "first", 3, "gloo"), X[:800])
    check(run_ranks(tmp_path, "resumed", 2, "gloo"), X)


@pytest.mark.cuda
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_nccl(card, tmp_path, rng):
    X = torch.from_numpy(correlated(rng, 1000, 8))
    torch.save(X, tmp_path / "rows")
    check(run_ranks(tmp_path, "first", 2, "gloo"), X[:800])
    check(run_ranks(tmp_path, "resumed", min(2, torch.cuda.device_count()), "nccl"), X)


def test_a_layer_on_the_cpu_uses_the_device_that_the_group_is_bound_to(monkeypatch):
    world = SimpleNamespace(bound_device_id=torch.device("cuda:5"))
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(torch.distributed, "group", SimpleNamespace(WORLD=world))
    assert ranks._carrier(torch.device("cpu")) == torch.device("cuda:5")


def printed(*command):
    output = subprocess.check_output(
        [sys.executable, *command], cwd=ROOT, env=ENVIRONMENT, timeout=180
    )
    return output.split()


@pytest.mark.slow
def test_training_example():
    *_, plain_loss, loss, _, _, accuracy = printed("examples/train_with_whitening.py")
    assert (float(loss) < float(plain_loss), float(accuracy) > 0.9) == (True, True)


def on_two_ranks(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return printed(*torchrun, f"--master-port={port}", *command)


@pytest.mark.slow
def test_torchrun_example():
    assert float(on_two_ranks("examples/distributed_fit.py")[-1]) == 179.01


@pytest.mark.slow
def test_trainer_accelerate_lightning_fsdp_and_distributed_checkpoints(tmp_path):
    assert on_two_ranks("-m", "tests.support.trainer_program", tmp_path).count(b"passed") == 10
