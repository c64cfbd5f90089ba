"""Sparse counts, of cells by genes, to 50 components; and the same by scikit-learn."""

import numpy as np
import scipy.sparse
import sklearn.decomposition

import gpupca

CELLS, GENES, CELL_TYPES, READS = 6000, 5000, 60, 150

# Made-up counts: each type of cell has its own rate for each gene.
random = np.random.default_rng(0)
rates = random.lognormal(0, 1, GENES) * random.lognormal(0, 1.5, (CELL_TYPES, GENES))
genes = np.concatenate(
    [random.choice(GENES, CELLS // CELL_TYPES * READS, p=rate / rate.sum()) for rate in rates]
)
cells = np.arange(CELLS).repeat(READS)
counts = scipy.sparse.csr_array((np.ones(len(genes)), (cells, genes)), shape=(CELLS, GENES))
X = counts.log1p()

# Neither the centred rows nor their covariance is ever formed.
pca = gpupca.PCA(50, moments=False)
scores = pca.fit_transform(X)

theirs = sklearn.decomposition.PCA(50, svd_solver="arpack", random_state=0).fit(X)
signs = np.sign((pca.components_ * theirs.components_).sum(axis=1))
print(f"50 components keep {pca.explained_variance_ratio_.sum():.1%} of the variance")
print("largest difference from scikit-learn's scores:")
print(f"{np.abs(scores - signs * theirs.transform(X)).max():.1e}")
