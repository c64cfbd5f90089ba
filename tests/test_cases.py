"""Inputs that have broken other PCA libraries."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import gpupca
from gpupca import PCA, Moments
from tests.support import reference
from tests.support.reference import assert_same_fit, correlated, error


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_two_float32_points_far_from_the_origin(backend):
    pca = PCA(1).fit(np.array([[10001, 10000], [10000, 10001]], np.float32))
    np.testing.assert_allclose(pca.components_, [[2**-0.5, -(2**-0.5)]])
    np.testing.assert_allclose(pca.explained_variance_, [1])


def test_tiny_spread_about_a_large_mean(backend, rng):
    X = 1e5 + 1e-5 * rng.standard_normal((1_000_000, 2))
    expected = reference.covariance(X)
    np.testing.assert_allclose(expected.diagonal(), 1e-10, rtol=1e-2)
    merged = sum((Moments().update(part) for part in np.array_split(X, 100)), Moments())
    assert error(gpupca.covariance(X), expected) <= 1e-12
    assert error(merged.covariance(), expected) <= 1e-12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.sliced(when=lambda case: case["dtype"] != np.float64)
def test_whitening_rank_two(backend, rng, dtype, offset):
    X = (rng.standard_normal((1000, 2)) @ rng.standard_normal((2, 10)) + offset).astype(dtype)
    pca = PCA(whiten=True).fit(X)
    scores = pca.transform(X)
    np.testing.assert_allclose(scores[:, :2].var(axis=0, ddof=1), 1, rtol=1e-4)
    assert not scores[:, 2:].any()
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(10), atol=1e-12)


@pytest.mark.parametrize("size", [10, 1])
def test_partial_fit_with_a_short_last_batch(backend, rng, size):
    X = correlated(rng, 101, 5)
    pca = PCA(2)
    for start in range(0, 101, size):
        pca.partial_fit(X[start : start + size]).partial_fit(X[:0])
    assert pca.n_samples_ == 101
    assert_same_fit(pca, PCA(2).fit(X), 1e-12)


def test_second_fit_forgets_the_first(backend, rng):
    first, second = correlated(rng, 50, 3), correlated(rng, 60, 4)
    assert pickle.dumps(PCA(2).fit(first).fit(second)) == pickle.dumps(PCA(2).fit(second))


@pytest.mark.sliced
def test_fit_transform_has_the_bits_of_fit_then_transform(backend, rng):
    X = correlated(rng, 700, 6, np.float32)
    np.testing.assert_array_equal(PCA(3).fit_transform(X), PCA(3).fit(X).transform(X))


@pytest.mark.sliced
def test_input_and_model_are_unchanged(backend, rng):
    X = correlated(rng, 400, 4, np.float32)
    rows, original = backend.put(X), X.copy()
    pca = PCA(whiten=True, copy=False).fit(rows)
    before = pickle.dumps(pca)
    pca.inverse_transform(pca.transform(rows))
    assert pickle.dumps(pca) == before
    np.testing.assert_array_equal(backend.get(rows), original)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "index", [np.s_[:2], np.s_[:, ::2], np.s_[::-1, ::-1], np.s_[::-2], np.s_[1:, 1:5]], ids=str
)
@pytest.mark.sliced(when=lambda case: case["dtype"] != np.float64 and case["index"] != np.s_[:2])
def test_any_memory_order(backend, rng, order, dtype, index):
    X = np.asarray(correlated(rng, 601, 8, dtype), order=order)
    contiguous = np.ascontiguousarray(X[index])
    expected = PCA(1).fit(contiguous)
    # Tensors cannot have negative strides.
    is_copied = backend.kind.startswith("torch") and min(X[index].strides) < 0
    for view in (X[index], backend.put(X[index]) if is_copied else backend.put(X)[index]):
        assert_same_fit(PCA(1).fit(view), expected, reference.limit(dtype))
    scores = backend.get(expected.transform(view))
    np.testing.assert_allclose(scores, expected.transform(contiguous), atol=1e-5)


def test_one_whitened_row(backend, rng):
    X = correlated(rng, 100, 5)
    pca = PCA(3, whiten=True).fit(X)
    np.testing.assert_allclose(pca.transform(X[7:8]), pca.transform(X)[7:8], atol=1e-12)


@pytest.mark.slow
def test_ten_million_equal_halves(backend):
    pca = PCA().fit(np.full((10_000_000, 1), 10, np.float16))
    assert (pca.mean_, pca.components_, pca.noise_variance_) == (10, 1, 0)
    assert (pca.explained_variance_, pca.explained_variance_ratio_, pca.singular_values_) == (
        0,
    ) * 3


@pytest.mark.slow
@pytest.mark.sliced
def test_memmap_is_never_loaded_whole(backend, rng, tmp_path):
    tile = correlated(rng, 4000, 32, np.float16)
    X = np.memmap(tmp_path / "rows", np.float16, "w+", shape=(600_000, 32))
    X.reshape(-1, *tile.shape)[:] = tile
    if backend.has_cupy:  # the simulated card's memory is the host's
        backend.tune(transfer_bytes=1 << 18)
    m = Moments()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpupca.backends.torch.backend.BLOCK_VALUES", 1 << 18)
        patch.setattr("gpupca.backends.cpu.threads.MAX_WORKERS", 2)
        assert peak_bytes(lambda: m.update(X)) < X.nbytes / 2
    assert error(m.covariance(), reference.covariance(tile)) <= 5e-5


@pytest.mark.sliced
def test_bytes_bools_and_integer_frames(backend, rng):
    bits = rng.random((600, 5)) < [0.5, 0.1, 0.9, 0.5, 0.01]
    for X in (bits.astype(np.uint8) * 255, bits, pd.DataFrame(bits * 2**40)):
        limit = reference.limit(np.asarray(X).dtype)
        assert_same_fit(PCA().fit(X), PCA().fit(np.asarray(X, np.float64)), limit)


@pytest.mark.parametrize("factor", [1e18, 1e-25])
@pytest.mark.sliced
def test_extreme_float32_scales(backend, rng, factor):
    X = correlated(rng, 2000, 6, np.float32)
    plain, scaled = PCA().fit(X), PCA().fit(X * np.float32(factor))
    np.testing.assert_allclose(scaled.components_, plain.components_, atol=1e-4)
    np.testing.assert_allclose(
        scaled.explained_variance_ / factor**2, plain.explained_variance_, 1e-4
    )


def test_more_than_two_billion_rows_seen(backend, rng):
    X = correlated(rng, 1000, 3)
    m = Moments().update(X)
    for _ in range(23):
        m = m + m
    m.update(X)
    assert m.count == m.weight == 1000 * (2**23 + 1)
    assert error(m.covariance(), reference.covariance(X)) <= 1e-12


@pytest.mark.slow
def test_more_than_two_billion_elements(backend, rng):
    if backend.kind in ("simulated", "torch"):
        pytest.skip("too slow without a GPU; test_kernels.py reads rows over 2³¹ elements apart")
    n, d = 2**27 + 2**20, 16
    line = rng.integers(0, 256, n + d, np.uint8)
    if backend.kind == "numpy":  # overlapping rows, to need little memory
        X = np.lib.stride_tricks.sliding_window_view(line, d)[:n]
    elif not backend.has_cupy:
        X = backend.put(line).unfold(0, d, 1)[:n]
    else:
        X = backend.gpu.xp.stack([backend.put(line[j : j + n]) for j in range(d)], axis=1)
    m = Moments().update(X)
    counts = np.bincount(line[d - 1 : n + d - 1])
    mean = counts @ np.arange(256) / n
    assert m.count == n
    assert m.mean[-1] == pytest.approx(mean, rel=1e-6)
    assert m.covariance()[-1, -1] == pytest.approx(counts @ (np.arange(256) - mean) ** 2 / n, 5e-5)


@pytest.mark.slow
def test_very_wide(backend, rng):
    X = rng.standard_normal((103, 207_400), dtype=np.float32)
    pca = PCA(None if backend.kind == "numpy" else 4, whiten=True).fit(X)
    k = pca.n_components_
    centred = X - X.mean(axis=0, dtype=np.float64)
    expected = np.linalg.eigvalsh(centred @ centred.T)[::-1][:k] / 102
    np.testing.assert_allclose(pca.explained_variance_, expected, atol=1e-9)
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(k), atol=1e-12)
    variances = pca.transform(X).var(axis=0, ddof=1)
    np.testing.assert_allclose(variances, np.arange(k) < 102, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.sliced(when=lambda case: case["dtype"] != np.float64)
def test_standardizing_a_constant_column(backend, rng, dtype):
    X = correlated(rng, 1003, 5, dtype)
    X[:, 2] = 0.1
    pca = PCA(standardize=True, whiten=True).fit(np.array_split(X, 3))
    assert (pca.scale_[2], pca.moments_.covariance()[2, 2]) == (1, 0)
    assert np.isfinite(pca.transform(X)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.sliced
def test_tensors_under_autocast_and_tf32(backend, rng, monkeypatch, dtype):
    monkeypatch.setenv("CUPY_TF32", "1")
    values = torch.from_numpy(correlated(rng, 800, 8)).to(dtype)
    tensor = backend.put_tensor(values).clone().requires_grad_()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(tensor.device.type, torch.bfloat16):
            pca = PCA(3).fit(tensor)
            scores = pca.transform(tensor)
    finally:
        torch.set_float32_matmul_precision("highest")
    X = values.float().numpy()
    assert error(pca.moments_.covariance(), reference.covariance(X)) <= 5e-5
    assert (scores.dtype, scores.is_cuda, scores.requires_grad) == (
        torch.float32,
        tensor.is_cuda,
        0,
    )
    np.testing.assert_allclose(scores.cpu(), (X - pca.mean_) @ pca.components_.T, atol=1e-5)


def test_shuffled_frame_keeps_its_index(backend, rng):
    frame = pd.DataFrame(correlated(rng, 30, 3), columns=list("abc")).sample(frac=1, random_state=0)
    pca = PCA(2).set_output(transform="pandas")
    scores = pca.fit_transform(frame)
    assert scores.index.equals(frame.index)
    assert (list(scores.columns), list(pca.feature_names_in_)) == (["pca0", "pca1"], list("abc"))
    for method in (pca.transform, pca.partial_fit):
        with pytest.raises(ValueError, match="same order"):
            method(frame[list("bac")])


@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array", "csc_array", "coo_array"])
@pytest.mark.parametrize("ddof", [0, 1])
def test_sparse_equals_dense(backend, rng, kind, ddof):
    X = correlated(rng, 900, 12) * (rng.random((900, 12)) < 0.1)
    X[:, 3] = 1e8 + rng.standard_normal(900)
    sparse = getattr(scipy.sparse, kind)(X)
    pca, dense = PCA(4, ddof=ddof).fit(sparse), PCA(4, ddof=ddof).fit(X)
    assert error(pca.moments_.covariance(), reference.covariance(X)) <= 1e-12
    np.testing.assert_allclose(pca.explained_variance_, dense.explained_variance_, 1e-11)
    np.testing.assert_allclose(dense.transform(sparse), dense.transform(X), atol=1e-11)


@pytest.mark.slow
def test_sparse_is_never_made_dense_whole(monkeypatch):
    monkeypatch.setattr("gpupca.backends.cpu.threads.MAX_WORKERS", 2)
    X = scipy.sparse.random_array((500_000, 200), density=0.001, format="csr", dtype=np.float32)
    assert peak_bytes(lambda: PCA(2).fit_transform(X)) < 500_000 * 200 * 4 / 5


@pytest.mark.slow
def test_model_from_a_gpu_works_without_cupy(card, rng, tmp_path):
    X = correlated(rng, 100, 4)
    pca = PCA(2, device="cuda").fit(card.put(X))
    pca.save(tmp_path / "model")
    unsolved = PCA(2, device="cuda").partial_fit(card.put(X))
    (tmp_path / "pickle").write_bytes(pickle.dumps((pca, unsolved, X, pca.transform(X))))
    program = """
import os, pickle, sys
os.environ.update(CUDA_VISIBLE_DEVICES="")
sys.modules["cupy"] = None
import gpupca, numpy
pca, unsolved, X, expected = pickle.load(open(sys.argv[1] + "/pickle", "rb"))
for model in (pca, unsolved, gpupca.load(sys.argv[1] + "/model")):
    numpy.testing.assert_allclose(model.transform(X), expected, atol=1e-10)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
