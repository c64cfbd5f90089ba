"""The compiled scan, masks, re-ranking, and rows of uneven length."""

from functools import partial

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

import gpupca
from gpupca import Codec
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import FLOAT64
from gpupca.compression import search
from gpupca.compression.kernels import portable, segment
from gpupca.native import kernels
from tests.compression.test_codec import METRICS, exact_scores, ranked
from tests.support.files import write
from tests.support.reference import correlated


@pytest.fixture
def X(rng):
    return correlated(rng, 1203, 40, np.float32, offset=1)


def assert_nearest(found, queries, rows, metric, k, rtol=2e-5, allowed=None):
    everything = exact_scores(queries, rows, metric)
    if allowed is not None:
        everything[:, ~allowed] = np.inf if metric == "l2" else -np.inf
    best = np.take_along_axis(everything, ranked(everything, metric)[:, :k], 1)
    # An inner product near 0 is a difference of terms the size of the largest.
    atol = 0 if metric == "l2" else 5e-7 * np.abs(best).max()
    np.testing.assert_allclose(found[0], best, rtol, atol)
    np.testing.assert_allclose(np.take_along_axis(everything, found[1], 1), best, rtol, atol)
    assert all(len(set(row)) == k for row in found[1].tolist())


def recall(found, truth):
    return (found[:, :, None] == truth[:, None]).any(axis=2).mean()


@pytest.mark.parametrize("kernel", kernels.available())
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("size", [4, 5, 13, 17, 27, 40])
def test_scan_against_its_model(X, rng, monkeypatch, kernel, metric, size):
    monkeypatch.setenv("GPUPCA_KERNEL", kernel)
    monkeypatch.setattr(segment, "WINDOW_BYTES", 9000)
    codec, queries, allowed = Codec.fit(X, size, metric), X[:19] + 1, rng.random(len(X)) < 0.5
    codes = codec.encode(X)
    codes[7], codes[8], allowed[100:300] = 0, 255, False  # the ends of every table
    rows = codec.decode(codes)
    assert_nearest(codec.search(queries, codes, 7), queries, rows, metric, 7)
    found = codec.search(queries[:1], codes, 50, allowed=allowed)
    assert_nearest(found, queries[:1], rows, metric, 50, allowed=allowed)
    assert_nearest(codec.search(queries, codes[9:12], 7), queries, rows[9:12], metric, 3)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scan_gives_numpys_results(X, monkeypatch, metric, dtype):
    codec, queries = Codec.fit(X, 20, metric), (X[:30] + 0.5).astype(dtype)
    codes = np.asfortranarray(codec.encode(X))
    scores, rows = codec.search(queries, codes)
    monkeypatch.setenv("GPUPCA_KERNEL", "numpy")
    expected = codec.search(queries, codes)
    np.testing.assert_array_equal(rows, expected[1])
    np.testing.assert_allclose(scores, expected[0], 1e-5 if dtype == np.float32 else 1e-12)
    assert scores.dtype == dtype


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("size", "by_tables"), [(10, True), (32, False)])
def test_many_queries_of_an_index_without_clusters(X, rng, monkeypatch, metric, size, by_tables):
    """Windows end in the middle of blocks, and codes of many bits go to BLAS instead."""
    monkeypatch.setattr(segment, "WINDOW_BYTES", 1010)
    scans, scan = [], segment.scan
    monkeypatch.setattr(segment, "scan", lambda *given: scans.append(1) or scan(*given))
    codec, allowed = Codec.fit(X, size, metric), rng.random(len(X)) < 0.7
    index = gpupca.Index(codec).add(X[:1000]).add(X[1000:])
    queries, rows = X[: search.MANY_QUERIES] + 1, codec.decode(codec.encode(X))
    found = index.search(queries, 20, allowed=np.flatnonzero(allowed))
    assert_nearest(found, queries, rows, metric, 20, allowed=allowed)
    assert_nearest(codec.search(queries, codec.encode(X), 20), queries, rows, metric, 20)
    assert bool(scans) == (by_tables and kernels.is_compiled())


