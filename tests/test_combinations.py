"""Kinds of input, options and operations together, against plain NumPy."""

import pickle
import tracemalloc

import dask
import dask.array as da
import faiss
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpupca
from gpupca import PCA
from gpupca.solve import plan
from gpupca.torch import PCALayer

N, D, K = 120, 64, 2


def in_files(X, folder):
    for at, part in enumerate(np.split(X, 2)):
        pd.DataFrame(part).add_prefix("x").to_parquet(folder / f"{at}.parquet")
    return gpupca.open(folder / "*.parquet")


KINDS = {
    "array": lambda X, _: X,
    "tensor": lambda X, _: torch.from_numpy(X),
    "frame": lambda X, _: pd.DataFrame(X).add_prefix("x"),
    "sparse": lambda X, _: scipy.sparse.csr_array(X),
    "batches": lambda X, _: [X[:7], scipy.sparse.csr_array(X[7:70]), X[70:]],
    "iterator": lambda X, _: iter(np.split(X, 3)),
    "dask": lambda X, _: da.from_array(X, (50, 40)),
    "files": in_files,
}


def rows_and_weights(seed, has_gaps):
    """Under a tenth are not 0, so that the sparse paths take them."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((N, D)) * (rng.random((N, D)) < 0.03)
    X[:, :3] = rng.standard_normal((N, 3)) * [9, 5, 2] + 1
    X[rng.integers(N, size=9), rng.integers(2, 6, size=9)] = np.nan if has_gaps else 1
    return X, rng.integers(0, 4, N) + 0.5


def by_numpy(X, weights, normalize, center):
    """The variances, and the scores but for their signs."""
    X = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    X = X / np.linalg.norm(X, axis=1, keepdims=True) if normalize else X
    X = X - np.average(X, 0, weights) * center
    values, vectors = np.linalg.eigh((X.T * weights) @ X / (weights.sum() - 1))
    return values[::-1][:K], X @ vectors[:, ::-1][:, :K]


def by_onnx(pca, X, folder):
    pca.to_onnx(folder / "model.onnx")
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"rows": np.float32(X)})[0]


def by_faiss(pca, X):
    (index := pca.to_faiss(faiss.IndexFlatL2(K))).add(np.float32(X))
    return faiss.downcast_index(index.index).reconstruct_n()


def by_layer(pca, X):
    (layer := PCALayer(D, K, center=pca.center)).load_state_dict(
        PCALayer.from_pca(pca).state_dict()
    )
    return pickle.loads(pickle.dumps(layer))(torch.from_numpy(X))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(st.integers(0, 9), st.tuples(*[st.booleans()] * 6))
def test_every_way_gives_the_same_scores(tmp_path_factory, kind, seed, flags):
    normalize, fills, moments, is_weighted, center, is_wide = flags
    (X, weights), folder = rows_and_weights(seed, fills), tmp_path_factory.mktemp("rows")
    variances, scores = by_numpy(X, weights if is_weighted else np.ones(N), normalize, center)
    options = {"normalize": normalize, "center": center, "missing": "mean" if fills else "raise"}
    pca = PCA(K, moments=moments or (kind == "iterator" and not fills), **options)
    given_weights = weights if is_weighted else None

    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="sync"):
        if is_wide:  # so that, without moments, the rows are read again and again
            for name in ("WIDE_COLUMNS", "MIN_SPARSE_COLUMNS", "MIN_DENSE_COLUMNS"):
                patch.setattr(plan, name, D)
            patch.setattr("gpupca.solve.krylov.basis_size", lambda *_: D // 2)
            patch.setattr(plan, "FromRows", lambda _, most, own=plan.FromRows: own(4, most))
        pca.fit(KINDS[kind](X, folder), sample_weight=given_weights)
        found = [pca.transform(KINDS[kind](X, folder))]
    np.testing.assert_allclose(pca.explained_variance_, variances, rtol=1e-9)

    pca.save(folder / "model")
    found += [
        gpupca.load(folder / "model").transform(X),
        pickle.loads(pickle.dumps(pca)).transform(X),
    ]
    found += [by_onnx(pca, X, folder), by_layer(pca, X)]
    if fills:
        with pytest.raises(ValueError, match="cannot fill"):
            by_faiss(pca, X)
    else:
        streamed = PCA(K, **options)
        for half in np.split(np.arange(N), 2):
            own = weights[half] if is_weighted else None
            streamed.partial_fit(KINDS[kind](X[half], folder), sample_weight=own)
        found += [by_faiss(pca, X), streamed.transform(X)]
    for own in map(np.asarray, found):
        np.testing.assert_allclose(own * np.sign((own * scores).sum(axis=0)), scores, atol=2e-5)


@pytest.mark.parametrize("options", [{"normalize": True}, {"missing": "mean"}], ids=str)
def test_sparse_rows_stay_sparse(rng, options):
    X = scipy.sparse.csr_array(
        (rng.random(30_000) + 1, rng.integers(200, size=30_000), np.arange(0, 30_001, 3))
    )
    PCA(3, **options).fit(X[:2000])  # imports
    tracemalloc.start()
    for rows in (X, [X[:5000], X[5000:]]):
        PCA(3, **options).fit(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * np.prod(X.shape) / 3


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_sparse_rows_of_any_length_are_scaled(size):
    X = rows_and_weights(0, False)[0]
    pca = PCA(K, normalize=True).fit(X)
    found = pca.transform(scipy.sparse.csr_array(X * size))
    np.testing.assert_allclose(found, pca.transform(X), atol=1e-12)


def test_a_dask_array_is_prepared_on_its_workers(monkeypatch):
    X = rows_and_weights(0, True)[0]
    monkeypatch.setattr("gpupca.inputs.chunks.computed_in_turn", None)
    pca = PCA(K, normalize=True, missing="mean").fit(da.from_array(X, (50, D)))
    np.testing.assert_allclose(pca.explained_variance_, by_numpy(X, np.ones(N), True, True)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_of_zeros_is_refused_in_the_callers_terms(tmp_path, kind):
    X = rows_and_weights(0, False)[0]
    X[57] = 0
    with pytest.raises(ValueError, match=r"row 57 .*cannot be normalized"):
        PCA(normalize=True).fit(KINDS[kind](X, tmp_path))
    with pytest.raises(ValueError, match=r"row 57 .*use ip or l2"):
        gpupca.Codec.fit(KINDS[kind](X, tmp_path))


def test_a_layer_goes_on_gathering_as_its_model_would():
    X = rows_and_weights(0, False)[0]
    layer = PCALayer.from_pca(PCA(K, normalize=True).fit(X[:60]))
    layer.update(torch.from_numpy(X[60:]))
    expected = PCA(K, normalize=True).fit(X).transform(X)
    np.testing.assert_allclose(layer.solve()(torch.from_numpy(X)), expected, atol=1e-6)
    np.testing.assert_allclose(layer.to_pca().transform(X), expected, atol=1e-9)
    with pytest.raises(ValueError, match="normalizes"):
        layer.to_linear()
