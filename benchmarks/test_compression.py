"""The codec against faiss, on real embeddings."""

import functools
import shutil
import subprocess
import sys

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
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
    """In %."""
    return round(100 * float((found[:, :, None] == truth[:, None]).any(axis=2).mean()), 1)


def by_faiss(factory, rows, trained=None):
    index = faiss.index_factory(rows.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
    index.train(rows[:trained])
    index.add(rows)
    return index


def test_speed_of_the_codec(race, report):
    rows = split("glosses")[1]
    codec = gpupca.Codec.fit(rows, 96, device="cpu", clusters=None)
    pca = gpupca.PCA(k := len(codec._layout.bits), device="cpu", precision="fast").fit(rows)
    jobs = {
        "codec": lambda: gpupca.Codec.fit(rows, 96, device="cpu", clusters=None),
        "pca": lambda: gpupca.PCA(k, device="cpu", precision="fast").fit(rows),
        "encode": lambda: codec.encode(rows),
        "transform": lambda: pca.transform(rows),
    }
    seconds, results = race(jobs, 3, output_bytes=4 * k * len(rows))
    row = {"`Codec.fit` over `PCA.fit`": f"{seconds['codec'] / seconds['pca']:.2f}×"}
    row["`encode` over `transform`"] = f"{seconds['encode'] / seconds['transform']:.2f}×"
    report("A codec without clusters, on the glosses at 96 bytes", row)
    decoded = results["codec"].decode(results["encode"][:1000])
    assert np.vecdot(decoded, rows[:1000]).mean() > 0.95


def test_what_vector_stores_take(report):
    queries, rows, truth = split("glosses")

    def measured(store):
        return recall(nearest_by_product(*(np.float32(store(X)) for X in (queries, rows))), truth)

    pca, whole = gpupca.PCA(192, center=False).fit(rows), gpupca.PCA().fit(rows)
    row = {"int8, 192 bytes": measured(functools.partial(pca.quantize, normalize=True))}
    row["float32 of as many"] = measured(lambda X: unit(pca.transform(X)))
    row["bits, 48 bytes"] = measured(
        lambda X: 2.0 * np.unpackbits(whole.quantize(X, "bits"), 1) - 1
    )
    row["raw signs"] = measured(np.sign)
    report("Recall@10 in % of plain vectors, on the glosses", row)
    assert row["int8, 192 bytes"] > row["float32 of as many"] - 1
    assert row["bits, 48 bytes"] > row["raw signs"] - 1


def test_a_scan_of_every_code(race, report):
    queries, rows, truth = split("glosses")
    searches = {
        "`Index`, no clusters": gpupca.Index.fit(rows, 96, device="cpu", clusters=None).search,
        "faiss's `PQ192x4fs`": by_faiss("PQ192x4fs", rows, 10_000).search,
    }
    jobs = {name: functools.partial(search, queries, 10) for name, search in searches.items()}
    seconds, results = race(jobs, 3)
    for name, (_, found) in results.items():
        row = {
            "index": name,
            "seconds": f"{seconds[name]:.2f}",
            "recall@10, %": recall(found, truth),
        }
        report("2,000 queries of the glosses, at 96 bytes", row)
        assert row["recall@10, %"] > (89 if "Index" in name else 75)


def test_memory_of_the_commands(report, tmp_path):
    """On 4 GB of Parquet: files of ids, text and 768 float32 columns."""
    (tmp_path / "corpus").mkdir()
    X = repeated(datasets.real("tokens"), 325_521)
    vectors = pa.FixedSizeListArray.from_arrays(X.ravel(), 768)
    for part in range(4):
        ids = part * len(X) + np.arange(len(X))
        table = pa.table(
            {"id": ids, "text": [f"token {id} " * 10 for id in ids], "embedding": vectors}
        )
        path = tmp_path / f"corpus/{part}.parquet"
        pq.write_table(table, path, use_dictionary=False, compression="none")
    np.save(tmp_path / "q.npy", X[:1000])
    gpupca.PCA(128).fit(X[:50_000]).save(tmp_path / "model")
    # From a small process, since a child's peak starts at its parent's.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    for line in [
        "compress corpus --bytes 96 --keep id --clusters none -o week1",
        "search week1 --queries q.npy --rerank corpus -o hits.parquet",
        "transform model corpus --keep id,text -o reduced.parquet",
        "evaluate corpus/0.parquet --bytes 96 --clusters none",  # its blocks are the fullest
    ]:
        command = [sys.executable, "-c", measure, sys.executable, "-m", "gpupca", *line.split()]
        peak = int(subprocess.check_output(command, cwd=tmp_path).split()[-1])
        report("Commands on 4 GB", {"command": f"`{line}`", "peak MB": peak // 1000})
    best = pq.read_table(tmp_path / "hits.parquet").filter(pc.field("rank") == 1)
    np.testing.assert_allclose(best["score"], 1, atol=1e-5)  # each query is among the rows
    assert pq.read_metadata(tmp_path / "reduced.parquet").num_rows == 4 * len(X)
    shutil.rmtree(tmp_path)
