"""Real processes, talking over loopback."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from gpupca.gather import ranks
from tests.support import ROOT

LOOPBACK = socket.if_indextoname(1)
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}


def run_ranks(folder, world, backend):
    command = [sys.executable, "-m", "tests.support.rank_program", (folder / "meeting").as_uri()]
    processes = [
        subprocess.Popen([*command, str(r), str(world), backend], env=ENVIRONMENT)
        for r in range(world)
    ]
    try:
        return [rank.wait(180) for rank in processes]
    finally:
        for rank in processes:
            rank.kill()


@pytest.mark.slow
def test_three_ranks(tmp_path):
    assert run_ranks(tmp_path, 3, "gloo") == [0, 0, 0]


@pytest.mark.cuda
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_nccl(card, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("each rank needs a card of its own")
    assert run_ranks(tmp_path, 2, "nccl") == [0, 0]


@pytest.mark.parametrize(
    ("config", "wanted", "near", "bound", "carrier"),
    [
        ("cuda:nccl", "cpu", "cuda:3", None, "cuda:3"),
        ("cuda:nccl", "cuda", "cpu", None, "cuda"),
        ("cuda:nccl", "cpu", "cpu", torch.device("cuda:5"), "cuda:5"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:3", None, "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda", "cuda:3", None, "cuda:3"),
        ("xpu:xccl", "cpu", "xpu:1", None, "xpu:1"),
    ],
)
def test_the_device_of_a_message(monkeypatch, config, wanted, near, bound, carrier):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: config)
    group = SimpleNamespace(bound_device_id=bound)
    assert ranks._carrier(group, wanted, torch.device(near)) == torch.device(carrier)


def printed(*command):
    output = subprocess.check_output(
        [sys.executable, *command], cwd=ROOT, env=ENVIRONMENT, timeout=180
    )
    return output.split()


@pytest.mark.slow
def test_training_example():
    *_, plain_loss, loss, _, _, accuracy = printed("examples/train_with_whitening.py")
    assert (float(loss) < float(plain_loss), float(accuracy) > 0.9) == (True, True)


@pytest.mark.slow
def test_language_model_example():
    """On this project's own manual."""
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"):
        pytest.skip("distilgpt2 has not been downloaded")
    options = ["docs/formats.md", "--blocks=1", "--tokens=1024"]
    words = printed("examples/compress_language_model.py", *options)
    unchanged, plain, by_collect = (float(words[at]) for at in (-7, -4, -1))
    assert unchanged < by_collect < plain / 2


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
