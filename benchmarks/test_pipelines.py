"""What the PyTorch and Dask fronts cost."""

import dask.array as da
import dask_ml.decomposition
import distributed
import numpy as np
import pytest
import torch

import gpupca
from benchmarks import datasets
from gpupca.backends import dispatch
from gpupca.backends.torch.backend import TorchBackend
from gpupca.bench.rows import made_up, true_variances
from gpupca.torch import PCALayer
from tests.support import reference

TABLE = "Pipelines"


def row(job, against, seconds, note=""):
    mine, other = seconds.values()
    return {
        "job": job,
        "seconds": f"{mine:.4f}",
        "against": against,
        "time over its": f"{mine / other:.2f}×",
        "errors": note,
    }


@pytest.mark.parametrize("offset", [1, 100])
def test_forward(race, report, offset):
    x = torch.from_numpy(made_up(4096, 768, offset))
    layer, linear = PCALayer(768, 128).fit([x]), torch.nn.Linear(768, 128)

    def repeat(module):
        with torch.no_grad():
            for _ in range(50):
                module(x)

    seconds, _ = race({"layer": lambda: repeat(layer), "linear": lambda: repeat(linear)}, 9)
    report(
        TABLE, row(f"50 × `forward`, 4,096 × 768 to 128, mean {offset}σ", "`nn.Linear`", seconds)
    )


def test_dask(race, report):
    X, k = made_up(1_000_000, 384, 1), 64
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        chunks = client.scatter(np.split(X, 20))
        array = da.concatenate(
            [da.from_delayed(c, (50_000, 384), X.dtype) for c in chunks]
        ).persist()
        seconds, results = race(
            {
                "gpupca": lambda: gpupca.PCA(k).fit(array),
                "dask-ml": lambda: dask_ml.decomposition.PCA(k, svd_solver="full").fit(array),
            },
            3,
        )
    truth = true_variances(X, k)
    errors = [
        f"{np.abs(fit.explained_variance_ / truth - 1).max():.0e}" for fit in results.values()
    ]
    report(
        TABLE,
        row("Dask fit, 1,000,000 × 384", "dask-ml's exact `PCA`", seconds, " and ".join(errors)),
    )


def test_a_step_that_gathers(race, report):
    x = torch.from_numpy(made_up(4096, 768, 1))
    own, by_hand = (PCALayer(768, 128, solve_every=every).fit([x]) for every in (10**6, None))
    jobs = {
        "own": lambda: [own(x) is None for _ in range(20)],
        "by hand": lambda: [by_hand(x) is by_hand.update(x) for _ in range(20)],
    }
    report(
        TABLE,
        row("20 steps that gather, 4,096 × 768", "`forward`, then `update`", race(jobs, 9)[0]),
    )


def test_pytorchs_backend(race, report, monkeypatch):
    x = torch.from_numpy(datasets.real("tokens", 200_000))
    backend = TorchBackend(x.device)
    monkeypatch.setattr(dispatch, "for_fitting", lambda *_: backend)
    seconds, results = race(
        {
            own: lambda own=own: gpupca.Moments(precision=own).update(x)
            for own in ("auto", "double")
        },
        2,
    )
    found = f"{reference.error(*(moments.covariance() for moments in results.values())):.0e}"
    job = "PyTorch's backend on the CPU, 200,000 × 768 tokens"
    report(TABLE, row(job, "its float64 products", seconds, found))
