"""An index in memory: ids, changes, filters and threads."""

import threading
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import gpupca
from gpupca import Codec, Index
from tests.compression.test_codec import METRICS, exact_scores, ranked, unit
from tests.compression.test_search import assert_nearest
from tests.support.reference import clumped

pl = pytest.importorskip("polars")

X = clumped(np.random.default_rng(0), 900, 24)
NAMES = [f"doc {row}" for row in range(len(X))]


@pytest.fixture(scope="module", params=[None, 16], ids=["flat", "clustered"])
def codec(request):
    return Codec.fit(X, 16, clusters=request.param)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("clusters", [None, 20])
def test_every_cluster_probed_is_the_codecs_search(metric, clusters):
    index = Index.fit(X[:500], 12, metric, clusters=clusters).add(X[500:890]).add(X[890:])
    scores, rows = index.codec.search(X[:40] + 0.2, index.codec.encode(X))
    found = index.search(X[:40] + 0.2, probes=20)
    np.testing.assert_array_equal(found[1], rows)
    np.testing.assert_allclose(found[0], scores, 1e-5)
    one = index.search(X[7] + 0.2, probes=20)
    np.testing.assert_array_equal(one[1], rows[7])
    assert (one[0].shape, one[0].dtype) == ((10,), np.float32)


@pytest.mark.parametrize(
    "form",
    [
        list,
        np.array,
        pd.Series,
        pd.Index,
        pl.Series,
        pa.array,
        iter,
        lambda v: pa.chunked_array([v]),
    ],
)
@pytest.mark.parametrize(
    "ids", [NAMES, [7 * row - 50 for row in range(len(X))]], ids=["text", "int"]
)
def test_ids_in_any_collection(codec, form, ids):
    index = Index(codec).add(X, form(ids))
    assert index.search(X[5], 1)[1].tolist() == [ids[5]]
    assert set(index.search(X[5], allowed=form(ids[20:23]))[1]) == set(ids[20:23])
    assert (index.remove(form(ids[:3])), index.remove(ids[5]), len(index)) == (3, 1, len(X) - 4)


@pytest.mark.parametrize(
    ("ids", "stranger"),
    [
        (np.array([-1, 2**63 - 1, 0]), 2**64 - 1),
        (np.array([1, 2, 2**64 - 1], np.uint64), -1),
        (np.array([1, 2, 3], np.int32), 2**32 + 1),
    ],
)
def test_ids_keep_their_type(codec, tmp_path, ids, stranger):
    Index(codec).add(X[:2], ids[:2]).add(X[2], ids[2].item()).save(tmp_path / "index")
    index = gpupca.load(tmp_path / "index")
    np.testing.assert_array_equal(index.ids, ids, strict=True)
    assert (stranger in index, "1" in index, ids[2] in index) == (False, False, True)
    assert index.remove(stranger) == 0
    with pytest.raises(ValueError, match=f"'id' holds {ids.dtype}"):
        index.add(X[:1], [stranger])


def test_text_ids_that_hash_alike_stay_apart(codec, monkeypatch):
    monkeypatch.setattr("gpupca.compression.index.ids.hash", len, raising=False)
    index = Index(codec).add(X[:30], NAMES[:30])
    assert (index.remove(["doc 12", "doc 99"]), "doc 13" in index) == (1, True)


def test_a_number_is_never_given_twice(codec):
    index = Index(codec).add(X[:5], columns={"at": range(5)})
    index.remove([1, 4])
    index.compact().add(X[9], 2).add(X[5:7], columns={"at": [5, 6]})
    assert index.columns().to_pydict() == {"id": [0, 3, 2, 5, 6], "at": [0, 3, 2, 5, 6]}
    with pytest.raises(ValueError, match="give one for each"):
        index.add(X[7], 70).add(X[8])


@pytest.mark.parametrize(
    ("old", "fits", "changes"),
    [
        ([1], [2.0], [2.5]),
        ([1], [None], ["7"]),
        ([1], np.int8([3]), [True]),
        (np.float32([1]), [np.nan], [0.1]),
        ([0.5], [3], [2**53 + 1]),
        (["a"], pl.Series(["b"]), [7]),
        (pd.Categorical(["a"]), ["b"], [7]),
        ([date(2020, 1, 1)], [date(1, 1, 1)], [datetime(2020, 1, 1, 12)]),
        ([datetime(2020, 1, 1)], [datetime(2021, 1, 1)], [datetime(2020, 1, 1, tzinfo=UTC)]),
        ([[1]], [[2.0, 3.0]], [["4"]]),
        ([{"a": 1}], [{"a": 2}], [{"a": 2, "b": 3}]),
    ],
)
def test_a_kept_value_comes_back_as_it_was_given_or_is_refused(codec, tmp_path, old, fits, changes):
    index = Index(codec).add(X[:1], columns={"v": [None]}).add(X[1:2], columns={"v": old})
    index.add(X[2:3], columns={"v": fits}).save(tmp_path / "index")
    with pytest.raises(ValueError, match="kept column 'v' holds"):
        index.add(X[3:4], columns={"v": changes})
    expected = [None, *(pa.array(values)[0].as_py() for values in (old, fits))]
    np.testing.assert_equal(gpupca.load(tmp_path / "index").columns()["v"].to_pylist(), expected)


