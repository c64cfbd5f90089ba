"""Missing cells, outlier scores, and the check of a sparse matrix."""

import numpy as np
import sklearn.decomposition as sk
from sklearn.impute import SimpleImputer

import gpupca
from benchmarks import datasets
from benchmarks.test_pipelines import TABLE, row
from benchmarks.test_wide import sparse_rows
from gpupca.inputs.sparse_checks import checked_csr


def test_missing_cells(race, report):
    X = datasets.real("glosses", 1_000_000)
    X.flat[np.random.default_rng(0).integers(X.size, size=X.size // 20)] = np.nan
    jobs = {
        "gpupca": lambda: gpupca.PCA(64, device="cpu", missing="mean").fit(X),
        "scikit-learn": lambda: sk.PCA(64).fit(SimpleImputer().fit_transform(X)),
    }
    job = "fit of 1,000,000 glosses with 5% missing"
    report(TABLE, row(job, "`SimpleImputer`, then scikit-learn's `PCA`", race(jobs, 1)[0]))


def test_outlier_scores(race, report):
    X, measures = datasets.real("glosses", 500_000), gpupca.diagnostics
    pca = gpupca.PCA(64, device="cpu").fit(X)

    def both():
        return measures.hotelling_t2(pca, X), measures.reconstruction_error(pca, X)

    seconds, _ = race({"both": both, "transform": lambda: pca.transform(X)}, 5, 256 * len(X))
    report(TABLE, row("both outlier scores of 500,000 glosses, k=64", "`transform`", seconds))


def test_checking_sparse_rows(race, report):
    pca = gpupca.PCA(50, device="cpu").fit(X := sparse_rows((50_000, 2000, 0.03)))
    seconds, _ = race({"check": lambda: checked_csr(X), "transform": lambda: pca.transform(X)})
    report(TABLE, row("checking 3,000,000 sparse entries", "their `transform`, k=50", seconds))
