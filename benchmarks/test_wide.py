"""Many columns, and sparse rows."""

import numpy as np
import pytest
import scipy.linalg
import sklearn.decomposition as sk

import gpupca
from benchmarks import datasets
from benchmarks.judging import against_peer, shape
from gpupca.bench.rows import variance_error

TABLE = "Wide and sparse rows"


@pytest.mark.parametrize("spectrum", ["1/j", "flat"])
@pytest.mark.parametrize(("d", "k"), [(3072, 96)])
def test_solve(race, report, spectrum, d, k):
    random = np.random.default_rng(0)
    planted = np.linspace(1, 0.9, d) if spectrum == "flat" else 1 / np.arange(1, d + 1)
    rows = np.sqrt(planted)[:, None] * np.linalg.qr(random.standard_normal((d, d)))[0]
    moments = gpupca.Moments("cpu").update([rows, -rows], d)
    C, pca = moments.covariance() * d, gpupca.PCA(k, ddof=0, device="cpu")
    seconds, results = race(
        {
            "gpupca": lambda: pca.fit_moments(moments).explained_variance_ * d,
            "LAPACK": lambda: scipy.linalg.eigh(C, subset_by_index=(d - k, d - 1))[0][::-1],
        },
        3,
    )
    errors = {name: variance_error(found, planted[:k]) for name, found in results.items()}
    assert errors["gpupca"] <= 1e-10
    report(TABLE, against_peer(f"solve, d={d:,}, k={k}, {spectrum} spectrum", seconds, errors))


def residual(X, pca):
    """The largest ‖Cv − λv‖ / λ₁."""
    V, values, mean = pca.components_.T, pca.explained_variance_, X.mean(axis=0)
    found = X.T @ (X @ V - mean @ V) / (X.shape[0] - 1)
    return np.linalg.norm(found - V * values, axis=0).max() / values[0]


@pytest.mark.parametrize(("words", "moments"), [(4000, True), (30_000, False)])
def test_sparse_fit(race, report, words, moments):
    X = datasets.tf_idf(words)
    seconds, results = race(
        {
            "gpupca": lambda: gpupca.PCA(50, device="cpu", moments=moments).fit(X),
            "`arpack`": lambda: sk.PCA(50, svd_solver="arpack", random_state=0).fit(X),
        },
        3,
    )
    errors = {name: residual(X, pca) for name, pca in results.items()}
    ours, theirs = (pca.explained_variance_ for pca in results.values())
    assert errors["gpupca"] <= 1e-8
    assert variance_error(ours, theirs) <= 1e-8  # small residuals need not be the top ones'
    job = f"TF-IDF, {shape(X)}, k=50" + ("" if moments else ", `moments=False`")
    report(TABLE, against_peer(job, seconds, errors))