@pytest.mark.parametrize(
    "form", [torch.from_numpy, pd.DataFrame, lambda X: iter(np.split(X, 3)), np.ndarray.tolist]
)
def test_rows_in_any_form(form):
    index = Index.fit(form(X), ids=torch.arange(len(X)) + 5)
    assert (len(index), index.codec.bytes_per_vector) == (len(X), 24)
    assert index.search(X[:3], 1)[1].ravel().tolist() == [5, 6, 7]


@pytest.mark.parametrize("group_rows", [50, 8192])
def test_filters_thresholds_and_columns(codec, monkeypatch, group_rows):
    for module in ("files", "part", "snapshot"):
        monkeypatch.setattr(f"gpupca.compression.index.{module}.GROUP_ROWS", group_rows)
    years = pd.array([None if row % 9 == 0 else row % 7 for row in range(900)], "Int64")
    frame = pd.DataFrame({"year": years, "name": NAMES})
    index = Index(codec).add(X[:800], NAMES[:800], columns=frame[:800])
    where = pc.field("year") >= 4
    index.search(X[0], where=where)  # whose mask is out of date after these
    index.add(X[800:], NAMES[800:], columns=frame[800:]).remove("doc 4")
    matching = frame.name[frame.year.fillna(0) >= 4]
    for count in (3, 30):
        scores, ids, table = index.search(X[:count], where=where, columns=True)
        np.testing.assert_array_equal(ids, index.search(X[:count], allowed=matching)[1])
        assert table["id"].to_pylist() == table["name"].to_pylist() == ids.ravel().tolist()
    both = index.search(X[0], where=where, allowed=NAMES[:7])[1]
    assert sorted(both) == ["doc 5", "doc 6"]
    bar = np.median(scores)
    near_scores, near, table = index.search(X[:30], where=where, threshold=bar, columns=["name"])
    assert [own.tolist() for own in near] == [
        i[s >= bar].tolist() for s, i in zip(scores, ids, strict=True)
    ]
    assert table.to_pydict() == {"name": np.concatenate(near).tolist()}
    assert np.concatenate(near_scores).min() >= bar
    assert index.search(X[0], where=pc.field("name") == "' or 1", columns=True)[2].shape == (0, 3)


def test_a_threshold_on_distances_is_an_upper_one():
    index = Index.fit(X, 24, "l2")
    scores, ids = index.search(X[3], 20)
    assert index.search(X[3], 20, threshold=scores[4])[1].tolist() == ids[:5].tolist()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("refine", "error"), [("int8", 0.01), ("float16", 0.001)])
@pytest.mark.parametrize(("clusters", "offset", "scale"), [(None, 0, 1), (16, 5, 1e6)])
def test_the_second_tier_gives_nearly_exact_scores(metric, refine, error, clusters, offset, scale):
    rows, queries = (X + offset) * scale, (X[:20] + offset + 0.2) * scale
    index = Index.fit(rows[:700], 12, metric, refine=refine, clusters=clusters).add(rows[700:])
    wanted, stored = unit(rows) if metric == "cosine" else rows, index.vectors(range(len(X)))
    coded = index.codec.decode(index.codec.encode(rows))
    assert np.linalg.norm(stored - wanted) < error * np.linalg.norm(coded - wanted)
    scores, ids = index.search(queries, 3, probes=16)
    exact = np.take_along_axis(exact_scores(queries, rows, metric), ids, 1)
    rough = np.take_along_axis(exact_scores(queries, coded, metric), ids, 1)
    assert np.abs(scores - exact).max() < 3 * error * np.abs(rough - exact).max()
    assert (ids == ranked(exact_scores(queries, rows, metric), metric)[:, :3]).mean() > 0.9


def test_a_narrow_filter_still_finds_k(codec):
    index, far = Index(codec).add(X, NAMES), np.argsort(X @ X[0])[:12]
    for probes in (None, 1):
        found = index.search(X[0], allowed=[NAMES[row] for row in far] + ["?"], probes=probes)[1]
        assert len(set(found) & {NAMES[row] for row in far}) == 10


