"""The choice of solver, as docs/method.md tabulates it."""

import logging

import numpy as np
import pytest
import scipy.sparse

from gpupca import PCA, inputs
from gpupca.backends.cpu.backend import CpuBackend
from gpupca.solve.options import Options
from gpupca.solve.plan import Job, plan_for
from gpupca.solve.run import plan_of_rows


def names(plan):
    return " ".join(type(solver).__name__ for solver in plan.of_rows + plan.of_sums)


def stand_in(kind, n, d):
    if kind == "sparse":
        return scipy.sparse.csr_array((n, d))
    if kind == "dask":
        return pytest.importorskip("dask.array").zeros((n, d))
    return np.broadcast_to(0.0, (n, d))


@pytest.mark.parametrize(
    ("kind", "n", "d", "k", "keeps", "expected"),
    [
        ("sparse", 50_000, 4000, 50, False, "Lanczos Dense"),
        ("sparse", 50_000, 20_000, 50, True, "Lanczos Dense"),
        ("sparse", 50_000, 20_000, 50, False, "FromRows"),
        ("sparse", 50_000, 20_000, 0.9, False, "Dense"),
        ("sparse", 50_000, 33_000, 50, True, "FromRows"),
        ("sparse", 5000, 33_000, 50, True, "FromRows"),
        ("sparse", 500, 33_000, 50, True, "Gram"),
        ("dense", 50_000, 384, 2, True, "Dense"),
        ("dense", 50_000, 768, 6, True, "Lanczos Dense"),
        ("dense", 50_000, 768, 7, True, "Dense"),
        ("dense", 50_000, 8000, 50, False, "Lanczos Dense"),
        ("dense", 5000, 60_000, 50, True, "Gram"),
        ("dense", 40_000, 60_000, 50, True, "FromRows"),
        ("dask", 20, 5000, 5, True, "Lanczos Dense"),
        ("dask", 20, 60_000, 5, True, "Gram"),
    ],
)
def test_on_a_machine_of_24_gb(monkeypatch, kind, n, d, k, keeps, expected):
    monkeypatch.setattr(CpuBackend, "memory", lambda _: 24e9)
    rows = inputs.as_input(stand_in(kind, n, d))
    assert names(plan_of_rows(rows, "cpu", Options(k), "auto", keeps)) == expected


@pytest.mark.parametrize(
    ("job", "k", "expected"),
    [
        (Job(None, 2048, is_gpu=True), 8, "Dense"),
        (Job(None, 2049, is_gpu=True), 8, "Lanczos Dense"),
        (Job(3000, 3072, can_reread=True, copy_bytes=37e6), 10, "FromRows Lanczos Dense"),
        (Job(3000, 3072, can_reread=True, copy_bytes=37e6), 100, "Lanczos Dense"),
        (Job(30_000, 3072, can_reread=True, copy_bytes=370e6), 10, "Lanczos Dense"),
    ],
)
def test_jobs(job, k, expected):
    assert names(plan_for(job, Options(k))) == expected


def test_fit_reports_its_plan(caplog):
    with caplog.at_level(logging.INFO, "gpupca"):
        PCA(1).fit(np.eye(3))
    assert caplog.messages == ["solving 3 columns by the dense solver on the covariance"]


@pytest.mark.parametrize(("n", "k", "first"), [(60, None, "Gram"), (60, 6, "FromRows Gram")])
def test_few_rows_are_spared_a_large_eigensolve(n, k, first):
    assert names(plan_for(Job(n, 3000, can_reread=True, copy_bytes=1), Options(k))).startswith(
        first
    )
