"""Fits that form no covariance."""

import importlib.util
import pickle
import runpy
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, cli
from gpupca.backends.cpu import products
from gpupca.backends.cpu.backend import CpuBackend
from gpupca.inputs import Matrix
from gpupca.native import kernels
from gpupca.solve import gram, krylov, plan
from gpupca.solve.from_rows import FromRows
from tests.support import ROOT
from tests.support.reference import assert_same_fit

N, D, K = 900, 800, 4
ATTRIBUTES = ["explained_variance_ratio_", "mean_", "scale_", "noise_variance_", "n_samples_"]


@pytest.fixture
def passes(monkeypatch):
    """Makes 800 columns wide. Gives the number of solves that went by passes."""
    for name in ("WIDE_COLUMNS", "MIN_SPARSE_COLUMNS", "MIN_DENSE_COLUMNS"):
        monkeypatch.setattr(plan, name, D)
    monkeypatch.setattr("gpupca.gather.passes.BLOCK_VALUES", 200 * D)
    monkeypatch.setattr("gpupca.backends.cpu.sparse.PIECE_ENTRIES", 9000)
    monkeypatch.setattr("gpupca.backends.cpu.sparse.MIN_WORKER_ENTRIES", 9000)
    calls, solve = [], FromRows.solve
    monkeypatch.setattr(FromRows, "solve", lambda *given: calls.append(1) or solve(*given))
    dask = importlib.util.find_spec("dask") and importlib.import_module("dask")
    with dask.config.set(scheduler="synchronous") if dask else nullcontext():
        yield calls


@pytest.fixture
def X(rng):
    """Sparse, but for a column with a large mean and a constant one."""
    X = rng.random((N, D)) * (rng.random((N, D)) < 0.02)
    for group, size in enumerate([40, 30, 20, 12]):
        X[group::7, 100 * group : 100 * group + size] += 1 + rng.random((len(X[group::7]), 1))
    X[:, 555], X[:, 666] = 1e8 + rng.standard_normal(N), 0.1
    return X


def assert_equal_fits(found, expected):
    assert found.moments_ is None
    np.testing.assert_allclose(found.explained_variance_, expected.explained_variance_, 1e-10)
    np.testing.assert_allclose(found.components_, expected.components_, atol=1e-8)
    for name in ATTRIBUTES:
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 1e-10, 1e-12)


FORMS = {
    "dense": lambda X: X,
    "csr": scipy.sparse.csr_array,
    "coo": scipy.sparse.coo_matrix,
    "batches": lambda X: [X[:0], scipy.sparse.csr_array(X[:500]), X[500:]],
    "dask": lambda X: pytest.importorskip("dask.array").from_array(X, (400, 500)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"standardize": True, "ddof": 0}], ids=str)
def test_equals_the_covariance_fit(passes, X, rng, form, options):
    weights = rng.integers(0, 4, N) if options else None
    found = PCA(K, moments=False, **options).fit(FORMS[form](X), sample_weight=weights)
    assert passes == [1]
    assert_equal_fits(found, PCA(K, **options).fit(X, sample_weight=weights))


@pytest.mark.parametrize("form", ["dense", "csr"])
def test_on_each_backend_and_about_the_origin(backend, passes, X, form):
    X[:, 555] -= 1e8
    X = X.astype(np.float32)
    rows = backend.put(X) if form == "dense" else FORMS[form](X)
    found = PCA(K, moments=False, center=False).fit(rows)
    assert (passes, found.device_) == ([1], backend.device)
    assert_equal_fits(found, PCA(K, center=False, precision="double").fit(X))


def test_without_the_extension_and_with_the_same_bits(passes, X, monkeypatch):
    monkeypatch.setenv("GPUPCA_KERNEL", "numpy")
    first, second = (PCA(K, moments=False).fit(FORMS["csr"](X)) for _ in range(2))
    assert_equal_fits(first, PCA(K).fit(X))
    assert pickle.dumps(first) == pickle.dumps(second)


