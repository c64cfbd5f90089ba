"""The codec against faiss, on real embeddings."""

import functools
import os
import shutil
import subprocess
import sys

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gpupca
from benchmarks import datasets
from gpupca.bench.rows import repeated

SETS = {
    "glosses": datasets.glosses,
    "tokens": lambda: datasets.token_table("distilbert/distilgpt2"),
}


def unit(X):
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def top(scores, k):
    return torch.from_numpy(scores).topk(k).indices.numpy()


def nearest_by_product(queries, rows):
    return np.concatenate([top(part @ rows.T, 10) for part in np.array_split(queries, 8)])


@functools.cache
def split(name):
    X = np.random.default_rng(0).permutation(unit(np.load(SETS[name]())))
    queries, rows = np.split(X, [2000])
    return queries, rows, nearest_by_product(queries, rows)


def recall(found, truth):
    """In %: of the top 10, and after re-ranking all that were found."""
    hits = (found[:, :, None] == truth[:, None]).any(axis=2)
    return round(100 * hits[:, :10].mean(), 1), round(100 * hits.sum() / truth.size, 1)


@pytest.mark.parametrize("size", [32, 48, 96])
@pytest.mark.parametrize("name", SETS)
def test_recall(report, name, size):
    queries, rows, truth = split(name)
    codec = gpupca.Codec.fit(rows, size, device="cpu", clusters=None)
    row = {"data": name, "bytes": size}
    found = codec.search(queries, codec.encode(rows), 100)[1]
    row["gpupca"], row["gpupca, re-ranked"] = recall(found, truth)
    # "np" leaves out PQ's polysemous training, which is slow and does not change its recall.
    for label, factory in {"PCAR,SQ4": f"PCAR{2 * size},SQ4", "PQ": f"PQ{size}np"}.items():
        index = faiss.index_factory(rows.shape[1], factory)
        index.train(rows)
        decoded = unit(index.sa_decode(index.sa_encode(rows)))  # scored as the codec is
        row[label] = recall(nearest_by_product(queries, decoded), truth)[0]
    report("Recall@10 in %", row)


@pytest.mark.parametrize("size", [48, 96])
@pytest.mark.parametrize("name", SETS)
def test_speed_of_the_codec(race, report, name, size):
    rows = datasets.real(name, 250_000)
    codec = gpupca.Codec.fit(rows, size, device="cpu", clusters=None)
    pca = gpupca.PCA(k := len(codec._layout.bits), device="cpu").fit(rows)
    seconds, _ = race(
        {
            "codec": lambda: gpupca.Codec.fit(rows, size, device="cpu", clusters=None),
            "pca": lambda: gpupca.PCA(k, device="cpu").fit(rows),
            "encode": lambda: codec.encode(rows),
            "transform": lambda: pca.transform(rows),
        },
        output_bytes=4 * k * len(rows),
    )
    row = {"data": name, "bytes": size}
    row["`Codec.fit` over `PCA.fit`"] = f"{seconds['codec'] / seconds['pca']:.2f}×"
    row["`encode` over `transform`"] = f"{seconds['encode'] / seconds['transform']:.2f}×"
    report("The codec's time, on 250,000 rows", row)


def test_what_vector_stores_take(report):
    queries, rows, truth = split("glosses")

    def measured(store):
        return recall(nearest_by_product(*(np.float32(store(X)) for X in (queries, rows))), truth)[
            0
        ]

    title = "Recall@10 in % of plain vectors, on the glosses"
    for k in (128, 192):
        pca = gpupca.PCA(k, center=False, device="cpu").fit(rows)
        row = {
            "stored": f"int8, {k} bytes",
            "gpupca": measured(functools.partial(pca.quantize, normalize=True)),
        }
        plain = measured(lambda X, pca=pca: unit(pca.transform(X)))
        report(title, row | {"against": f"float32 of as many dimensions, {plain}"})
    pca = gpupca.PCA(device="cpu").fit(rows)
    bits = measured(lambda X: 2.0 * np.unpackbits(pca.quantize(X, "bits"), 1) - 1)
    report(
        title,
        {"stored": "bits, 48 bytes", "gpupca": bits, "against": f"raw signs, {measured(np.sign)}"},
    )


