"""Fits from files, against the quickest load by any library plus a fit in memory."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sklearn.decomposition as sk
from pyarrow import feather

import gpupca
from benchmarks import datasets
from tests.support import loopback
from tests.support.server import serving

ROWS, K = 470_000, 64


def table_of(X):
    return pa.table({"embedding": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])})


def write_shards(X, path):
    path.mkdir()
    for number, part in enumerate(np.array_split(X, 20)):
        pq.write_table(table_of(part), path / f"{number}.parquet")


def write_lists(X, path):
    """As Hugging Face's data sets are: plain lists, in small row groups."""
    table = table_of(X).cast(pa.schema({"embedding": pa.list_(pa.float32())}))
    pq.write_table(table, path, row_group_size=1000)


def write_hdf5(X, path):
    with h5py.File(path, "w") as file:
        file["rows"] = X


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["rows"][:]


def by_row_group(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    groups = [(file, g) for file in files for g in range(pq.read_metadata(file).num_row_groups)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda at: pq.ParquetFile(at[0]).read_row_group(at[1]), groups))


PARQUET = {"Polars": pl.read_parquet, "pyarrow": by_row_group}
FILES = {
    "default.parquet": (lambda X, path: pq.write_table(table_of(X), path), PARQUET),
    "zstd.parquet": (
        lambda X, path: pq.write_table(table_of(X), path, compression="zstd"),
        PARQUET,
    ),
    "polars.parquet": (lambda X, path: pl.DataFrame({"embedding": X}).write_parquet(path), PARQUET),
    "lists.parquet": (write_lists, PARQUET),
    "twenty": (write_shards, PARQUET),
    "rows.arrow": (
        lambda X, path: feather.write_feather(table_of(X), path, "uncompressed"),
        {
            "Polars": lambda path: pl.read_ipc(path.read_bytes()),
            "pyarrow": lambda path: feather.read_table(path),
        },
    ),
    "rows.h5": (write_hdf5, {"h5py": read_hdf5}),
    "rows.npy": (lambda X, path: np.save(path, X), {"NumPy": np.load}),
}


@pytest.mark.parametrize("name", FILES)
def test_fit_from_a_file(race, report, tmp_path, name):
    X, path, (write, loaders) = datasets.real("glosses", ROWS), tmp_path / name, FILES[name]
    write(X, path)
    jobs = {
        "file": lambda: gpupca.PCA(K, device="cpu").fit(gpupca.open(path)),
        "memory": lambda: gpupca.PCA(K, device="cpu").fit(X),
        "scikit-learn": lambda: sk.PCA(K).fit(X),
    }
    loads = {library: lambda load=load: load(path) is None for library, load in loaders.items()}
    seconds, results = race(jobs | loads, 5, X.nbytes, best=True)
    found, expected = (results[fit].explained_variance_ for fit in ("file", "memory"))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    quickest = min(loaders, key=seconds.get)
    row = {"file": name, "seconds": f"{seconds['file']:.2f}"}
    row |= {"quickest load": f"{seconds[quickest]:.2f}, {quickest}"}
    for fit, label in (
        ("memory", "over that plus our fit"),
        ("scikit-learn", "plus scikit-learn's"),
    ):
        row[label] = f"{seconds['file'] / (seconds[quickest] + seconds[fit]):.2f}×"
    report(f"Fit of {ROWS:,} glosses from a cached file; best of 5", row)
    shutil.rmtree(tmp_path)


def test_fit_from_s3(race, report, tmp_path, monkeypatch):
    """The server is a small one of the tests', which shares the cores and adds 30 ms a request."""
    X = datasets.real("glosses", 650_000)
    (tmp_path / "bucket").mkdir()
    write_shards(X, folder := tmp_path / "bucket/rows")
    size = sum(file.stat().st_size for file in folder.iterdir())

    def fit(place):
        return gpupca.PCA(K, device="cpu").fit(gpupca.open(place))

    with serving(tmp_path, 0.03) as server:
        for name, value in (loopback.ENVIRONMENT | {"AWS_ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})
        seconds, _ = race({"s3": lambda: fit("s3://bucket/rows"), "disk": lambda: fit(folder)}, 3)
    row = {"GB": f"{size / 1e9:.2f}", **{f"from {k}, s": f"{v:.2f}" for k, v in seconds.items()}}
    report("Fit of twenty Parquet shards", row | {"fetched": f"{server.sent / 4 / size:.2f}×"})
    shutil.rmtree(tmp_path)


MEMORY_PROGRAM = """
import sys, gpupca
from gpupca.backends.cpu import threads
threads.available = lambda *_: int(sys.argv[1])
gpupca.PCA(64, device="cpu").fit(gpupca.open("."))
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1000)
"""


def test_memory_of_a_fit(report, tmp_path):
    """Ten links to one file. The threads are forced, so they may be more than the cores."""
    table = table_of(datasets.real("tokens", 325_521))
    pq.write_table(table, tmp_path / "0.parquet", row_group_size=20_000, use_dictionary=False)
    for number in range(1, 10):
        os.link(tmp_path / "0.parquet", tmp_path / f"{number}.parquet")
    row = {}
    for count in ("2", "16"):
        command = [sys.executable, "-c", MEMORY_PROGRAM, count]
        row[f"{count} threads"] = int(subprocess.check_output(command, cwd=tmp_path))
    report("Peak MB of a fit of 10 GB of Parquet", row)
    shutil.rmtree(tmp_path)