def test_files_by_the_command_line(passes, X, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(X[:300]))
    scipy.sparse.save_npz("b.npz", scipy.sparse.csc_array(X[300:]))
    assert cli.run(["fit", "a.npz", "b.npz", "-k", str(K), "--no-moments", "-o", "model"]) == 0
    assert passes == [1]
    assert_equal_fits(gpupca.load("model"), PCA(K).fit(X))


def test_low_rank_is_whitened_to_zeros(passes, rng):
    X = rng.standard_normal((N, 2)) @ rng.standard_normal((2, D))
    scores = PCA(K, whiten=True, moments=False).fit_transform(X)
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), [1, 1, 0, 0], atol=1e-9)


@pytest.mark.parametrize("form", ["dense", "csr", "batches", "dask"])
def test_a_bad_row_or_weight_is_named(passes, X, form):
    with pytest.raises(ValueError, match="row 700 has the weight -1"):
        PCA(K, moments=False).fit(FORMS[form](X), sample_weight=1 - 2 * (np.arange(N) == 700))
    X[612, 3] = np.nan
    with pytest.raises(ValueError, match="row 612 holds NaN"):
        PCA(K, moments=False).fit(FORMS[form](X))


def test_what_cannot_be_done_says_so(passes, X, monkeypatch):
    class Shrinking:
        count = N

        def __iter__(self):
            self.count -= 1
            return iter([X[: self.count]])

    pca = PCA(K, moments=False)
    with pytest.raises(TypeError, match="can be read only once"):
        pca.fit(iter([X]))
    with pytest.raises(ValueError, match="must be the same each time"):
        pca.fit(Shrinking())
    with pytest.raises(ValueError, match="partial_fit needs the moments"):
        pca.partial_fit(X)
    monkeypatch.setattr(plan, "MOST_PASSES", 2)
    with pytest.raises(RuntimeError, match="did not converge"):
        pca.fit(X)


def test_narrow_rows_are_read_once_and_the_moments_dropped(rng):
    X = rng.random((50, 6))
    for pca in (
        PCA(2, moments=False).fit(X),
        PCA(2, moments=False).fit_moments(PCA().fit(X).moments_),
    ):
        assert_equal_fits(pca, PCA(2).fit(X))


