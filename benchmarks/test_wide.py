"""Many columns, and sparse rows."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import sklearn.decomposition as sk

import gpupca
from benchmarks import datasets
from benchmarks.test_cpu import against_peer
from gpupca.bench.rows import variance_error


@pytest.mark.parametrize("spectrum", ["falling as 1/j", "flat"])
def test_solve(race, report, spectrum):
    d, k, random = 4096, 128, np.random.default_rng(0)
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
    report(
        "Solve, d=4,096, k=128, against LAPACK's subset solver",
        against_peer(spectrum, seconds, errors),
    )


def sparse_rows(source):
    """TF-IDF of the glosses with a vocabulary of some size, or (n, d, density) of uniform noise."""
    if isinstance(source, int):
        return datasets.tf_idf(source)
    n, d, density = source
    random, count = np.random.default_rng(0), round(d * density)
    gap = d // count  # one entry in each stretch of columns
    columns = random.integers(0, gap, (n, count), np.int32) + gap * np.arange(count, dtype=np.int32)
    starts = np.arange(n + 1, dtype=np.int32) * np.int32(count)
    return scipy.sparse.csr_array((random.random(n * count), columns.ravel(), starts), (n, d))


def label(source, X, moments):
    kind = "TF-IDF" if isinstance(source, int) else "noise"
    share = X.nnz / X.shape[0] / X.shape[1]
    return f"{kind}, {X.shape[0]:,} × {X.shape[1]:,} at {100 * share:.2g}%" + (
        "" if moments else ", `moments=False`"
    )


def residual(X, pca):
    """The largest ‖Cv − λv‖ / λ₁."""
    V, values, mean = pca.components_.T, pca.explained_variance_, X.mean(axis=0)
    found = X.T @ (X @ V - mean @ V) / (X.shape[0] - 1)
    return np.linalg.norm(found - V * values, axis=0).max() / values[0]


@pytest.mark.parametrize(
    ("source", "moments"),
    [
        (4000, True),
        (30_000, False),
        ((50_000, 4000, 0.03), True),
    ],
    ids=str,
)
def test_sparse_fit(race, report, source, moments):
    X = sparse_rows(source)
    seconds, results = race(
        {
            "gpupca": lambda: gpupca.PCA(50, device="cpu", moments=moments).fit(X),
            "arpack": lambda: sk.PCA(50, svd_solver="arpack", random_state=0).fit(X),
        },
        3 if isinstance(source, int) else 1,
    )
    errors = {name: residual(X, pca) for name, pca in results.items()}
    report(
        "Sparse fit, k=50, against arpack", against_peer(label(source, X, moments), seconds, errors)
    )


def test_sparse_counts(race, report):
    """float32, with 30 clusters that each favour a tenth of the columns."""
    X, random = sparse_rows((50_000, 30_000, 0.01)), np.random.default_rng(1)
    rates = np.where(random.random((30, X.shape[1])) < 0.1, 6, 0.5)
    clusters = random.integers(30, size=X.shape[0]).repeat(np.diff(X.indptr))
    X.data = np.float32(1 + random.poisson(rates[clusters, X.indices]))
    seconds, results = race(
        {
            "gpupca": lambda: gpupca.PCA(50, device="cpu", moments=False).fit(X),
            "arpack": lambda: sk.PCA(50, svd_solver="arpack", random_state=0).fit(X),
        },
        1,
    )
    errors = {name: residual(X.astype(np.float64), pca) for name, pca in results.items()}
    job = "float32 counts in 30 clusters, 50,000 × 30,000 at 1%, `moments=False`"
    report("Sparse fit, k=50, against arpack", against_peer(job, seconds, errors))
