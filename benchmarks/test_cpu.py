"""gpupca's CPU backend against its peers."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sklearn.decomposition as sk
import torch

import gpupca
from benchmarks import datasets
from gpupca.bench import contenders
from gpupca.bench.rows import made_up, true_variances, variance_error
from gpupca.torch import PCALayer
from tests.support import reference

REAL = [("glosses", 500_000, 64), ("tokens", 250_000, 128)]


def ours(k):
    return gpupca.PCA(k, device="cpu")


def with_kernel(kernel, job):
    return mock.patch.dict(os.environ, GPUPCA_KERNEL=kernel)(job)


def in_batches(model, X, size):
    for start in range(0, len(X), size):
        model.partial_fit(X[start : start + size])
    return model.explained_variance_


def against_peer(job, seconds, errors):
    first, peer = list(seconds)[:2]
    return {
        "job": job,
        "seconds": f"{seconds[first]:.3f}",
        "error": f"{errors[first]:.0e}",
        "peer's seconds": f"{seconds[peer]:.3f}",
        "peer's error": f"{errors[peer]:.0e}",
        "ratio": f"{seconds[peer] / seconds[first]:.2f}",
    }


def variance_errors(results, X, k):
    truth = true_variances(X, k)
    return {name: variance_error(r, truth) for name, r in results.items() if r.ndim == 1}


def shape(X):
    return f"{len(X):,} × {X.shape[1]:,}"


@pytest.mark.parametrize(("name", "n", "k"), REAL)
def test_fit_of_real_embeddings(race, report, name, n, k):
    X = datasets.real(name, n)
    jobs = {
        "gpupca": partial(contenders.by_gpupca, X, k),
        "gpupca without the extension": with_kernel("numpy", lambda: contenders.by_gpupca(X, k)),
        "scikit-learn": partial(contenders.by_scikit_learn, X, k),
        "faiss": partial(contenders.by_faiss, X, k),
        "PyTorch": partial(contenders.by_torch, contenders.as_tensor(X), k),
        "bare `X.T @ X`": lambda: X.T @ X,
    }
    seconds, results = race(jobs, 9)
    errors = variance_errors(results, X, k)
    for library, time in seconds.items():
        row = {"rows": f"{name}, {shape(X)}, k={k}", "library": library, "seconds": f"{time:.3f}"}
        row["ratio"] = f"{seconds['scikit-learn'] / time:.2f}"
        row["error"] = f"{errors[library]:.0e}" if library in errors else ""
        report("Fit of real embeddings", row)


@pytest.mark.parametrize(
    ("source", "n", "k", "dtype", "offset"),
    [
        ("glosses", None, 64, "float32", 0),
        ("tokens", None, 128, "float32", 0),
        ("glosses", 500_000, 64, "float16", 0),
        (64, 4_000_000, 16, "float32", 0),
        ("glosses", 30_000, 64, "float32", 0),
        (128, 10_000, 16, "float32", 0),
        (128, 1_000_000, 16, "uint8", 0),
        (64, 4_000_000, 16, "float32", 10),
    ],
)
def test_other_fits(race, report, source, n, k, dtype, offset):
    """`source` is the name of real embeddings, or the width of made-up ones."""
    if isinstance(source, str):
        X = datasets.real(source, n).astype(dtype)
    else:
        X, source = made_up(n, source, offset, dtype), "made up"
    jobs = {
        "gpupca": partial(contenders.by_gpupca, X, k),
        "scikit-learn": partial(contenders.by_scikit_learn, X, k),
    }
    seconds, results = race(jobs, 7 if len(X) > 10_000 else 31)
    job = f"{source}, {shape(X)} {dtype}, k={k}" + (f", mean {offset}σ" if offset else "")
    report("Other fits", against_peer(job, seconds, variance_errors(results, X, k)))


def by_torchdr(X, k, size):
    from torchdr import ExactIncrementalPCA

    model = ExactIncrementalPCA(k, device="cpu")
    model.fit(list(torch.from_numpy(X).split(size)))  # in two passes
    return model.explained_variance_.numpy() * len(X) / (len(X) - 1)  # it divides by n


def by_addmm(X, k, size):
    """The usual hand-written loop: float32 sums about the origin."""
    total, products = torch.zeros(X.shape[1]), torch.zeros(X.shape[1], X.shape[1])
    for x in torch.from_numpy(X).split(size):
        total += x.sum(0)
        products.addmm_(x.T, x)
    scatter = products - torch.outer(total, total) / len(X)
    return torch.linalg.eigh(scatter / (len(X) - 1))[0].flip(0)[:k].numpy()


def by_moments(X, k, size):
    moments = gpupca.Moments("cpu")
    for start in range(0, len(X), size):
        moments.update(X[start : start + size])
    return ours(k).fit_moments(moments).explained_variance_


def by_layer(X, k, size):
    layer = PCALayer(X.shape[1], k)
    for x in torch.from_numpy(X).split(size):
        layer.update(x)
    return layer.to_pca().explained_variance_


@pytest.mark.parametrize("size", [4096, 256, 32])
@pytest.mark.parametrize(("name", "k"), [("glosses", 64), ("tokens", 128)])
def test_streaming(race, report, name, k, size):
    X = datasets.real(name, 250_000)
    own = {
        "`partial_fit`": lambda: in_batches(ours(k), X, size),
        "`Moments`": partial(by_moments, X, k, size),
        "`PCALayer`": partial(by_layer, X, k, size),
    }
    peers = {"TorchDR": partial(by_torchdr, X, k, size), "`addmm_`": partial(by_addmm, X, k, size)}
    seconds, results = race(own | peers | {"fit": partial(contenders.by_gpupca, X, k)}, 5)
    errors, first = variance_errors(results, X, k), seconds["`partial_fit`"]
    assert max(errors[way] for way in own) < 1e-5
    row = {"rows": name, "batch": f"{size:,}"}
    slower = {way: f"{seconds[way] / seconds['fit']:.2f}×" for way in own}
    report("Streaming: time over one fit's", row | {"one fit, s": f"{seconds['fit']:.3f}"} | slower)
    row["error"] = f"{errors['`partial_fit`']:.0e}"
    for peer in peers:
        row |= {peer: f"{seconds[peer] / first:.2f}", f"{peer}'s error": f"{errors[peer]:.0e}"}
    report("Streaming: `partial_fit`'s speed over a peer's", row)


@pytest.mark.parametrize(("name", "k"), [("glosses", 64), ("tokens", 128)])
def test_one_row(race, report, name, k):
    X = datasets.real(name)
    pca, rows = ours(k).fit(X), np.split(X[:2000], 2000)
    calls = {
        "`transform`": pca.transform,
        "`quantize`": pca.quantize,
        "`Codec.encode`": gpupca.Codec.fit(X, 48, device="cpu", clusters=None).encode,
        "scikit-learn's `transform`": sk.PCA(k).fit(X).transform,
    }
    seconds, results = race({way: lambda f=f: list(map(f, rows)) for way, f in calls.items()}, 9)
    np.testing.assert_allclose(
        np.vstack(results["`transform`"]), pca.transform(X[:2000]), atol=1e-5
    )
    times = {way: f"{time / len(rows) * 1e6:.0f}" for way, time in seconds.items()}
    ratio = seconds["scikit-learn's `transform`"] / seconds["`transform`"]
    report("One row, µs", {"rows": f"{name}, to {k}", **times, "ratio": f"{ratio:.2f}"})


@pytest.mark.parametrize(("name", "n", "k"), REAL)
def test_transform(race, report, name, n, k):
    X = datasets.real(name, n)
    models = {"gpupca": ours(k).fit(X), "scikit-learn": sk.PCA(k).fit(X)}
    jobs = {library: partial(model.transform, X) for library, model in models.items()}
    seconds, results = race(jobs, 9, output_bytes=len(X) * k * 4)
    errors = {}
    for library, model in models.items():
        expected = (X[:5000].astype(np.float64) - model.mean_) @ model.components_.T
        errors[library] = np.abs((results[library][:5000] - expected) / expected.std(axis=0)).max()
    report("Transform", against_peer(f"{name}, {shape(X)} to {k}", seconds, errors))


@pytest.mark.parametrize(
    ("name", "n"),
    [
        *(("glosses", None), ("glosses", 500_000), ("tokens", None), ("tokens", 250_000)),
        *(("Gaussian", 99_999), ("Gaussian", 100_000), ("Gaussian", 1_000_000)),
    ],
)
def test_covariance_error(report, name, n):
    if name == "Gaussian":
        X = np.random.default_rng(0).standard_normal((n, 768), np.float32)
    else:
        X = datasets.real(name, n)
    expected, row = reference.covariance(X), {"rows": f"{name}, {shape(X)}"}
    for kernel, label in (("auto", "compiled"), ("numpy", "NumPy")):
        error = reference.error(with_kernel(kernel, gpupca.covariance)(X), expected)
        assert error <= reference.LIMITS["auto"]
        row[label] = f"{error:.1e}"
    report("Error of the covariance", row | {"1/√n": f"{len(X) ** -0.5:.1e}"})


def test_start_up(race, report):
    def command(*words):
        return partial(subprocess.run, words, check=True, capture_output=True)

    jobs = {
        "`gpupca --help`": command(Path(sys.executable).with_name("gpupca"), "--help"),
        "`import numpy, typer`": command(sys.executable, "-c", "import numpy, typer"),
    }
    seconds, _ = race(jobs, 15)
    report("Start-up, seconds", {name: f"{time:.3f}" for name, time in seconds.items()})


MEMORY_PROGRAM = """
import sys, numpy, scipy.linalg, gpupca.model.estimator
def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1000
n, dtype = int(sys.argv[1]), sys.argv[2]
X, out = numpy.empty((n, 1024), dtype), numpy.ones((n, 128), "f4")
X.reshape(-1, 1000, 1024)[:] = numpy.random.default_rng(0).normal(3, 1, (1000, 1024))
before = megabytes("VmRSS:")
gpupca.PCA(128, device="cpu").fit(X).transform(X, out=out)
print(round(megabytes("VmHWM:") - before))
"""


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_memory(report, dtype):
    row = {"dtype": dtype}
    for n in (100_000, 1_000_000):
        command = [sys.executable, "-c", MEMORY_PROGRAM, str(n), dtype]
        row[f"{n:,} rows"] = int(subprocess.check_output(command))
    report("Peak MB beyond input and output, fit and transform of 1,024 columns", row)


@pytest.mark.parametrize(("d", "k"), [(768, 2), (3072, 10)])
def test_a_few_components_of_a_few_rows(race, report, d, k):
    """scikit-learn's default is randomised here. Wide rows are tokens side by side."""
    X = datasets.real("tokens")[1000:][: 3000 * d // 768].reshape(3000, d)
    jobs = {
        "gpupca": partial(contenders.by_gpupca, X, k),
        "scikit-learn": lambda: sk.PCA(k, random_state=0).fit(X).explained_variance_,
    }
    seconds, results = race(jobs, 15)
    job = f"tokens, {shape(X)}, k={k}, against the default"
    report("Other fits", against_peer(job, seconds, variance_errors(results, X, k)))
