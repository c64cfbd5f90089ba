"""The codec against faiss, on real embeddings."""

import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import faiss
import numpy as np
import pytest

import gpupca
from benchmarks import datasets
from gpupca.bench.rows import made_up

SETS = {
    "glosses": datasets.glosses,
    "token table": lambda: datasets.token_table("distilbert/distilgpt2"),
}


def unit(X):
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def top(scores, k):
    places = np.argpartition(-scores, k, axis=1)[:, :k]
    return np.take_along_axis(places, np.argsort(-np.take_along_axis(scores, places, 1)), 1)


@functools.cache
def split(name):
    X = np.random.default_rng(0).permutation(unit(np.load(SETS[name]())))
    return X[:1000], X[1000:], top(X[:1000] @ X[1000:].T, 10)


def recall(found, truth):
    hits = (found[:, :, None] == truth[:, None]).any(axis=2)
    return f"{100 * hits[:, :10].mean():.1f} ({100 * hits.sum() / truth.size:.1f})"


@pytest.mark.parametrize("size", [32, 48, 64, 96, 128, 192])
@pytest.mark.parametrize("name", SETS)
def test_recall(race, report, name, size):
    queries, rows, truth = split(name)
    codec = gpupca.Codec.fit(rows, size, device="cpu")
    pca = gpupca.PCA(len(codec._design.bits), device="cpu").fit(rows)
    seconds, results = race(
        {
            "fit": lambda: gpupca.Codec.fit(rows, size, device="cpu"),
            "encode": lambda: codec.encode(rows),
            "project": lambda: pca.transform(rows),
        },
        output_bytes=rows.nbytes,
    )
    row = {"data": name, "bytes": size}
    row["gpupca"] = recall(codec.search(queries, results["encode"], 100)[1], truth)
    # "np" leaves out PQ's polysemous training, which is slow and does not change its recall.
    for label, factory in {"PCAR,SQ4": f"PCAR{2 * size},SQ4", "PQ": f"PQ{size}np"}.items():
        index, start = faiss.index_factory(rows.shape[1], factory), time.perf_counter()
        index.train(rows)
        seconds[label] = time.perf_counter() - start
        decoded = unit(index.sa_decode(index.sa_encode(rows)))  # scored as the codec is
        row[label] = recall(top(queries @ decoded.T, 100), truth)
    row["fit, s"] = f"{seconds['fit']:.2f}"
    row["PQ's training over it"] = f"{seconds['PQ'] / seconds['fit']:.0f}×"
    row["encode over project"] = f"{seconds['encode'] / seconds['project']:.1f}×"
    report("Recall@10 in % (after re-ranking the top 100)", row)


@pytest.mark.parametrize("gigabytes", [1, 10])
def test_compress_memory(report, tmp_path, gigabytes):
    shards = tmp_path / "shards"
    shards.mkdir()
    np.save(shards / "0.npy", made_up(651_042, 768, 1, np.float16))  # 1 GB
    for index in range(1, gigabytes):
        os.link(shards / "0.npy", shards / f"{index}.npy")
    # From a small process, since a child's peak starts at its parent's.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [Path(sys.executable).with_name("gpupca"), "compress", shards, "-o", tmp_path / "out"]
    start = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *command]).split()[-1])
    row = {"input": f"{gigabytes} GB", "seconds": f"{time.perf_counter() - start:.0f}"}
    report("`gpupca compress` of 768 float16 columns to 96 bytes", row | {"peak MB": peak // 1000})
    shutil.rmtree(tmp_path)