def by_faiss(factory, queries, rows):
    index = faiss.index_factory(rows.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
    index.train(rows)
    index.add(rows)
    return index.sa_code_size(), index.search(queries, 100)[1], index


@pytest.mark.parametrize("factory", ["RR,RaBitQ", "RR,RaBitQ2", "RR,EDEN2"])
def test_recall_of_the_strongest(report, factory):
    """At each peer's own size, and by the better of its own search and its decoded rows."""
    queries, rows, truth = split("glosses")
    size, searched, index = by_faiss(factory, queries, rows)
    decoded = unit(index.sa_decode(index.sa_encode(rows)))
    theirs = max(recall(found, truth) for found in (searched, nearest_by_product(queries, decoded)))
    codec = gpupca.Codec.fit(rows, size, device="cpu", clusters=None)
    ours = recall(codec.search(queries, codec.encode(rows), 100)[1], truth)
    row = {"peer": factory, "bytes": size, "gpupca": ours[0], "peer's recall": theirs[0]}
    report("Recall@10 in % on the glosses, at equal bytes", row)


@pytest.mark.parametrize("metric", ["ip", "l2"])
@pytest.mark.parametrize(("sigma", "size"), [(1, 384), (1, 96), (0, 96)])
def test_uneven_lengths(report, monkeypatch, metric, sigma, size):
    queries, rows, _ = split("glosses")
    lengths = np.random.default_rng(0).lognormal(0, sigma, (len(rows) + len(queries), 1))
    queries, rows = np.split((np.r_[queries, rows] * lengths).astype(np.float32), [len(queries)])

    def nearest(stored):
        stored = stored.astype(np.float64)
        offsets = (metric == "l2") * (stored**2).sum(axis=1) / 2
        return np.concatenate([top(q @ stored.T - offsets, 10) for q in np.array_split(queries, 8)])

    def ours():
        codec = gpupca.Codec.fit(rows, size, metric, device="cpu", clusters=None)
        return recall(codec.search(queries, codec.encode(rows), 100)[1], truth)[0]

    truth = nearest(rows)
    row = {"metric": metric, "σ": sigma, "bytes": size, "gpupca": ours()}
    monkeypatch.setattr("gpupca.compression.layouts.MIN_GAIN_BYTES", 10**6)
    row["without the length"] = ours()
    if size == rows.shape[1]:
        index = by_faiss("SQ8", queries[:1], rows)[2]
        row["SQ8"] = recall(nearest(index.sa_decode(index.sa_encode(rows))), truth)[0]
    report("Recall@10 in % on the glosses, times log-normal lengths", row)


@functools.cache
def searchers():
    """Of 500,000 rows: the glosses over and over, with a little noise so that no two tie."""
    queries, glosses, _ = split("glosses")
    rows = repeated(glosses, 500_000)
    rows = unit(rows + 0.01 * np.random.default_rng(0).standard_normal(rows.shape, np.float32))
    codec = gpupca.Codec.fit(rows, 96, device="cpu", clusters=None)
    found = {"gpupca": functools.partial(codec.search, codes=codec.encode(rows))}
    found["gpupca's `Index`, no clusters"] = gpupca.Index(codec).add(rows).search
    for factory in ("Flat", "PQ192x4fs"):
        index = faiss.index_factory(rows.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
        index.train(glosses[:10_000])
        index.add(rows)
        found[factory] = index.search
    return queries, found


@pytest.mark.parametrize("count", [1, 1000])
def test_search_speed(race, report, count):
    queries, libraries = searchers()
    jobs = {name: functools.partial(f, queries[:count], k=10) for name, f in libraries.items()}
    seconds, _ = race(jobs, 21 if count == 1 else 3)
    truth = libraries["Flat"](queries[:200], k=10)[1]
    for name, time_taken in seconds.items():
        row = {"queries": f"{count:,}", "index": name, "seconds": f"{time_taken:.3f}"}
        row["over gpupca's"] = f"{time_taken / seconds['gpupca']:.2f}"
        row["recall@10, %"] = recall(libraries[name](queries[:200], k=10)[1], truth)[0]
        report("Search of 500,000 rows", row)


def test_memory_of_the_commands(report, tmp_path):
    """On 10 GB of Parquet: ten links to one file of ids, text and 768 float32 columns."""
    (tmp_path / "corpus").mkdir()
    X = repeated(datasets.real("tokens"), 325_521)
    columns = {"id": np.arange(len(X)), "text": [f"token {row} " * 10 for row in range(len(X))]}
    table = pa.table(columns | {"embedding": pa.FixedSizeListArray.from_arrays(X.ravel(), 768)})
    pq.write_table(table, tmp_path / "corpus/0.parquet", use_dictionary=False, compression="none")
    np.save(tmp_path / "q.npy", X[:1000])
    gpupca.PCA(128).fit(X[:50_000]).save(tmp_path / "model")
    for index in range(1, 10):
        os.link(tmp_path / "corpus/0.parquet", tmp_path / f"corpus/{index}.parquet")
    # From a small process, since a child's peak starts at its parent's.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    for line in [
        "compress corpus --bytes 96 --keep id --clusters none -o week1",
        "compress corpus/0.parquet --codec week1 --keep id -o week2",
        "search week1 week2 --queries q.npy --rerank corpus corpus/0.parquet -o hits.parquet",
        "transform model corpus --keep id,text -o reduced.parquet",
        "evaluate corpus/0.parquet --bytes 96 --clusters none",  # its blocks are the fullest
    ]:
        command = [sys.executable, "-c", measure, sys.executable, "-m", "gpupca", *line.split()]
        peak = int(subprocess.check_output(command, cwd=tmp_path).split()[-1])
        report("Commands on 10 GB", {"command": f"`{line}`", "peak MB": peak // 1000})
    shutil.rmtree(tmp_path)
