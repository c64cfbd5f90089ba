"""Real processes, talking over loopback."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from gpupca import PCA
from gpupca.torch import PCALayer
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
    ranks = [
        subprocess.Popen([*command, str(r), str(world), backend], env=ENVIRONMENT)
        for r in range(world)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{stage}{rank}") for rank in range(world)]


def check(results, X):
    (state, skipped), *others = results
    for other in others:
        assert all(torch.equal(state[name], other[0][name]) for name in state)
        assert other[1] == skipped
    layer = PCALayer(8, 3, precision="double")
    layer.load_state_dict(state)
    assert (state["shared_weight"], len(skipped)) == (len(X), 1)
    np.testing.assert_allclose(layer(X), PCA(3).fit_transform(X), atol=1e-11)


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


def last_number(*command):
    output = subprocess.check_output(
        [sys.executable, *command], cwd=ROOT, env=ENVIRONMENT, timeout=180
    )
    return float(output.split()[-1])


@pytest.mark.slow
def test_training_example():
    assert last_number("examples/train_with_whitening.py") > 0.9


@pytest.mark.slow
def test_torchrun_example():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert last_number(*torchrun, f"--master-port={port}", "examples/distributed_fit.py") == 179.01
