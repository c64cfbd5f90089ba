"""Tiny runs of benchmarks/: each passes on gpupca's answers, and fails if those are 0.1% off."""

import importlib
import inspect

import numpy as np
import pytest
import scipy.sparse

import gpupca
from benchmarks import datasets
from gpupca.bench.rows import made_up

pytestmark = pytest.mark.slow

CASES = {
    "test_cpu.test_headline": {},
    "test_cpu.test_other_fits": {"source": 20, "n": 900, "k": 4, "dtype": "uint8", "offset": 0},
    "test_cpu.test_a_few_components_of_wide_rows": {},
    "test_cpu.test_streaming": {"batch": 256},
    "test_cpu.test_transform": {},
    "test_cpu.test_one_row_at_a_time": {},
    "test_cpu.test_covariance_error": {"name": "glosses", "n": None},
    "test_wide.test_solve": {"spectrum": "1/j", "d": 100, "k": 5},
    "test_wide.test_sparse_fit": {"words": 100, "moments": False},
    "test_files.test_fit_from_a_file": {"name": "twenty shards"},
}


def race(jobs, *_, **__):
    return dict.fromkeys(jobs, 1.0), {name: job() for name, job in jobs.items()}


def spoil(patch):
    variances, transform = gpupca.PCA.explained_variance_, gpupca.PCA.transform
    covariance = gpupca.covariance
    patch(gpupca.PCA, "explained_variance_", property(lambda pca: 1.001 * variances.__get__(pca)))
    patch(gpupca.PCA, "transform", lambda pca, X: 1.001 * transform(pca, X))
    patch(gpupca, "covariance", lambda X: 1.001 * covariance(X))


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_answer_fails(case, monkeypatch, tmp_path):
    module, name = case.split(".")
    module, rows = importlib.import_module(f"benchmarks.{module}"), []
    benchmark = getattr(module, name)
    monkeypatch.setattr(datasets, "real", lambda _, n=None: made_up(min(n or 1600, 1600), 70))
    sparse = scipy.sparse.csr_array(made_up(400, 100, dtype=np.float64).clip(0.3) - 0.3)
    monkeypatch.setattr(datasets, "tf_idf", lambda _: sparse)

    def run(folder):
        folder.mkdir()
        fixtures = {"race": race, "report": lambda _, row: rows.append(row), "tmp_path": folder}
        wanted = inspect.signature(benchmark).parameters
        benchmark(**{name: fixtures[name] for name in fixtures if name in wanted}, **CASES[case])

    run(tmp_path / "right")
    assert rows
    spoil(monkeypatch.setattr)
    with pytest.raises(AssertionError):
        run(tmp_path / "wrong")