def test_rerank_gives_exact_scores(codec):
    index = Index(codec).add(X)
    assert_nearest(index.search(X[:9] + 0.2, 5, rerank=X), X[:9] + 0.2, X, "cosine", 5, 1e-6)
    with pytest.raises(ValueError, match="same order"):
        index.search(X[:9], rerank=X[::-1])


def test_bad_calls_change_nothing(codec):
    index = Index(codec).add(X[:50], NAMES[:50], columns={"year": np.arange(50)})
    spoilt = X[50:53].copy()
    spoilt[2, 3] = np.nan
    for call, message in [
        (lambda: index.add(X[:3, 1:], NAMES[:3]), "23 features"),
        (lambda: index.add(spoilt, NAMES[:3]), "row 2 holds NaN"),
        (lambda: index.add(X[:3], ["a", "b", "a"]), "'a' is given more than once"),
        (lambda: index.add(X[:3], NAMES[:2]), "3 rows, but 2 ids"),
        (lambda: index.add(X[:3]), "give one for each"),
        (lambda: index.add(X[:3], [1, 2, 3]), "ids are text"),
        (lambda: index.add(X[:2], ["a", None]), "one is None"),
        (lambda: index.add(X[:3], ["a", 0.5, None]), "one is 0.5"),
        (lambda: index.add(X[:3], ["a", None, 0.5]), "one is None"),
        (lambda: index.add(X[:2], [1, "a"]), "one is 'a'"),
        (lambda: index.add(X[:2], [0.5, 1.0]), "whole numbers"),
        (lambda: index.add(X[:2], NAMES[:2], columns={"yaer": [1, 2]}), "no kept column 'yaer'"),
        (lambda: index.add(X[:2], NAMES[:2], columns={"year": [1]}), "columns has 1"),
        (lambda: index.add(X[:2], NAMES[:2], columns={"year": ["a", "b"]}), "'year'"),
        (lambda: index.remove(3), "ids are text"),
        (lambda: index.remove(np.ma.array(NAMES[:2], mask=[0, 1])), "masked"),
        (lambda: index.add(X[:2], pa.array(["a", None])), "one is None"),
        (lambda: index.search(X[0], where=pc.field("yaer") > 1), "yaer"),
        (lambda: index.search(X[0], where=pc.field("year")), "true or false"),
        (lambda: index.search(X[0], columns=["yaer"]), "no kept column 'yaer'"),
        (lambda: index.search(X[0], threshold=np.nan), "threshold must be"),
        (lambda: index.vectors("doc 70"), "no id 'doc 70'"),
        (lambda: Index(codec, refine="int4"), "refine must be"),
        (lambda: index.search(spoilt), "row 2 .*NaN"),
        (lambda: index.search(X[0, 1:]), "23 features"),
        (lambda: index.search(X[0], 0), "k must be"),
        (lambda: index.search(X[0], probes=0), "probes must be"),
        (lambda: index.search(X[0], allowed=np.ones(50, bool)), "whole numbers or all text"),
        (lambda: index.columns(["doc 70"]), "no id 'doc 70'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="takes an expression"):
        index.search(X[0], where="year > 3")
    assert index.ids.tolist() == NAMES[:50]
    assert index.columns(["doc 9", "doc 2"])["year"].to_pylist() == [9, 2]


@pytest.mark.parametrize("clusters", [None, 16])
@pytest.mark.parametrize("metric", METRICS)
def test_rows_that_would_not_be_found_are_refused(rng, metric, clusters):
    scales, noise = np.geomspace(3, 0.03, 48), rng.standard_normal((1300, 48))
    index = Index.fit(noise[:1000] * scales, 16, metric, clusters=clusters)
    index.add(noise[1000:] * scales).add(noise[1000] * scales).add(noise[[1001] * 9] * scales)
    for rows in [noise[1000:] * scales[::-1], noise[0] * scales[::-1], (noise + 30) * scales][
        : 2 + (metric != "cosine")
    ]:
        with pytest.raises(ValueError, match=r"so unlike .* fit a new index"):
            index.add(rows)
    assert len(index) == 1310


def test_searches_see_all_of_a_change_or_none(codec):
    index, seen, done = Index(codec).add(X[:100], range(100)), set(), threading.Event()

    def search():
        while not done.is_set():
            found = index.search(X[0], 900, probes=16)[1]
            seen.add((len(found) % 10, len(set(found)) == len(found)))

    readers = [threading.Thread(target=search) for _ in range(3)]
    for reader in readers:
        reader.start()
    try:
        for first in range(100, 300, 10):  # ten new ids, and ten replaced
            index.add(X[first : first + 20], range(first - 10, first + 10))
    finally:
        done.set()
        for reader in readers:
            reader.join()
    assert (seen, len(index)) == ({(0, True)}, 300)
