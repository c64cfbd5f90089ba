"""A tiny run of the GPU benchmark, so that it still works on the day that there is a card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpupca
from benchmarks import gpu, gpu_jobs
from tests.support.simulator import machine


def result_in(folder):
    return json.loads((folder / "gpu.json").read_text("utf-8"))


def test_every_job_runs(simulated, tmp_path):
    simulated.always_slice()
    gpu.main([str(tmp_path), "--tiny"])
    result = result_in(tmp_path)
    assert (result["card"], result["jobs not run"]) == ("simulated card", 0)
    assert not [record for record in result["records"] if "failed" in record]
    ours = [record for record in result["records"] if "baseline" not in record]
    headline, second = ours[0], ours[len(gpu_jobs.PRECISIONS)]
    assert [headline["job"], second["job"]] == [
        f"fit 600 × 16 {dtype}, auto" for dtype in ("float32", "bfloat16")
    ]
    assert headline["path"] == "sliced, two planes"
    assert list(headline["stages"]) == ["range pass", "slicing", "products", "merge", "eigensolve"]


def test_sweep_puts_the_sizes_back(simulated, tmp_path):
    before = simulated.gpu.card.tuning
    gpu.main([str(tmp_path), "--tiny", "--sweep"])
    records = json.loads((tmp_path / "sweep.json").read_text("utf-8"))["records"]
    assert (len(records), simulated.gpu.card.tuning) == (2 * len(gpu_jobs.SWEEPS), before)


def test_wrong_answer_fails_the_run(simulated, tmp_path, monkeypatch):
    monkeypatch.setitem(gpu_jobs.reference.LIMITS, "double", 0)
    with pytest.raises(SystemExit, match="wrong answers"):
        gpu.main([str(tmp_path), "--tiny", "--seconds", "0"])


def test_a_size_that_gives_a_wrong_answer_fails_the_sweep(simulated, tmp_path, monkeypatch):
    def moments(_, X, precision="auto"):
        is_wrong = simulated.gpu.card.tuning.panel_columns == 128
        return gpupca.Moments("cuda", precision).update(X[100:] if is_wrong else X)

    monkeypatch.setattr(gpu_jobs.Benchmark, "moments", moments)
    with pytest.raises(SystemExit, match=r"wrong answers: \['sweep of panel_columns, d=16'\]"):
        gpu.main([str(tmp_path), "--tiny", "--sweep", "--jobs", "1"])


def test_a_failing_baseline_loses_nothing_else(simulated, tmp_path, monkeypatch):
    def fail(*_):
        written.append(len(result_in(tmp_path)["records"]))
        raise MemoryError("no room")

    written = []
    monkeypatch.setattr(gpu_jobs.Benchmark, "recipe_fit", fail)
    gpu.main([str(tmp_path), "--tiny", "--jobs", "2"])
    records = result_in(tmp_path)["records"]
    assert [r["baseline"] for r in records if "failed" in r] == ["recipe fit"] * 2
    assert (written, len(records)) == ([5, 12], 13)


def test_a_new_process_goes_on_after_the_card_is_lost(simulated, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access was encountered")

    arguments = [str(tmp_path), "--tiny", "--jobs", "2", "--resume"]
    with monkeypatch.context() as patch:
        patch.setattr(machine.Device, "synchronize", fail)
        with pytest.raises(SystemExit, match=str(gpu.CARD_LOST)):
            gpu.main(arguments)
    with pytest.raises(SystemExit, match=r"failures.*\['fits'\]"):
        gpu.main(arguments)
    failed, following, *_ = result_in(tmp_path)["records"]
    assert ("illegal" in failed["failed"], "bfloat16" in following["job"]) == (True, True)


@pytest.mark.parametrize("end", ["exit 3", "kill -SEGV $$"])
def test_script_starts_another_process_after_one_is_lost(tmp_path, end):
    python, log = tmp_path / "python", tmp_path / "log"
    python.write_text(f'#!/bin/sh\necho "$2" >>{log}\n[ $(wc -l <{log}) -gt 1 ] || {end}\n')
    python.chmod(0o700)
    script, environment = Path(gpu.__file__).with_suffix(".sh"), os.environ | {"PYTHON": python}
    run = subprocess.run([script, tmp_path], env=environment, capture_output=True)
    steps = "benchmarks.gpu benchmarks.gpu import xdist pytest gpupca benchmarks.gpu gpupca"
    assert (run.returncode, log.read_text().split()) == (1, steps.split())


@pytest.mark.slow
def test_script_fails_without_a_card(tmp_path):
    script = Path(gpu.__file__).with_suffix(".sh")
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTEST_ADDOPTS"] = "tests/backends/cuda/test_kernels.py -k sums_from"
    run = subprocess.run([script, tmp_path], env=environment, capture_output=True, text=True)
    assert (run.returncode, "no GPU" in run.stderr) == (1, True)
    assert "no NVIDIA driver or card" in (tmp_path / "tests.log").read_text()
