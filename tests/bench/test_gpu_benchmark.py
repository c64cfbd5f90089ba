"""A tiny run of the GPU benchmark, so that it still works on the day that there is a card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu


def test_every_job_runs(simulated, tmp_path):
    simulated.always_slice()
    gpu.main([str(tmp_path), "--tiny"])
    result = json.loads((tmp_path / "gpu.json").read_text("utf-8"))
    assert (result["card"], result["jobs not run"]) == ("simulated card", 0)
    headline = result["records"][0]
    assert headline["path"] == "sliced, two planes"
    assert list(headline["stages"]) == ["range pass", "slicing", "products", "merge", "eigensolve"]


def test_sweep_puts_the_sizes_back(simulated, tmp_path):
    before = simulated.gpu.card.tuning
    gpu.main([str(tmp_path), "--tiny", "--sweep"])
    records = json.loads((tmp_path / "sweep.json").read_text("utf-8"))["records"]
    assert (len(records), simulated.gpu.card.tuning) == (2 * len(gpu.SWEEPS), before)


def test_wrong_answer_fails_the_run(simulated, tmp_path, monkeypatch):
    monkeypatch.setitem(gpu.reference.LIMITS, "double", 0)
    with pytest.raises(SystemExit, match="wrong answers"):
        gpu.main([str(tmp_path), "--tiny", "--seconds", "0"])


@pytest.mark.slow
def test_script_fails_without_a_card(tmp_path):
    script = Path(gpu.__file__).with_suffix(".sh")
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTEST_ADDOPTS"] = "tests/backends/cuda/test_kernels.py -k sums_from"
    run = subprocess.run([script, tmp_path], env=environment, capture_output=True, text=True)
    assert (run.returncode, "no GPU" in run.stderr) == (1, True)
    assert "no NVIDIA driver or card" in (tmp_path / "tests.log").read_text()
