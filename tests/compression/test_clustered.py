"""Codes of residuals from centroids, and codecs fitted on awkward rows."""

import pickle

import numpy as np
import pytest
import torch

import gpupca
from gpupca import Codec, Index
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.compression import kmeans
from gpupca.native import kernels
from tests.compression.test_codec import METRICS, unit
from tests.compression.test_search import assert_nearest, recall
from tests.support.reference import clumped, correlated
from tests.support.simulator.machine import state


def costs(queries, rows, metric):
    lengths = np.linalg.norm(rows, axis=1)
    return (metric == "l2") * lengths**2 / 2 - queries @ rows.T / (
        lengths if metric == "cosine" else 1
    )


def error(codec, rows):
    return np.linalg.norm(codec.decode(codec.encode(rows)) - rows)


@pytest.mark.parametrize("metric", METRICS)
def test_clusters_lower_the_error_in_the_same_bytes(backend, rng, metric, tmp_path):
    X = clumped(rng, 700, 32)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    codec = Codec.fit((backend.put(part) for part in np.split(X, 4)), 8, metric, clusters=40)
    codes = backend.get(codec.encode(backend.put(X)))
    assert (codec.clusters, codes.shape) == (40, (700, 8))
    assert error(codec, X) < 0.8 * error(Codec.fit(X, 8, metric), X)
    rows = codec.decode(codes)
    assert_nearest(codec.search(X[:9] + 0.1, backend.put(codes), 5), X[:9] + 0.1, rows, metric, 5)
    codec.save(tmp_path / "codec")
    for again in (gpupca.load(tmp_path / "codec"), pickle.loads(pickle.dumps(codec))):
        np.testing.assert_array_equal(again.encode(X), codec.encode(X))


@pytest.mark.parametrize("kernel", kernels.available())
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("size", "clusters"), [(4, 3), (9, 300), (13, 16), (40, 37)])
def test_clustered_scan_against_its_model(rng, monkeypatch, kernel, metric, size, clusters):
    monkeypatch.setenv("GPUPCA_KERNEL", kernel)
    X, allowed = clumped(rng, 1203, 40) + 3, rng.random(1203) < 0.5
    codec, queries = Codec.fit(X, size, metric, clusters=clusters), X[:19] + 0.3
    codes = codec.encode(X)
    codes[7], codes[8] = 0, 255  # the ends of every table, and a centroid that there is not
    rows = codec.decode(codes)
    assert_nearest(codec.search(queries, codes, 7), queries, rows, metric, 7)
    found = codec.search(queries[:1], codes, 50, allowed=allowed)
    assert_nearest(found, queries[:1], rows, metric, 50, allowed=allowed)
    twice = np.tile(codes[:50], (4, 1))
    for dtype in (np.float32, np.float64):
        order = codec.search(queries[:1].astype(dtype), twice, 200)[1][0]
        assert all((np.diff(order[order % 50 == row]) > 0).all() for row in range(50))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_rows_on_a_card_are_clustered_there(card, rng, monkeypatch, as_tensor):
    monkeypatch.delenv("GPUPCA_DEVICE")
    X, used, labels = np.float32(clumped(rng, 700, 32)), [], kmeans._labels
    monkeypatch.setattr(kmeans, "_labels", lambda *a: used.append(a[0].name) or labels(*a))
    rows = card.put_tensor(torch.from_numpy(X)) if as_tensor else card.put(X)
    for device in ("auto", "cpu"):
        Index.fit(rows, 8, clusters=40, device=device)
    assert used == ["cuda:0"] * 9 + ["cpu"] * 9


def test_each_backend_finds_the_cpus_clusters(backend, rng, monkeypatch):
    """On whole numbers, in several blocks, with narrowed stages and with clusters that are lost."""
    monkeypatch.setattr(kmeans, "STAGES", ((2, 4, 2), (2, None, 1)))
    monkeypatch.setattr(kmeans.kernels, "costs_at_once", lambda _: 8 * 24 * 150)
    X = np.float32(rng.integers(-8, 9, (30, 12))[rng.integers(0, 30, 500)])
    components, chosen = np.eye(12)[::-1], dispatch.for_fitting("auto", None, 0)
    found, expected = (kmeans._lloyd(own, X, 24, components) for own in (chosen, CPU))
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    np.testing.assert_array_equal(found[1], expected[1])


