"""The top-k solver, on planted spectra."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from gpupca import PCA, Moments
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.solve import krylov, plan
from gpupca.solve.dense import Dense
from tests.support.reference import assert_same_fit

D, K = 500, 20
FALLING = 1 / np.arange(1, D + 1)
SPECTRA = {
    "falling": FALLING,
    "steep": 0.3 ** np.arange(D),
    "one vast": np.r_[1e9, FALLING[1:]],
    "flat": np.linspace(1, 0.9, D),
    "all equal": np.ones(D),
    "more copies than a block": np.r_[[2.0] * 13, FALLING[13:] * 5],
    "near copies": np.r_[2 + 1e-12 * np.arange(13, 0, -1), FALLING[13:] * 5],
    "two values": np.r_[[5.0] * 19, np.ones(D - 19)],
    "copies across k": np.r_[3, [2.0] * 40, FALLING[41:]],
    "rank 3": np.r_[3, 2, 1, np.zeros(D - 3)],
    "zero": np.zeros(D),
}
AXES = np.linalg.qr(np.random.default_rng(1).standard_normal((D, D)))[0]


def top_pairs(matrix, most_vectors=10**5):
    backend = dispatch.for_fitting("auto", None, 0)
    with backend.scope():
        placed = backend.to_device(matrix)
        return krylov.top_pairs(backend, lambda V: V @ placed, D, K, 4, most_vectors)


@pytest.mark.parametrize("name", SPECTRA)
def test_planted_spectrum(backend, name):
    spectrum = SPECTRA[name] / (SPECTRA[name].sum() or 1)
    matrix = np.diag(spectrum) if name == "all equal" else (AXES * spectrum) @ AXES.T
    values, vectors = top_pairs(matrix)
    np.testing.assert_allclose(values, spectrum[:K], rtol=0, atol=1e-11 * spectrum[0])
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(K), atol=1e-12)
    residuals = np.linalg.norm(vectors @ matrix - values[:, None] * vectors, axis=1)
    assert (residuals <= 1e-11 * spectrum[0]).all()
    assert (residuals <= 1e-9 * spectrum[:K] + 1e-14 * spectrum[0]).all()


@pytest.mark.parametrize("name", ["flat", "falling", "steep", "two values", "rank 3"])
def test_only_a_flat_spectrum_is_left_after_a_few_products(name):
    spectrum, calls = SPECTRA[name] / SPECTRA[name].sum(), []

    def multiply(V):
        calls.append(1)
        return V * spectrum

    found = krylov.top_pairs(CPU, multiply, D, K, 4, 10**5, krylov.Goal(leaves_flat=True))
    assert (found is None) == (name == "flat")
    assert found or len(calls) == krylov.SURVEY_BLOCKS


def test_without_the_check_for_copies_some_are_lost(monkeypatch):
    monkeypatch.setattr(krylov, "_may_lack_copies", lambda *_: False)
    values, _ = top_pairs(np.diag(SPECTRA["two values"]) / 600)
    assert np.isclose(values * 600, 5).sum() < 19


def test_same_bits_each_run_and_none_past_its_budget(backend):
    matrix = (AXES * FALLING) @ AXES.T
    np.testing.assert_array_equal(top_pairs(matrix)[1], top_pairs(matrix)[1])
    assert top_pairs(matrix, 40) is None


@pytest.fixture
def dense_solves(monkeypatch):
    monkeypatch.setattr(plan, "LANCZOS_COLUMNS", {"cpu": [(300, 20)], "gpu": [(300, 20)]})
    calls, solve = [], Dense.solve
    monkeypatch.setattr(Dense, "solve", lambda *given: calls.append(1) or solve(*given))
    return calls


@pytest.mark.parametrize(
    "options", [{}, {"standardize": True}, {"center": False}, {"whiten": True, "ddof": 0}], ids=str
)
@pytest.mark.parametrize("size", [1, 1e140, 1e-140])
@pytest.mark.slow
def test_equals_the_dense_fit(backend, rng, dense_solves, options, size):
    X = (rng.standard_normal((D, 12)) * 0.7 ** np.arange(12)) @ AXES[:12]
    X += 0.001 * rng.standard_normal(X.shape) + 0.1
    X[:, 7] = 0.3
    moments = Moments().update(X * size)
    found = PCA(5, **options).fit_moments(moments)
    assert not dense_solves
    expected = PCA(**options).fit_moments(moments).truncate(5)
    assert_same_fit(found, expected, 1e-10)
    np.testing.assert_allclose(found.components_, expected.components_, atol=1e-8)
    assert found.noise_variance_ == pytest.approx(expected.noise_variance_, 1e-9)


def test_the_dense_solver_takes_over_a_flat_spectrum(backend, rng, dense_solves):
    moments = Moments().update(rng.standard_normal((900, 400)))
    found = PCA(10).fit_moments(moments).explained_variance_
    assert len(dense_solves) == 1
    np.testing.assert_allclose(found, np.linalg.eigvalsh(moments.covariance(1))[:-11:-1])


@pytest.mark.parametrize("gives_up", [False, True])
def test_the_lean_solver_starts_again_if_it_fails(rng, monkeypatch, gives_up):
    eigh, X, calls = scipy.linalg.eigh, rng.standard_normal((1100, 1024)), []

    def losing(matrix, **options):
        values, vectors = eigh(matrix, **options)
        if gives_up and "subset_by_index" in options:
            raise np.linalg.LinAlgError("Internal Error")
        return (values[1:], vectors[:, 1:]) if "subset_by_index" in options else (values, vectors)

    expected = PCA(30).fit(X)
    monkeypatch.setattr(scipy.linalg, "eigh", lambda *a, **k: calls.append(1) or losing(*a, **k))
    assert_same_fit(PCA(30).fit(X), expected, 1e-11)
    assert len(calls) == 2


@pytest.mark.slow
def test_many_equal_variances():
    """Which seeds LAPACK's subset solver gives up on depends on the processor."""
    deviations = np.r_[np.full(63, 2.0), np.linspace(1, 0.1, 449)]
    for seed in range(20):
        axes = np.linalg.qr(np.random.default_rng(seed).standard_normal((512, 512)))[0] * deviations
        found = PCA(64, ddof=0).fit(np.r_[axes.T, -axes.T]).explained_variance_
        np.testing.assert_allclose(found * 512, deviations[:64] ** 2, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "k"), [("sparse", None), ("float32", 20), ("float64", 20), ("weighted", 300)]
)
def test_no_more_than_three_squares_are_held(rng, monkeypatch, kind, k):
    monkeypatch.setattr("gpupca.backends.cpu.blas_sums.BLOCK_BYTES", 1 << 21)
    monkeypatch.setattr("gpupca.backends.cpu.blas_sums.SCRATCH_BYTES", 0)
    monkeypatch.setattr("gpupca.backends.cpu.compiled_sums.SCRATCH_BYTES", 0)
    monkeypatch.setattr("gpupca.gather.pool.POOL_BYTES", 0)
    d = 2048
    X = scipy.sparse.random_array((2200, d), density=0.01, format="csr", random_state=rng)
    X = X if kind == "sparse" else X.toarray().astype(kind.replace("weighted", "float64"))
    batches, weights = [X[:1100], X[1100:]], np.ones(2200) if kind == "weighted" else None
    PCA(2).fit(np.eye(1024))  # imports
    tracemalloc.start()
    pca = PCA(k).fit(batches, sample_weight=weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 * d * d + (12 << 20)  # a fourth would be 32 MiB more
    C, V = pca.moments_.covariance(1), pca.components_
    np.testing.assert_allclose(V @ C, pca.explained_variance_[:, None] * V, atol=1e-13)
    np.testing.assert_allclose(V @ V.T, np.eye(len(V)), atol=1e-11)
