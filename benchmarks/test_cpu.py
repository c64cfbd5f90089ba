"""gpupca's CPU backend against its peers."""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import sklearn.decomposition as sk
import torch

import gpupca
from benchmarks import datasets
from benchmarks.judging import LIMIT, against_peer, judged, shape
from gpupca.bench import jobs, peers
from gpupca.bench.jobs import Contender
from gpupca.bench.rows import made_up
from gpupca.torch import PCALayer
from tests.support import reference


def with_kernel(kernel, job):
    return mock.patch.dict(os.environ, GPUPCA_KERNEL=kernel)(job)


def test_headline(race, report):
    job = jobs.fit(X := datasets.real("glosses", 500_000), 64)
    ours, found = job.contenders["gpupca cpu"].run, job.contenders
    found["gpupca without the extension"] = Contender(with_kernel("numpy", ours))
    found["bare `X.T @ X` and `eigh`"] = Contender(partial(peers.by_loop, 64, len(X)))
    seconds, errors = judged(race, job, X, 7)
    for name, time in seconds.items():
        row = {"library": name.removesuffix(" cpu").removesuffix(" default")}
        row["seconds"], row["error"] = f"{time:.3f}", f"{errors[name]:.0e}"
        row["time over gpupca's"] = f"{time / seconds['gpupca cpu']:.2f}"
        report(f"Fit of {len(X):,} glosses, k=64", row)


@pytest.mark.parametrize(
    ("source", "n", "k", "dtype", "offset"),
    [
        ("glosses", 30_000, 64, "float32", 0),
        ("glosses", 250_000, 64, "float16", 0),
        ("tokens", 150_000, 128, "float32", 0),
        (128, 1_000_000, 16, "uint8", 0),
        (64, 2_000_000, 16, "float32", 10),
    ],
)
def test_other_fits(race, report, source, n, k, dtype, offset):
    """`source` is the name of real embeddings, or the width of made-up ones."""
    if isinstance(source, str):
        X = datasets.real(source, n).astype(dtype)
    else:
        X, source = made_up(n, source, offset, dtype), "made up"
    title = f"{source}, {shape(X)} {dtype}, k={k}" + (f", mean {offset}σ" if offset else "")
    measured = judged(race, jobs.fit(X, k), X, 3 if n > 100_000 else 7)
    report("Other fits", against_peer(title, *measured))


def test_a_few_components_of_wide_rows(race, report):
    """Four tokens side by side. The other peers solve for every component, and take far longer."""
    tokens = datasets.real("tokens", 13_000)[1000:]
    job = jobs.fit(X := tokens.reshape(len(tokens) // 4, -1), 10)
    kept = {name: own for name, own in job.contenders.items() if name.startswith(("gpu", "sci"))}
    measured = judged(race, job._replace(contenders=kept), X, 5)
    report("Other fits", against_peer(f"tokens, {shape(X)} float32, k=10", *measured))


@pytest.mark.parametrize("batch", [4096, 256, 32])
def test_streaming(race, report, batch):
    def by_layer(rows):
        layer = PCALayer(rows.shape[1], 64)
        for x in rows.split(batch):
            layer.update(x)
        return layer.to_pca().explained_variance_

    job = jobs.stream(X := datasets.real("glosses", 250_000), 64, batch=batch)
    job.contenders["gpupca layer"] = Contender(by_layer, torch.from_numpy)
    job.contenders["gpupca fit"] = jobs.fit(X, 64).contenders["gpupca cpu"]
    seconds, errors = judged(race, job, X, 3)
    row = against_peer(f"batches of {batch:,}", seconds, errors)
    row["time over one fit's"] = f"{seconds['gpupca cpu'] / seconds['gpupca fit']:.2f}"
    row["the same for `PCALayer`"] = f"{seconds['gpupca layer'] / seconds['gpupca fit']:.2f}"
    report("Streaming", row)


def test_transform(race, report):
    job = jobs.transform(X := datasets.real("glosses", 500_000), 64)
    measured = judged(race, job, X, 5, output_bytes=len(X) * 64 * 4)
    report("Transform", against_peer(f"glosses, {shape(X)} to 64", *measured))


def test_one_row_at_a_time(race, report):
    job = jobs.transform(X := datasets.real("glosses", 1000), 64)
    ours, theirs = gpupca.PCA(64, device="cpu").fit(X), sk.PCA(64, svd_solver="full").fit(X)
    theirs.mean_, theirs.components_ = np.float32(ours.mean_), np.float32(ours.components_)
    mean, W = torch.from_numpy(theirs.mean_), torch.from_numpy(theirs.components_)

    def singly(call, place=np.asarray):
        return Contender(lambda rows: np.vstack([call(row[None]) for row in rows]), place)

    linear = partial(torch.nn.functional.linear, weight=W, bias=W @ -mean)
    found = {"gpupca": singly(ours.transform), "scikit-learn": singly(theirs.transform)}
    found["PyTorch"] = singly(linear, torch.from_numpy)
    seconds, errors = judged(race, job._replace(contenders=found), X, 5)
    report("Transform", against_peer(f"{len(X):,} calls on one row", seconds, errors))
    alone = {name: seconds[name] for name in ("gpupca", "scikit-learn")}
    report("Transform", against_peer("the same", alone, errors))


@pytest.mark.parametrize(("name", "n"), [("tokens", None), ("glosses", None), ("glosses", 500_000)])
def test_covariance_error(report, name, n):
    X = datasets.real(name, n)
    expected, row = reference.covariance(X), {"rows": f"{name}, {shape(X)}"}
    for kernel, label in (("auto", "compiled"), ("numpy", "NumPy")):
        error = reference.error(with_kernel(kernel, gpupca.covariance)(X), expected)
        assert error <= reference.LIMITS["auto"]
        row[label] = f"{error:.1e}"
    report("Error of the covariance", row | {"1/√n": f"{len(X) ** -0.5:.1e}"})


MEMORY_PROGRAM = """
import sys, numpy, scipy.linalg, gpupca.model.estimator
def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1000
n, dtype = int(sys.argv[1]), sys.argv[2]
X, out = numpy.empty((n, 1024), dtype), numpy.ones((n, 128), "f4")
X.reshape(-1, 1000, 1024)[:] = numpy.random.default_rng(0).normal(3, 1, (1000, 1024))
before = megabytes("VmRSS:")
gpupca.PCA(128, device="cpu").fit(X).transform(X, out=out)
peak, rows = megabytes("VmHWM:") - before, X[:1000].astype(float)
truth = numpy.linalg.svd(rows - rows.mean(axis=0), compute_uv=False)[:128] ** 2 / 1000
print(peak, numpy.abs(out[-1000:].var(axis=0, dtype=float) / truth - 1).max())
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_memory(report, dtype):
    command = [sys.executable, "-c", MEMORY_PROGRAM, "1000000", dtype]
    peak, error = map(float, subprocess.check_output(command).split())
    assert error <= LIMIT
    job = f"fit and transform of 1,000,000 × 1,024 {dtype}, beyond the input and output"
    report("Memory", {"job": job, "peak MB": round(peak)})
