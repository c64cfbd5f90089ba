"""Fits from files, against the quickest load by any library plus a fit in memory."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sklearn.decomposition as sk

import gpupca
from benchmarks import datasets
from benchmarks.judging import LIMIT
from gpupca.bench.rows import true_variances, variance_error

ROWS, K = 235_000, 64


def table_of(X):
    return pa.table({"embedding": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])})


def write_shards(X, path):
    path.mkdir()
    for number, part in enumerate(np.array_split(X, 20)):
        pq.write_table(table_of(part), path / f"{number}.parquet")


def by_row_group(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    groups = [(file, g) for file in files for g in range(pq.read_metadata(file).num_row_groups)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda at: pq.ParquetFile(at[0]).read_row_group(at[1]), groups))


PARQUET = {"Polars": pl.read_parquet, "pyarrow": by_row_group}
FILES = {
    "rows.parquet": (lambda X, path: pq.write_table(table_of(X), path), PARQUET),
    "twenty shards": (write_shards, PARQUET),
    "rows.npy": (lambda X, path: np.save(path, X), {"NumPy": np.load}),
}


@pytest.mark.parametrize("name", FILES)
def test_fit_from_a_file(race, report, tmp_path, name):
    X, path, (write, loaders) = datasets.real("glosses", ROWS), tmp_path / name, FILES[name]
    write(X, path)
    jobs = {
        "file": lambda: gpupca.PCA(K, device="cpu").fit(gpupca.open(path)),
        "scikit-learn": lambda: sk.PCA(K).fit(X),
    }
    loads = {library: lambda load=load: load(path) is None for library, load in loaders.items()}
    seconds, results = race(jobs | loads, 5, X.nbytes)
    assert variance_error(results["file"].explained_variance_, true_variances(X, K)) <= LIMIT
    quickest = min(loaders, key=seconds.get)
    theirs = seconds[quickest] + seconds["scikit-learn"]
    row = {"file": name, "seconds": f"{seconds['file']:.2f}", "quickest loader": quickest}
    row |= {"its seconds": f"{seconds[quickest]:.2f}", "ratio": f"{theirs / seconds['file']:.2f}"}
    report("From files", row)
    shutil.rmtree(tmp_path)


MEMORY_PROGRAM = """
import sys, gpupca
from gpupca.backends.cpu import threads
threads.available = lambda *_: int(sys.argv[1])
variances = gpupca.PCA(64, device="cpu", ddof=0).fit(gpupca.open(".")).explained_variance_
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1000, *variances)
"""


def test_memory_of_a_fit(report, tmp_path):
    """Five copies of one file. The threads are forced, so they may be more than the cores."""
    X = datasets.real("tokens", 325_521)
    pq.write_table(table_of(X), tmp_path / "0.parquet", row_group_size=20_000, use_dictionary=False)
    for number in range(1, 5):
        shutil.copy(tmp_path / "0.parquet", tmp_path / f"{number}.parquet")
    truth = true_variances(X, K) * (1 - 1 / len(X))
    for count in ("2", "16"):
        command = [sys.executable, "-c", MEMORY_PROGRAM, count]
        peak, *variances = map(float, subprocess.check_output(command, cwd=tmp_path).split())
        assert variance_error(np.array(variances), truth) <= LIMIT
        job = f"the whole process of a fit of 5 GB of Parquet, on {count} threads"
        report("Memory", {"job": job, "peak MB": round(peak)})
    shutil.rmtree(tmp_path)
