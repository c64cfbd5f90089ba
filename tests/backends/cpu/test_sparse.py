"""Moments and scores of sparse rows, by the C kernel and by SciPy."""

import numpy as np
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, Moments
from gpupca.backends.cpu import products, sparse
from gpupca.inputs.matrix import SparseMatrix
from gpupca.native import kernels
from tests.support import reference
from tests.support.reference import error


@pytest.fixture(params=kernels.available(), autouse=True)
def by_entries_alone(request, monkeypatch):
    """Small pieces on threads; and no more than a row may be made dense."""
    monkeypatch.setenv("GPUPCA_KERNEL", request.param)
    monkeypatch.setattr(sparse, "PIECE_ENTRIES", 200_000)
    monkeypatch.setattr(sparse, "MIN_WORKER_ENTRIES", 100)
    monkeypatch.setattr("gpupca.gather.pool.POOL_BYTES", 0)
    host = SparseMatrix.host

    def one_row(matrix, rows, *columns):
        assert rows.stop - rows.start == 1, "the rows were made dense"
        return host(matrix, rows, *columns)

    monkeypatch.setattr(SparseMatrix, "host", one_row)


def hard_columns(rng, n):
    X = rng.standard_normal((n, 150)) * (rng.random((n, 150)) < 0.02)
    X[:, 0] = 1e8 + rng.standard_normal(n)
    X[:, 1] = 0.1
    X[:, 2] = 0
    X[:, 3] = 0.1 * (np.arange(n) < n // 2)  # the most that is not shifted, in one long sum
    X[:, 4] = 1e6 * (np.arange(n) != 17)
    X[:, 5] = 1e5 + 1e-5 * rng.standard_normal(n)
    X[:, 149] *= 1e100
    return X


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
@pytest.mark.parametrize("weighted", [False, True])
def test_error_contract(rng, kind, weighted):
    X, weights = hard_columns(rng, 30_000), rng.integers(0, 3, 30_000) if weighted else None
    if weighted:
        X[weights == 0, :6] = 0  # rows without weight may lie anywhere
    m = Moments().update(scipy.sparse.csr_array(X).asformat(kind), weights)
    assert error(m.covariance(), reference.covariance(X, weights)) <= 1e-12
    np.testing.assert_allclose(
        m.mean[:6], np.average(np.asfortranarray(X[:, :6]), 0, weights), 1e-13
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_model_of_unsorted_and_repeated_entries(rng, dtype, index):
    parts = rng.integers(1, 9, 900).astype(dtype), rng.integers(0, 41, 900), np.arange(0, 901, 3)
    X = scipy.sparse.csr_array((parts[0], *(part.astype(index) for part in parts[1:])))
    before, dense = X.indices.copy(), X.astype(float, copy=True).toarray()
    dense = X.toarray() if dtype is bool else dense
    assert error(gpupca.covariance([X[:0], X]), reference.covariance(dense)) <= 1e-12
    pca = PCA(3).fit(dense)
    np.testing.assert_allclose(pca.transform(X), pca.transform(dense), atol=1e-5)
    np.testing.assert_array_equal(X.indices, before)


def test_model_of_the_product(rng):
    X, weights, vectors = hard_columns(rng, 500)[:, 6:99], rng.random(500), rng.random((11, 93))
    piece, mean = sparse.Piece(scipy.sparse.csr_array(X), weights), rng.random(93)
    expected = (vectors @ (X - mean).T * weights) @ (X - mean)
    np.testing.assert_allclose(products.of_sparse([piece], mean, vectors), expected, 1e-12)
    if kernels.chosen() != "numpy":
        piece.rows.indices[40] = 93
        with pytest.raises(ValueError, match="out of range"):
            products.of_sparse([piece], mean, vectors)


def test_model_of_the_product_over_many_strips_and_groups(rng):
    X = scipy.sparse.random_array((9000, 20_000), density=1e-3, format="csr", random_state=rng)
    vectors = rng.random((3, 20_000))
    found = products.of_sparse([sparse.Piece(X, np.ones(9000))], np.zeros(20_000), vectors)
    np.testing.assert_allclose(found, (X.T @ (X @ vectors.T)).T, 1e-12)


def test_scores_keep_their_digits_beside_a_large_mean(rng):
    X = hard_columns(rng, 3000)[:, :149]
    pca = PCA(5, whiten=True, standardize=True).fit(X)
    np.testing.assert_allclose(
        pca.transform(scipy.sparse.csr_array(X)), pca.transform(X), atol=1e-12
    )


def test_no_entries_at_all():
    pca = PCA(2).fit(scipy.sparse.csr_array((10, 30)))
    assert not pca.moments_.covariance().any()
    assert not pca.transform(scipy.sparse.csr_array((4, 30))).any()