def test_trying_only_neighbouring_clusters_costs_little(rng, monkeypatch):
    X = np.float32(clumped(rng, 3000, 12))
    whole = kmeans.fit(X, 100, np.eye(12), CPU)
    monkeypatch.setattr(kmeans, "NEIGHBOURS", 16)
    assert kmeans.fit(X, 100, np.eye(12), CPU).lengths.mean() < 1.01 * whole.lengths.mean()


def test_a_card_without_room_leaves_clustering_to_the_cpu(simulated, rng):
    X = np.float32(clumped(rng, 700, 32))
    state.limit = X.nbytes // 2
    with pytest.warns(RuntimeWarning, match="no room for k-means"):
        found = kmeans.fit(X, 9, np.eye(32), simulated.gpu)
    np.testing.assert_array_equal(found.labels, kmeans.fit(X, 9, np.eye(32), CPU).labels)


def test_auto_keeps_clusters_only_where_they_find_more(rng):
    assert Codec.fit(clumped(rng, 6000, 48), 12, clusters="auto").clusters
    assert not Codec.fit(rng.standard_normal((6000, 16)), 12, "l2", clusters="auto").clusters
    assert not Codec.fit(clumped(rng, 600, 48), 12, clusters="auto").clusters


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["clumped", "gaussian"])
def test_the_default_probes_lose_under_a_point(rng, metric, kind):
    X = clumped(rng, 9000, 32) if kind == "clumped" else rng.standard_normal((9000, 32))
    queries, rows = X[:2000], X[2000:]
    index = Index.fit(rows, 16, metric, clusters=128)
    truth = np.argpartition(costs(queries, rows, metric), 10)[:, :10]
    whole = recall(index.search(queries, probes=128)[1], truth)
    assert recall(index.search(queries)[1], truth) > whole - 0.01
    fewest = recall(index.search(queries, probes=1)[1], truth)
    if not kernels.is_compiled():  # NumPy scans every cluster
        assert fewest == whole
    elif kind == "gaussian":
        assert fewest < whole - 0.1


@pytest.mark.parametrize("metric", METRICS)
def test_queries_between_the_clusters_probe_further(rng, metric):
    """Each is the mean of six rows."""
    X = rng.standard_normal((60, 32))[rng.integers(60, size=5000)] + rng.normal(0, 1, (5000, 32))
    X, queries = unit(X), unit(X[:3600].reshape(600, 6, 32).sum(axis=1))
    index = Index.fit(X, 16, metric, clusters=128)
    truth = np.argpartition(costs(queries, X, metric), 10)[:, :10]
    whole, default, few = (
        recall(index.search(queries, probes=n)[1], truth) for n in (128, None, 8)
    )
    assert default > whole - 0.015
    assert few < whole - 0.03 or not kernels.is_compiled()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("offset", [0, 300])
def test_clusters_are_probed_in_their_exact_order(rng, metric, offset):
    """Far from 0, and in two groups far apart, where the rough ranking cannot tell them apart."""
    X = clumped(rng, 600, 19) + offset * np.repeat([[1], [2]], 300, axis=0)
    index = Index.fit(X, 12, metric, clusters=70)
    layout, codes = index.codec._layout, index.codec.encode(X)
    centroids = layout.origin + layout.centroid_steps * layout.centroid_scales[:, None]
    ranks = costs(
        X[::30], centroids * layout.centroid_stretches[:, None], metric.replace("cosine", "ip")
    )
    ranks[:, np.bincount(codes[:, 0] % 128, minlength=70) == 0] = np.inf
    probed = codes[index.search(X[::30], 1, probes=1)[1][:, 0], 0] % 128
    if kernels.is_compiled():
        np.testing.assert_allclose(ranks[np.arange(20), probed], ranks.min(axis=1), 1e-9)


