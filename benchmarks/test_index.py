"""The index against the quickest peers, on real embeddings."""

import functools
import itertools
import time

import numpy as np
import pyarrow.compute as pc
import pytest
from threadpoolctl import threadpool_limits

import gpupca
from benchmarks.headwords import headwords
from benchmarks.test_compression import by_faiss, nearest_by_product, recall, split, unit

EVERY_CLUSTER = 1 << 14
TIMED_QUERIES = 500


def timed(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


@functools.cache
def ours(name, size, metric="cosine"):
    """And the seconds until its first search has been answered."""

    def build():
        index = gpupca.Index.fit(rows, size, metric, device="cpu")
        index.search(rows[0])
        return index

    rows = split(name)[1]
    gpupca.Index.fit(rows[:100], 8, clusters=2)  # for its imports
    return timed(build)


@functools.cache
def short_queries():
    return headwords(), nearest_by_product(headwords(), split("glosses")[1])


def one_at_a_time(race, searches, queries):
    """Milliseconds a query, on one thread."""
    jobs = {
        name: lambda search=search: [search(query) for query in queries[:TIMED_QUERIES]]
        for name, search in searches.items()
    }
    with threadpool_limits(1):
        return {name: 1e3 * s / TIMED_QUERIES for name, s in race(jobs, 5)[0].items()}


@pytest.mark.parametrize(
    ("name", "size", "metric", "floor"),
    [
        ("glosses", 48, "cosine", 81),
        ("glosses", 48, "ip", 81),
        ("glosses", 96, "cosine", 91),
        ("tokens", 48, "cosine", 64),
    ],
)
def test_recall(report, name, size, metric, floor):
    (queries, rows, truth), (index, _) = split(name), ours(name, size, metric)
    flat = gpupca.Index.fit(rows, size, metric, device="cpu", clusters=None)
    kinds = {"held out": (queries, truth, 1)}
    kinds |= {"headwords": (*short_queries(), 1.5)} if name == "glosses" else {}
    for kind, (asked, true, most_lost) in kinds.items():
        row = {"data": name, "bytes": size, "metric": metric, "queries": kind}
        row["all probed"] = recall(index.search(asked, probes=EVERY_CLUSTER)[1], true)
        row["default"] = recall(index.search(asked)[1], true)
        row["no clusters"] = recall(flat.search(asked)[1], true)
        report("Recall@10 of an Index, in %", row)
        assert row["default"] >= row["all probed"] - most_lost
        assert row["default"] >= floor or kind == "headwords"


def test_recall_of_opq(report):
    """It takes minutes to train."""
    queries, rows, truth = split("glosses")
    index = by_faiss("OPQ48,PQ48np", rows)
    decoded = unit(index.sa_decode(index.sa_encode(rows)))
    found = index.search(queries, 10)[1], nearest_by_product(queries, decoded)
    row = {"bytes": 48, "OPQ": max(recall(hits, truth) for hits in found)}
    report("Recall@10 of flat OPQ on the glosses, by the better of two ways to score", row)
    assert row["OPQ"] > 75


def components(count):
    """Uncentred ones, with which both peers find the most for their bytes."""
    rows = split("glosses")[1]
    axes = np.ascontiguousarray(np.linalg.eigh(rows.T @ rows)[1][:, ::-1][:, :count])
    return axes, unit(rows @ axes)


def by_turbovec(size):
    from turbovec import TurboQuantIndex

    axes, rows = components(192)
    index = TurboQuantIndex(dim=192, bit_width=size // 24)
    index.add(rows)
    return lambda queries, _=None: index.search(np.atleast_2d(queries @ axes), k=10)[1]


def by_rabitqlib(size):
    from rabitqlib import IvfIndex

    width, bits = {48: (192, 2), 96: (256, 3)}[size]
    axes, rows = components(width)
    index = IvfIndex(width, 2048, nbits=bits, metric="ip", seed=0)
    index.add(rows)
    return lambda queries, probes: index.search(np.atleast_2d(queries @ axes), 10, probes)[0]


@pytest.mark.parametrize("size", [48, 96])
@pytest.mark.parametrize("peer", ["rabitqlib", "turbovec"])
def test_speed_at_the_peers_recall(race, report, peer, size):
    """rabitqlib probes the fewest lists that lose a point; gpupca the fewest that match it."""
    (queries, _, truth), (index, our_build) = split("glosses"), ours("glosses", size)
    theirs, build = timed(lambda: {"rabitqlib": by_rabitqlib, "turbovec": by_turbovec}[peer](size))

    def fewest(search, wanted):
        counts = np.geomspace(8, 2048, 33).astype(int).tolist()
        return next(n for n in counts if recall(search(queries, n), truth) >= wanted)

    def mine(asked, probes):
        return index.search(asked, probes=probes)[1]

    lists = fewest(theirs, recall(theirs(queries, 2048), truth) - 1)
    probes = fewest(mine, wanted := recall(theirs(queries, lists), truth))
    assert wanted > {48: 75, 96: 85}[size]
    searches = {"matched": lambda q: mine(q, probes), peer: lambda q: theirs(q, lists)}
    ms = one_at_a_time(race, searches, queries)
    row = {"peer": peer, "bytes": size, "recall@10, %": wanted, "peer's ms": f"{ms[peer]:.3f}"}
    row["our query over its"] = f"{ms['matched'] / ms[peer]:.2f}×"
    row |= {"peer's build, s": f"{build:.1f}", "our build over its": f"{our_build / build:.2f}×"}
    report("Search of the glosses, at the peer's recall", row)


def test_the_second_tier(race, report, tmp_path):
    (queries, truth), plain = short_queries(), ours("glosses", 48)[0]
    gpupca.Index(plain.codec, refine="int8").add(split("glosses")[1]).save(tmp_path / "index")
    indexes = {"refined": gpupca.load(tmp_path / "index"), "plain": plain}
    ms = one_at_a_time(race, {name: index.search for name, index in indexes.items()}, queries)
    row = {"recall@10, %": recall(indexes["refined"].search(queries)[1], truth)}
    row |= {"ms": f"{ms['refined']:.3f}", "over without": f"{ms['refined'] / ms['plain']:.2f}×"}
    report("Headwords at 48 bytes, with refine=int8", row)
    assert row["recall@10, %"] >= 96


def with_columns(codec, rows):
    numbers = np.arange(len(rows))
    columns = {"year": 2000 + numbers % 20, "title": [f"title {n}" for n in numbers]}
    return gpupca.Index(codec).add(rows, [f"doc{n}" for n in numbers], columns=columns)


def test_filters_and_columns(race, report):
    queries, rows, _ = split("glosses")
    index = with_columns(ours("glosses", 48)[0].codec, rows)
    where = pc.field("year") >= 2010
    searches = {
        "plain": index.search,
        "half the rows match": functools.partial(index.search, where=where),
        "with the hits' columns": functools.partial(index.search, columns=True),
    }
    ms = one_at_a_time(race, searches, queries)
    for name in searches:
        row = {
            "search": name,
            "ms": f"{ms[name]:.3f}",
            "over plain": f"{ms[name] / ms['plain']:.2f}×",
        }
        report("One query of the glosses, at 48 bytes", row)
    _, ids, table = index.search(queries, where=where, columns=True)
    assert table["id"].to_pylist() == ids.ravel().tolist()
    matching = np.flatnonzero(np.arange(len(rows)) % 20 >= 10)
    found = np.strings.lstrip(ids.astype(str), "doc").astype(int)
    assert recall(found, matching[nearest_by_product(queries, rows[matching])]) > 81


def test_a_small_change_to_a_large_index(race, report, tmp_path):
    """Of 64 of the glosses' columns, repeated. The store's work does not depend on their values."""
    rows, numbers = split("glosses")[1][:100_000, :64], itertools.count()
    codec, jobs, loads = gpupca.Codec.fit(rows, 48, clusters=None), {}, {}

    def change(index, folder):
        ids = [f"new{next(numbers)}" for _ in range(10)]
        index.add(rows[:10], ids, columns={"year": [1999] * 10, "title": ids}).save(folder)

    for count in (2_000_000, 200_000):
        folder = tmp_path / str(count)
        with_columns(codec, np.tile(rows, (count // len(rows), 1))).save(folder)
        index, loads[count] = timed(functools.partial(gpupca.load, folder))
        jobs[count] = functools.partial(change, index, folder)
    seconds, _ = race({str(count): job for count, job in jobs.items()}, 15)
    for count, job in jobs.items():
        row = {"rows": f"{count:,}", "load, s": f"{loads[count]:.2f}"}
        row["add 10 and save, ms"] = f"{1e3 * seconds[str(count)]:.1f}"
        report("Text ids and two kept columns, at 48 bytes", row)
        assert len(gpupca.load(job.args[1])) == len(job.args[0]) > count
