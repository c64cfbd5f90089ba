"""The index against the quickest peers, on real embeddings."""

import functools
import os
import subprocess
import sys
import time

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from threadpoolctl import threadpool_limits

import gpupca
from benchmarks.test_compression import nearest_by_product, recall, split, unit

PROBES = 8, 16, 32, 64, 128, 256, 512


def timed(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


@functools.cache
def ours(name, size):
    return timed(lambda: gpupca.Index.fit(split(name)[1], size, device="cpu"))


@functools.cache
def by_faiss(factory):
    def build():
        index = faiss.index_factory(rows.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
        index.train(rows)
        index.add(rows)
        return index

    rows = split("glosses")[1]
    return timed(build)


def by_turbovec(size):
    """Of 192 uncentred components, which is its best. It adds four bytes a row."""
    from turbovec import TurboQuantIndex

    rows = split("glosses")[1]
    axes = np.ascontiguousarray(np.linalg.eigh(rows.T @ rows)[1][:, ::-1][:, :192])
    index = TurboQuantIndex(dim=192, bit_width=size // 24)
    index.add(unit(rows @ axes))
    return lambda queries: index.search(queries @ axes, k=10)[1]


@pytest.mark.parametrize("size", [32, 48, 96])
@pytest.mark.parametrize("name", ["glosses", "tokens"])
def test_recall_with_clusters(report, name, size):
    (queries, rows, truth), (index, seconds) = split(name), ours(name, size)
    flat = gpupca.Codec.fit(rows, size, device="cpu", clusters=None)
    row = {"data": name, "bytes": size, "clusters": index.codec.clusters}
    row["all probed"] = recall(index.search(queries, probes=1 << 14)[1], truth)[0]
    row["default probes"] = recall(index.search(queries)[1], truth)[0]
    row["no clusters"] = recall(flat.search(queries, flat.encode(rows))[1], truth)[0]
    report("Recall@10 of an Index, in %", row | {"build, s": f"{seconds:.1f}"})


@pytest.mark.parametrize("size", [32, 48, 96])
def test_recall_of_opq(report, size):
    (queries, rows, truth), (index, _) = split("glosses"), by_faiss(f"OPQ{size},PQ{size}np")
    decoded = unit(index.sa_decode(index.sa_encode(rows)))
    found = index.search(queries, 10)[1], nearest_by_product(queries, decoded)
    row = {"bytes": size, "OPQ": max(recall(hits, truth)[0] for hits in found)}
    report("Recall@10 of flat OPQ on the glosses, by the better of two ways to score", row)


@pytest.mark.parametrize(
    ("peer", "size"),
    [("turbovec", 48), ("turbovec", 96), ("RR,IVF1024,RaBitQfs", 48), ("OPQ48,IVF1024,PQ48np", 48)],
)
def test_speed_at_the_peers_recall(race, report, peer, size):
    """faiss probes the fewest lists that lose under a point; gpupca the fewest that match it."""
    (queries, _, truth), (index, our_build) = split("glosses"), ours("glosses", size)

    def recall_of(search):
        return recall(search(queries), truth)[0]

    if peer == "turbovec":
        theirs, build = timed(lambda: by_turbovec(size))
    else:
        other, build = by_faiss(peer)
        lists, theirs = faiss.extract_index_ivf(other), lambda asked: other.search(asked, 10)[1]
        lists.nprobe = 1024
        best = recall_of(theirs)
        for lists.nprobe in PROBES:
            if recall_of(theirs) > best - 1:
                break
    for probes in np.geomspace(8, 2048, 33).astype(int).tolist():
        if recall_of(lambda asked, n=probes: index.search(asked, probes=n)[1]) >= recall_of(theirs):
            break
    searches = {
        "gpupca, matched": lambda asked: index.search(asked, probes=probes)[1],
        "gpupca, default": lambda asked: index.search(asked)[1],
        peer: theirs,
    }
    singly = {
        name: lambda search=search: [search(query[None]) for query in queries[:1000]]
        for name, search in searches.items()
    }
    with threadpool_limits(1):
        one = race(singly, 5)[0]
    together = {
        name: min(timed(lambda f=f: f(queries[:1000]))[1] for _ in range(7))
        for name, f in searches.items()
    }
    for name, search in searches.items():
        row = {"index": name, "bytes": size, "recall@10, %": recall_of(search)}
        row["one query, ms"], row["1,000 queries, ms"] = (
            f"{one[name]:.3f}",
            f"{1e3 * together[name]:.0f}",
        )
        report(
            "Search of the glosses",
            row | {"build, s": f"{build if name == peer else our_build:.1f}"},
        )


def test_ten_times_the_rows(race, report, tmp_path):
    (queries, rows, _), (small, small_build) = split("glosses"), ours("glosses", 48)
    random = np.random.default_rng(0)
    for copy in range(10):
        np.save(
            tmp_path / f"{copy}.npy", rows + 0.01 * random.standard_normal(rows.shape, np.float32)
        )
    build = "gpupca.Index.fit(gpupca.open('*.npy'), 48, device='cpu').save('index')"
    row = {}
    # An empty index first, so that imports and the centroids' first copy are not counted.
    load = "gpupca.Index(gpupca.load('index/codec.safetensors'))", "index = gpupca.load('index')"
    for name, (before, job) in {"build": ("", build), "load": load}.items():
        program = (
            f"import gpupca, time; gpupca.Index, gpupca.open; {before}\n"
            "status = lambda n: int(open('/proc/self/status').read().split(n)[1].split()[1])\n"
            f"first, start = status('RssAnon'), time.perf_counter(); {job}\n"
            "print(time.perf_counter() - start, status('VmHWM'), status('RssAnon') - first)"
        )
        seconds, peak, held = map(
            float, subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split()
        )
        row |= {f"{name}, s": f"{seconds:.2f}", f"{name}: peak MB": f"{peak / 1e3:.0f}"}
        if name == "build":
            row["build over the glosses'"] = f"{seconds / small_build:.1f}×"
    row["held over the codes"] = (
        f"{1024 * held / os.path.getsize(tmp_path / 'index/codes.npy'):.2f}×"
    )
    indexes = {"large": gpupca.load(tmp_path / "index"), "small": small}
    seconds, _ = race(
        {n: lambda i=i: [i.search(q) for q in queries[:500]] for n, i in indexes.items()}
    )
    row["a query over the glosses'"] = f"{seconds['large'] / seconds['small']:.1f}×"
    report("Ten times the glosses, with noise, at 48 bytes", row)


def test_rerank_by_file(race, report, tmp_path):
    (queries, rows, _), (index, _) = split("glosses"), ours("glosses", 48)
    np.save(tmp_path / "rows.npy", rows)
    table = pa.table({"embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])})
    pq.write_table(table, tmp_path / "rows.parquet")
    jobs = {
        (name, count): functools.partial(
            index.search, queries[:count], rerank=gpupca.open(tmp_path / name)
        )
        for name in ("rows.npy", "rows.parquet")
        for count in (1, 1000)
    }
    for key, seconds in race({str(key): job for key, job in jobs.items()}, 3)[0].items():
        report("Search with re-ranking", {"file, queries": key, "ms": f"{1e3 * seconds:.1f}"})