def test_inner_products_of_unit_rows_find_as_much_as_cosines(backend, rng):
    X = unit(
        rng.standard_normal((40, 64))[rng.integers(40, size=3500)] + rng.normal(0, 0.8, (3500, 64))
    )
    truth = np.argpartition(-X[:500] @ X[500:].T, 10)[:, :10]

    cosine, ip = (Index.fit(X[500:], 16, metric, clusters=64) for metric in ("cosine", "ip"))
    assert recall(ip.search(X[:500])[1], truth) > recall(cosine.search(X[:500])[1], truth) - 0.015
    mixed = X[:300] * np.tile([1, 0.9, 1.5], 100)[:, None]  # later rows keep their own lengths
    codes = backend.get(ip.codec.encode(backend.put(mixed)))
    decoded = backend.get(ip.codec.decode(backend.put(codes)))
    lengths = np.linalg.norm(decoded, axis=1).reshape(100, 3)
    np.testing.assert_allclose(lengths.mean(axis=0), [1, 0.9, 1.5], 0.03)
    np.testing.assert_allclose(lengths[:, 0], 1, 1e-5)
    for queries in (X[:9], X[:1]):
        assert_nearest(ip.codec.search(queries, codes, 150), queries, decoded, "ip", 150)


def test_impossible_clusters_are_refused(rng):
    X = rng.standard_normal((50, 8))
    for size, clusters, message in [
        (8, 51, "more than the 50 rows"),
        (8, 1, "from 2 to 16,384"),
        (8, True, "from 2"),
        (8, "many", "'auto'"),
        (3, 4, "at least 4 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            Codec.fit(X, size, clusters=clusters)


@pytest.mark.parametrize("metric", METRICS)
def test_rows_that_are_all_centroids(metric):
    X = np.tile(np.eye(8) + 1, (10, 1))
    codec = Codec.fit(X, 8, metric, clusters=20)
    assert codec.search(X[:8], codec.encode(X), 1)[1].ravel().tolist() == list(range(8))


@pytest.mark.parametrize("clusters", [None, 16])
@pytest.mark.parametrize("metric", ["ip", "l2"])
@pytest.mark.parametrize(("count", "size"), [(1, 1e3), (1, 1e12), (20, 1e6)])
def test_wild_rows_do_not_spoil_the_others(rng, metric, clusters, count, size):
    X = correlated(rng, 3000, 32)
    spoilt = np.r_[X, size * rng.standard_normal((count, 32))]
    found, clean = (Codec.fit(rows, 16, metric, clusters=clusters) for rows in (spoilt, X))
    assert error(found, X) < 1.1 * error(clean, X)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("size", [12, 32, 64])
@pytest.mark.parametrize("first", ["one", "copies", "two", "twenty", "a topic"])
def test_a_codec_fitted_on_few_rows_serves_later_ones(rng, metric, size, first):
    """Nearly as well as one that was fitted on them all, which here is a random rotation."""
    X = unit(rng.standard_normal((600, 128)))
    topic = unit(rng.standard_normal((12, 3)) @ X[:3])
    few = {"one": X[:1], "copies": X[[0] * 5], "two": X[:2], "twenty": X[:20], "a topic": topic}
    index = Index.fit(few[first], size, metric).add(X)
    assert error(index.codec, X) < 1.5 * error(Codec.fit(X, size, metric), X)


@pytest.mark.parametrize("metric", METRICS)
def test_originals_in_another_order_are_refused(rng, metric):
    X = correlated(rng, 400, 16, np.float32)
    codec = Codec.fit(X, 8, metric)
    codec.search(X[:20], codec.encode(X), rerank=X.astype(np.float16))
    with pytest.raises(ValueError, match="in the same order"):
        codec.search(X[:20], codec.encode(X), rerank=np.roll(X, 200, axis=0))


def test_evaluate_gives_what_an_index_serves(rng, monkeypatch):
    monkeypatch.setattr(
        "gpupca.compression.calibration.MOST_LOSSES", (0.3, 0.3)
    )  # so that probes matter
    queries, rows = np.split(unit(rng.standard_normal((2100, 24))), [100])
    [found] = gpupca.evaluate(rows, 12, queries=queries, clusters=64).results
    index, truth = Index.fit(rows, 12, clusters=64), np.argsort(-queries @ rows.T)[:, :10]
    assert found.recall == pytest.approx(recall(index.search(queries)[1], truth))
    reranked = recall(index.search(queries, rerank=rows)[1], truth)
    assert found.reranked_recall == pytest.approx(reranked)
    whole = recall(index.search(queries, probes=64)[1], truth)
    assert found.recall < whole - 0.03 or not kernels.is_compiled()
