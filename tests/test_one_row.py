"""Maps are prepared once, and again whenever the model changes."""

import pickle

import numpy as np
import pytest

from gpupca import PCA, Codec
from gpupca.backends.cpu.backend import CpuBackend
from tests.support.reference import correlated


@pytest.fixture
def X(rng):
    return correlated(rng, 400, 16, np.float32)


@pytest.mark.parametrize("verb", ["transform", "quantize", "encode"])
def test_later_rows_prepare_nothing(X, monkeypatch, verb):
    call = getattr(Codec.fit(X, 8) if verb == "encode" else PCA(4).fit(X), verb)
    expected, prepared, projector = call(X[:2]), [], CpuBackend.projector
    monkeypatch.setattr(CpuBackend, "projector", lambda *a: prepared.append(a) or projector(*a))
    np.testing.assert_array_equal(call(X[:2]), expected)
    assert not prepared
    call(X[:2].astype(np.float64))
    assert prepared


def negate(array):
    array *= -1


CHANGES = {
    "in place": lambda pca, X, held: negate(pca.components_),
    "by a view that was taken earlier": lambda pca, X, held: negate(held.pop()),
    "the mean": lambda pca, X, held: negate(pca.mean_),
    "assigned": lambda pca, X, held: setattr(pca, "components_", -pca.components_),
    "whiten": lambda pca, X, held: pca.set_params(whiten=True),
    "more rows": lambda pca, X, held: pca.partial_fit(X[:50] * 9),
    "another fit": lambda pca, X, held: pca.fit(X[::2] * 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("verb", ["transform", "quantize"])
def test_a_change_to_the_model_shows_in_the_next_row(X, verb, change):
    pca = PCA(4).fit(X)
    held = [pca.components_[:2].T] if "earlier" in change else []
    before = [getattr(pca, verb)(X[:1]) for _ in range(2)][1]
    CHANGES[change](pca, X, held)
    found, fresh = getattr(pca, verb)(X[:1]), pickle.loads(pickle.dumps(pca))
    assert not np.array_equal(found, before)
    np.testing.assert_array_equal(found, getattr(fresh, verb)(X[:1]))


@pytest.mark.parametrize(
    ("row", "message"),
    [(np.full((1, 16), np.nan, "f4"), "row 0 .*NaN"), (np.ones((1, 15), "f4"), "15 features")],
)
def test_each_row_is_still_checked(X, row, message):
    pca = PCA(4).fit(X)
    for call in (pca.transform, pca.quantize, Codec.fit(X, 8).encode):
        call(X[:1])
        with pytest.raises(ValueError, match=message):
            call(row)