@pytest.mark.parametrize("kernel", kernels.available()[:-1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize(("n", "d", "count"), [(1, 1, 1), (33, 65, 3), (1000, 131, 8)])
def test_dense_product_against_its_model(rng, monkeypatch, kernel, dtype, n, d, count):
    monkeypatch.setenv("GPUPCA_KERNEL", kernel)
    X, weights = (20 * rng.standard_normal((n, d))).astype(dtype), rng.random(n)
    shift, mean, V = rng.random(d), rng.random(d), rng.standard_normal((count, d))
    centred = X - shift - mean
    found = products.of_dense(Matrix(X), weights, shift, mean, V)
    expected = (V @ centred.T * weights) @ centred
    np.testing.assert_allclose(found, expected, atol=1e-13 * np.abs(expected).max())


@pytest.mark.skipif(not kernels.has_covariance(), reason="this plan needs a compiled kernel")
@pytest.mark.parametrize("is_flat", [False, True])
def test_few_wide_rows_stand_in_for_their_covariance(rng, monkeypatch, is_flat):
    solved, solve = [], FromRows.solve
    monkeypatch.setattr(FromRows, "solve", lambda *a: solved.append(solve(*a)) or solved[-1])
    X = rng.standard_normal((400, 1600), np.float64 if is_flat else np.float32)
    X[:, :3] *= 1 if is_flat else np.float32([40, 30, 20])
    given = X.copy()
    pca = PCA(2).fit(given)
    given[:] = 0  # the model has a copy
    assert [found is None for found in solved] == [is_flat]
    assert_same_fit(pca, PCA(precision="double").fit(X).truncate(2), 1e-6)
    np.testing.assert_allclose(pca.moments_.covariance(1), np.cov(X.T), atol=1e-3)
    assert pickle.loads(pickle.dumps(pca)).partial_fit(X[:7]).n_samples_ == 407


@pytest.mark.skipif(not kernels.has_covariance(), reason="no compiled kernel")
@pytest.mark.parametrize(
    ("largest", "size", "offset", "options", "dtypes"),
    [
        (40, 1, 0, {}, "4"),
        (40, 1, 1e6, {}, "4"),
        (40, 1, 0.1, {"center": False}, "4"),
        (40, 1e7, 1, {"standardize": True}, "4"),
        (1e5, 1, 0, {}, "48"),
        (40, 1e-25, 0, {}, "8"),
        (40, 1e25, 0, {}, "8"),
        (40, 1, 0, {"precision": "double"}, "8"),
    ],
)
def test_few_float32_rows_are_multiplied_in_float32_where_that_is_exact(
    rng, monkeypatch, largest, size, offset, options, dtypes
):
    goals, top_pairs = [], krylov.top_pairs
    monkeypatch.setattr(krylov, "top_pairs", lambda *a: goals.append(a[-1]) or top_pairs(*a))
    X = rng.standard_normal((203, 3)) * [largest, 30, 20] @ rng.standard_normal((3, 1601)) / 40
    X = np.float32((X + rng.standard_normal(X.shape) + offset) * size)
    found = PCA(3, **options).fit(X)
    assert goals == [{"4": krylov.SINGLE, "8": krylov.DOUBLE}[size] for size in dtypes]
    rows = np.float64(X) - np.float64(X).mean(axis=0) * options.get("center", True)
    _, lengths, axes = np.linalg.svd(rows / found.scale_, full_matrices=False)
    np.testing.assert_allclose(found.singular_values_, lengths[:3], rtol=2e-7)
    np.testing.assert_allclose(np.abs(found.components_), np.abs(axes[:3]), atol=2e-7)


@pytest.mark.parametrize("kernel", [name for name in kernels.available() if name != "numpy"])
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (13, 23, 8), (50, 149, 11)])
def test_float32_product(rng, monkeypatch, kernel, n, d, k):
    monkeypatch.setenv("GPUPCA_KERNEL", kernel)
    X, V = (rng.standard_normal((n, d)) + 1e4).astype("f4"), rng.standard_normal((k, d))
    centred = X - (mean := X.mean(axis=0, dtype=np.float64))
    found = products.in_float32(X, mean, V)
    np.testing.assert_allclose(found, V @ centred.T @ centred, atol=1e-6 * (n + d) * d**0.5)


@pytest.mark.parametrize("d", [D, pytest.param(60_000, marks=pytest.mark.slow)])
def test_few_wide_rows_from_csv_or_dask_as_from_npy(passes, rng, tmp_path, monkeypatch, d):
    monkeypatch.setattr(CpuBackend, "memory", lambda _: 40 * d * d)
    X = rng.integers(0, 100, (20, d)) * np.geomspace(8, 1, 20)[:, None].round()
    np.save(tmp_path / "X.npy", X)
    np.savetxt(tmp_path / "X.csv", X, "%d", ",")
    expected = PCA(5).fit(X)
    da = pytest.importorskip("dask.array")
    unknown = da.from_array(X, (7, d))[da.from_array(X[:, 0], 7) >= 0]
    for rows in (*map(gpupca.open, tmp_path.iterdir()), unknown, [X[:3].astype("f4"), X[3:]]):
        assert_equal_fits(PCA(5).fit(rows), expected)
    assert not passes


@pytest.mark.slow
def test_wide_files_are_not_held_whole(passes, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(gram, "BLOCK_VALUES", 1 << 15)
    X = rng.standard_normal((200, 10_000))
    for index, part in enumerate(np.split(X, 20)):
        np.savez(tmp_path / f"{index}.npz", part)
    expected = PCA(2).fit(X)
    tracemalloc.start()
    found = PCA(2).fit(gpupca.open(tmp_path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3
    assert_same_fit(found, expected, 1e-11)


@pytest.mark.slow
def test_example(capsys):
    runpy.run_path(ROOT / "examples/sparse_counts.py")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-7