def test_equal_scores_go_to_the_earlier_rows(backend, X, monkeypatch):
    monkeypatch.setattr(segment, "WINDOW_BYTES", 9000)
    codec = Codec.fit(X, 20)
    codes = np.tile(codec.encode(X[:50]), (40, 1))
    assert codec.search(X[3:4], codes, 5)[1].tolist() == [[3, 53, 103, 153, 203]]


def test_float64_queries_order_rows_that_float32_cannot_tell_apart(X):
    codec = Codec.fit(X, 20, "ip")
    codes = codec.encode(X[:2])
    first, second = codec._layout.decoder(CPU, FLOAT64)(codes, np.empty((2, 40)))
    gap = (second - first) / np.linalg.norm(second - first)
    level = X[2:42] - np.outer(X[2:42] @ gap, gap)  # each is as near to one row as to the other
    for nudge, nearest in ((-1e-10, 0), (1e-10, 1)):
        assert (codec.search(level + nudge * gap, codes, 1)[1] == nearest).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("size", [1, 5, 17, 40])
def test_packing_against_its_model(X, monkeypatch, metric, size):
    codec = Codec.fit(X, size, metric)
    X[7] *= 50  # beyond the grid
    found = codec.encode(X)
    monkeypatch.setenv("GPUPCA_KERNEL", "numpy")
    np.testing.assert_array_equal(found, codec.encode(X))


def test_numpy_keeps_its_tables(X, monkeypatch):
    monkeypatch.setenv("GPUPCA_KERNEL", "numpy")
    codec = Codec.fit(X, 20)
    codes = codec.encode(X)
    expected = codec.search(X[:2], codes)
    monkeypatch.setattr(portable, "unpacker", lambda *_: 1 / 0)
    np.testing.assert_array_equal(codec.search(X[:2], codes), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_mask_and_rerank(backend, X, rng, metric):
    codec, queries = Codec.fit(X[20:], 16, metric), X[:20]
    rows, allowed = X[20:], rng.random(len(X) - 20) < 0.3
    codes = backend.put(codec.encode(rows))
    found = codec.search(queries, codes, 5, allowed=backend.put(allowed))
    assert_nearest(found, queries, backend.get(codec.decode(codes)), metric, 5, allowed=allowed)
    found = codec.search(queries, codes, 5, allowed=allowed, rerank=rows)
    assert_nearest(found, queries, rows, metric, 5, 1e-6, allowed)
    for count in (0, 2):
        few = codec.search(queries, codes, allowed=np.arange(len(rows)) < count, rerank=rows)[1]
        assert np.sort(few).tolist() == [list(range(count))] * 20


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".parquet", ".h5", ".safetensors", ".csv"])
@pytest.mark.filterwarnings("ignore:.*left out")
def test_codes_and_originals_in_files(X, tmp_path, suffix):
    codec = Codec.fit(X, 16)
    codes = codec.encode(X)
    for index, rows in enumerate(np.split(np.arange(len(X)), [500, 501])):
        write(tmp_path / f"rows{index}{suffix}", X[rows])
        np.save(tmp_path / f"codes{index}.npy", codes[rows])
    found = codec.search(
        X[:9], gpupca.open(tmp_path / "codes*"), rerank=gpupca.open(tmp_path / "rows*")
    )
    assert_nearest(found, X[:9], X, "cosine", 10, 1e-6)


