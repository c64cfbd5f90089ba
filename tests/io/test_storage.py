"""Stored things open again: this version's, and those that every release has written."""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

import gpupca
from gpupca import PCA, Moments, cli
from gpupca.compression import layouts
from gpupca.model import model_file
from gpupca.torch import PCALayer
from tests.support import ROOT
from tests.support.reference import assert_same_fit, correlated

# A folder for each format version, never to be changed. expected.npz has what that version gave.
RELEASED = sorted((ROOT / "tests/fixtures").glob("v*"))


@pytest.mark.parametrize("k", [0, np.int64(2), 0.9, "mle", None])
def test_round_trip(backend, rng, tmp_path, k):
    frame = pd.DataFrame(correlated(rng, 80, 4), columns=["a", "b", "ü", '"'])
    pca = PCA(k, whiten=True, standardize=True, ddof=0).fit(frame[:50])
    pca.save(tmp_path / "model")
    loaded = gpupca.load(tmp_path / "model")
    assert (loaded.get_params(), loaded.device_) == (pca.get_params(), backend.device)
    assert loaded.feature_names_in_.tolist() == list(frame)
    np.testing.assert_array_equal(loaded.transform(frame), pca.transform(frame))
    assert loaded.score(frame) == pca.score(frame)
    assert loaded.partial_fit(frame[50:]).score(frame) == pytest.approx(pca.fit(frame).score(frame))


def test_without_moments_it_cannot_go_on(rng, tmp_path):
    X = correlated(rng, 50, 4)
    PCA(2).fit(X).save(tmp_path / "model", moments=False)
    loaded = gpupca.load(tmp_path / "model")
    assert_same_fit(loaded.truncate(1), PCA(1).fit(X), 1e-12)
    for call in (loaded.partial_fit, lambda _: gpupca.Codec(loaded, 2, "l2")):
        with pytest.raises(ValueError, match="no moments"):
            call(X)


def test_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        PCA().fit(np.eye(3)).save(tmp_path / "model", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_other_files_are_refused(tmp_path, monkeypatch):
    path, pca = tmp_path / "model", PCA(normalize=True).fit(np.eye(3))
    path.write_bytes(pickle.dumps(pca))
    with pytest.raises(ValueError, match="not a gpupca file"):
        gpupca.load(path)
    safetensors.numpy.save_file({"components": np.eye(3)}, path)
    with pytest.raises(ValueError, match="not a gpupca model"):
        gpupca.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "VERSION", model_file.VERSION + 1)
        pca.set_params(eps=1).save(path, overwrite=True)
    with pytest.raises(ValueError, match=r"newer than .* upgrade gpupca"):
        gpupca.load(path)


def test_every_format_version_has_fixtures():
    assert len(RELEASED) == max(model_file.VERSION, layouts.VERSION)


@pytest.fixture(params=RELEASED[:1], ids=lambda folder: folder.name)
def release(request):
    with np.load(request.param / "expected.npz") as expected:
        return request.param, dict(expected)


def test_released_models(backend, release):
    folder, expected = release
    X = expected["rows"]
    for name in ("model", "model_without_moments"):
        pca = gpupca.load(folder / f"{name}.safetensors")
        np.testing.assert_allclose(pca.transform(X), expected["scores"], atol=1e-12)
        assert (pca.n_samples_, pca.whiten, list(pca.feature_names_in_)) == (40, True, [*"abcdef"])
    pca = gpupca.load(folder / "model.safetensors").partial_fit(X + 1)
    np.testing.assert_allclose(pca.moments_.covariance(1), np.cov(np.r_[X, X + 1].T), atol=1e-12)


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_released_codes(backend, release, metric, tmp_path):
    folder, expected = release
    codec = gpupca.load(folder / metric / "codec.safetensors")
    np.testing.assert_array_equal(
        codec.encode(expected["rows"]), np.load(folder / metric / "codes.npy")
    )
    assert cli.run(["decompress", str(folder / metric), "-o", str(tmp_path / "rows.npy")]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), expected[metric], atol=1e-5)


