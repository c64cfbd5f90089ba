"""The NumPy path, on the kinds of rows that real embeddings have."""

import numpy as np
import pytest

import gpupca
from tests.support import reference
from tests.support.reference import error

N, D = 70_000, 20


def real_kinds():
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((N, D))
    centres = 5 * rng.standard_normal((9, D))
    kinds = {
        "two dead columns": (normal + 0.3) * np.r_[1e-33, 1e-34, np.ones(D - 2)],
        "a slow drift": normal + np.linspace(0, 3, N)[:, None],
        "a mean that appears late": normal + (np.arange(N) > N // 2)[:, None],
        "sorted": np.sort(normal, axis=0),
        "clustered": normal + centres.repeat(-(-N // 9), axis=0)[:N],
        "rectified": np.maximum(normal - np.linspace(0, 4, D), 0),
        "one vast value": normal + 1e25 * (np.arange(N) == 1001)[:, None],
    }
    hard = reference.hard_sets(rng, N, D)
    return {name: rows.astype(np.float32) for name, rows in kinds.items()} | hard


KINDS = real_kinds()


@pytest.fixture
def multiplied(monkeypatch):
    """The rows of each product, apart from the small corrections at the end."""
    monkeypatch.setenv("GPUPCA_KERNEL", "numpy")
    counts, matmul = [], np.matmul

    def counting(a, b, **options):
        counts.append(len(b) if len(b) > 100 else 0)
        return matmul(a, b, **options)

    monkeypatch.setattr(np, "matmul", counting)
    return counts


@pytest.mark.parametrize("name", [name for name in KINDS if len(KINDS[name]) == N])
def test_no_row_is_multiplied_twice(multiplied, name):
    X = KINDS[name]
    before = X.copy()
    assert error(gpupca.covariance(X), reference.covariance(X)) <= 5e-5
    assert sum(multiplied) == N
    np.testing.assert_array_equal(X, before)


def test_vast_values_that_cancel_are_still_right(multiplied, rng):
    X = np.zeros((N, D), np.float32) + rng.choice(np.float32([-1, 1]), (N, D))
    X[[1001, 1033]] = [[2.0**100], [-(2.0**100)]]
    assert error(gpupca.covariance(X), reference.covariance(X)) <= 5e-5