def test_rerank_reads_only_what_it_needs(X, tmp_path, monkeypatch):
    codec, groups = Codec.fit(X, 16), []
    codes, allowed = codec.encode(X), np.arange(len(X)) // 100 == 7
    write(tmp_path / "rows.parquet", X)
    pq.write_table(pq.read_table(tmp_path / "rows.parquet"), tmp_path / "rows.parquet", 100)
    originals, batches = (
        gpupca.open(tmp_path / "rows.parquet", "embedding"),
        pq.ParquetFile.iter_batches,
    )
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *given: groups.append(given[2]) or batches(*given)
    )
    expected = codec.search(X[:9], codes, allowed=allowed, rerank=originals)
    assert groups == [[7]]
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        for rows in (file.create_dataset("rows", data=X), torch.from_numpy(X)):
            found = codec.search(X[:9], codes, allowed=allowed, rerank=rows)
            np.testing.assert_array_equal(found, expected)


def test_bad_masks_and_originals_are_refused(X):
    codec = Codec.fit(X, 16)
    codes = codec.encode(X)
    for options, message in [
        ({"allowed": np.arange(len(X))}, "True or False for each of the 1,203"),
        ({"allowed": [True]}, "True or False"),
        ({"rerank": X[1:]}, "1,202 rows, but there are 1,203 codes"),
        ({"rerank": X[:, 1:]}, "39 features"),
        ({"rerank": iter([X])}, "whose rows can be picked"),
        ({"rerank": X * (np.arange(len(X)) != 1)[:, None]}, "row 1 of rerank"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            codec.search(X[:2], codes, **options)


@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_rows_of_uneven_length(backend, rng, metric, monkeypatch):
    X = correlated(rng, 4050, 64, np.float32, offset=1)
    X *= rng.lognormal(0, 1, (len(X), 1)).astype(np.float32)
    queries, rows = X[:50], X[50:]
    truth = ranked(exact_scores(queries, rows, metric), metric)[:, :10]

    def measured():
        codec = Codec.fit(rows, 64, metric)
        return recall(codec.search(queries, codec.encode(rows))[1], truth)

    with_length = measured()
    monkeypatch.setattr("gpupca.compression.layouts.MIN_GAIN_BYTES", 99)
    assert with_length >= 0.97 > measured()


@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_a_stored_length_is_right_at_any_size(backend, X, metric):
    codec = Codec.fit(X - X.mean(axis=0), 40, metric)
    rows = (X[:60] - X.mean(axis=0)) * np.r_[0, np.geomspace(0.03, 100, 59)][:, None]
    errors = np.linalg.norm(codec.decode(codec.encode(rows)) - rows, axis=1)
    assert errors[0] < 0.01
    assert (errors[1:] < 0.03 * np.linalg.norm(rows[1:], axis=1)).all()


def test_l2_keeps_its_order_in_clusters_far_apart(backend, rng):
    X = rng.standard_normal((3000, 64)) + 1000 * rng.standard_normal((3, 64)).repeat(1000, 0)
    X = X.astype(np.float32)
    codec = Codec.fit(X, 64, "l2")
    codes = codec.encode(X)
    found, decoded = codec.search(X[::60], codes)[1], codec.decode(codes)
    distances = exact_scores(X[::60], decoded, "l2")
    tenth = np.sort(distances)[:, 9:10]
    assert (np.take_along_axis(distances, found, 1) <= tenth * 1.001).all()


def test_queries_and_originals_are_picked_by_name(X, tmp_path):
    frame = pd.DataFrame(X, columns=[f"c{at}" for at in range(X.shape[1])])
    (turned := frame[frame.columns[::-1]]).to_parquet(tmp_path / "rows.parquet")
    turned[:9].to_parquet(tmp_path / "queries.parquet")
    rows, queries = (gpupca.open(tmp_path / f"{name}.parquet") for name in ("rows", "queries"))
    index = gpupca.Index.fit(frame, 16)
    for find in (index.search, partial(index.codec.search, codes=index.codec.encode(X))):
        assert_nearest(find(queries, rerank=rows), X[:9], X, "cosine", 10, 1e-6)
        for asked, originals in ((turned[:9], None), (frame[:9], turned)):
            with pytest.raises(ValueError, match="feature names should match"):
                find(asked, rerank=originals)