def test_released_checkpoint(release):
    folder, expected = release
    X, layer = torch.from_numpy(expected["rows"]), PCALayer(6, 3, whiten=True)
    layer.load_state_dict(torch.load(folder / "layer.pt", weights_only=True))
    np.testing.assert_allclose(layer(X), expected["layer"], atol=1e-6)
    np.testing.assert_allclose(layer.solve()(X), PCA(3, whiten=True).fit_transform(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_released_pickles(release):
    folder, expected = release
    X = expected["rows"]
    pca, moments, codec = pickle.loads((folder / "objects.pickle").read_bytes())
    np.testing.assert_allclose(pca.transform(X), expected["scores"], atol=1e-12)
    np.testing.assert_allclose((Moments() + moments).covariance(1), np.cov(X.T), atol=1e-12)
    np.testing.assert_allclose(codec.decode(codec.encode(X)), expected["l2"], atol=1e-5)


@pytest.fixture
def first_release(monkeypatch):
    """Further things that the release of format 1 stored, and what they gave there."""
    monkeypatch.chdir(RELEASED[0])  # the pickled data set names its file from here
    with np.load("rows.npz") as rows, np.load("more_expected.npz") as expected:
        return rows["rows"], dict(expected)


def test_released_layer_pickled_whole(first_release):
    X, expected = torch.from_numpy(first_release[0]), first_release[1]
    layer = torch.load("whole_layer.pt", weights_only=False)
    np.testing.assert_allclose(layer(X), expected["whole_layer"], atol=1e-6)
    with pytest.warns(RuntimeWarning, match="1 batch"):
        layer.solve()  # it also held ten rows that were not yet solved, and a skipped batch
    np.testing.assert_allclose(layer(X), PCALayer(6, 3, whiten=True, eps=1e-3).fit(X)(X), atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_released_data_set_test_and_unsolved_model(first_release):
    X, expected = first_release
    objects = pickle.loads(Path("more_objects.pickle").read_bytes())
    np.testing.assert_array_equal(np.concatenate(list(objects["dataset"])), X)
    test = objects["bartlett"]
    assert [test.statistic, test.df, test.pvalue] == expected["bartlett"].tolist()
    np.testing.assert_allclose(objects["mid_fit"].transform(X), expected["mid_fit"], atol=1e-12)
    assert_same_fit(objects["mid_fit"].partial_fit(X[25:]), PCA(2, standardize=True).fit(X), 1e-12)


def test_released_compress_folder(first_release, tmp_path):
    assert cli.run(["decompress", "compressed", "-o", str(tmp_path / "rows.npy")]) == 0
    found = np.load(tmp_path / "rows.npy")
    np.testing.assert_allclose(found, first_release[1]["decompressed"], atol=1e-6)


@pytest.mark.parametrize("metric", ["ip", "l2"])
def test_codes_of_format_2(backend, metric, tmp_path):
    folder, out = RELEASED[1] / metric, tmp_path / "rows.parquet"
    with np.load(RELEASED[1] / "expected.npz") as expected:
        rows, decoded = expected["rows"], expected[metric]
    codec, codes = gpupca.load(folder / "codec.safetensors"), np.load(folder / "codes.npy")
    np.testing.assert_array_equal(codec.encode(rows), codes)
    assert cli.run(["decompress", str(folder), "-o", str(out)]) == 0
    table = pd.read_parquet(out)
    np.testing.assert_allclose(np.stack(table["embedding"]), decoded, atol=1e-4)
    assert table["id"].tolist() == [f"row {row}" for row in range(len(rows))]

    # The layout that docs/formats.md gives, read with nothing of gpupca's.
    stored = safetensors.numpy.load_file(folder / "codec.safetensors")
    stream = np.unpackbits(codes, axis=1, bitorder="little")
    parts = np.split(stream, np.cumsum(stored["bits"]), axis=1)[:-1]
    lead, gain, *fields = (part @ (1 << np.arange(part.shape[1])) for part in parts)
    rest = stored["levels"][np.array(fields).T + 2 ** stored["bits"][2:].astype(int)]
    rest *= stored["spreads"][2:]
    rest *= (codec._layout.agreement * stored["gains"][gain] / np.linalg.norm(rest, axis=1))[
        :, None
    ]
    by_hand = np.c_[stored["lead"][lead], 0 * lead, rest] @ stored["axes"] + stored["origin"]
    np.testing.assert_allclose(by_hand, decoded, atol=1e-4)


# What 0.2 stored, and in expected.npz what it gave there.
LAST = ROOT / "tests/fixtures/ec0109f"
LAST_CODECS = ["cosine", "ip", "l2", "l2_with_lengths"]


@pytest.fixture
def last(monkeypatch):
    monkeypatch.chdir(LAST)  # the pickled data set names its file from here
    with np.load("expected.npz") as expected:
        return dict(expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_last_releases_models(last):
    X, objects = last["rows"], pickle.loads(Path("objects.pickle").read_bytes())
    for pca in (gpupca.load("model.safetensors"), objects["pca"], objects["no_moments"]):
        np.testing.assert_allclose(pca.transform(X), last["scores"], atol=1e-12)
    assert type(objects["pca"]) is PCA
    assert_same_fit(objects["mid_fit"].partial_fit(X[50:]), PCA(2).fit(X), 1e-12)
    np.testing.assert_allclose(objects["moments"].covariance(1), np.cov(X.T), atol=1e-12)
    np.testing.assert_array_equal(np.concatenate(list(objects["dataset"])), X.astype("f2"))
    assert objects["bartlett"].df == 120


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", LAST_CODECS)
def test_last_releases_codes(last, name, tmp_path):
    X, codes = last["rows"], np.load(f"{name}/codes.npy")
    pickled = pickle.loads(Path("objects.pickle").read_bytes())[name]
    pickled.save(tmp_path / "codec")
    for codec in (pickled, *map(gpupca.load, (f"{name}/codec.safetensors", tmp_path / "codec"))):
        np.testing.assert_array_equal(codec.encode(X), codes)
        np.testing.assert_allclose(codec.decode(codes), last[name], atol=1e-5)
        np.testing.assert_array_equal(codec.search(X[:9], codes, 5)[1], last[f"{name}_hits"])
    assert cli.run(["decompress", name, "-o", str(tmp_path / "rows.parquet")]) == 0
    table = pd.read_parquet(tmp_path / "rows.parquet")
    assert table.iloc[4, :2].tolist() == ["row 4", 2001]


@pytest.mark.parametrize("is_whole", [False, True])
def test_last_releases_layer(last, is_whole):
    X, layer = torch.from_numpy(last["rows"]).float(), PCALayer(16, 3, whiten="zca", eps=1e-3)
    layer.load_state_dict(torch.load("layer.pt", weights_only=True))
    layer = torch.load("whole_layer.pt", weights_only=False) if is_whole else layer
    np.testing.assert_allclose(layer(X), last["layer"], atol=1e-5)
    np.testing.assert_allclose(layer.solve()(X), last["layer_solved_again"], atol=1e-5)


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_clustered_codes_in_parts(backend, metric):
    with np.load(RELEASED[2] / "expected.npz") as expected:
        rows, decoded, hits = expected["rows"], expected[metric], expected[f"{metric}_hits"]
    folder = RELEASED[2] / metric
    index, codes = gpupca.load(folder), np.load(folder / "codes.npy")
    np.testing.assert_array_equal(index.codec.encode(rows[:80]), codes)
    np.testing.assert_allclose(index.codec.decode(codes), decoded, atol=1e-5)
    np.testing.assert_array_equal(index.search(rows[:9], 5, probes=6)[1].astype(str), hits)
    assert index.ids.tolist() == [f"row {row}" for row in range(100) if row != 3]
    assert index.columns(["row 79"])["year"].to_pylist() == [2079]

    # The layout that docs/formats.md gives, read with nothing of gpupca's.
    stored = safetensors.numpy.load_file(folder / "codec.safetensors")
    parts = np.split(np.unpackbits(codes, axis=1, bitorder="little"), np.cumsum(stored["bits"]), 1)
    cluster, gain, *fields = (part @ (1 << np.arange(part.shape[1])) for part in parts[:-1])
    rest = stored["levels"][np.array(fields).T + 2 ** stored["bits"][2:].astype(int)]
    rest *= stored["spreads"][2:]
    rest /= np.linalg.norm(rest, axis=1, keepdims=True)
    residual = stored["gains"][gain, None] * rest @ stored["axes"][2:]
    centroids = stored["centroid_steps"] * stored["centroid_scales"][:, None]
    by_hand = stored["origin"] + centroids[cluster] + residual
    if metric == "cosine":
        by_hand /= np.linalg.norm(by_hand, axis=1, keepdims=True)
    np.testing.assert_allclose(by_hand, decoded, atol=1e-4)


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_an_index_with_a_manifest(metric):
    with np.load(RELEASED[3] / "expected.npz") as expected:
        rows, vectors, hits = expected["rows"], expected[metric], expected[f"{metric}_hits"]
    index = gpupca.load(folder := RELEASED[3] / metric)
    assert index.columns()["year"].to_pylist() == [2000 + row for row in range(100) if row != 3]
    np.testing.assert_allclose(index.vectors(index.ids), vectors, atol=1e-5)
    np.testing.assert_array_equal(index.search(rows[:9], 5, probes=6)[1].astype(str), hits)
    stored = (safetensors.numpy.load_file(file)["codes"] for file in folder.glob("*.codes.*"))
    np.testing.assert_array_equal(index.codec.encode(rows[:80]), max(stored, key=len))
