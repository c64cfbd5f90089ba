"""No sparse matrix makes compiled code leave its bounds. This also runs under the sanitizers."""

from contextlib import suppress

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupca import PCA, Codec, Index, Moments, diagnostics

S = scipy.sparse.random(60, 24, 0.08, "csr", random_state=0)
WIDE = scipy.sparse.random(2100, 4200, 0.0005, "csr", random_state=0)
DENSE = np.float32(S.toarray() + 1)
FITTED, CODEC = PCA(3).fit(S), Codec.fit(DENSE, 8, "l2", clusters=5)
CALLS = [
    FITTED.transform,
    FITTED.score,
    Moments().update,
    PCA(2, missing="mean", normalize=True).fit,
    CODEC.encode,
    lambda X: diagnostics.hotelling_t2(FITTED, X),
]
FIELDS = {"csr": ["indices", "indptr"], "csc": ["indices", "indptr"], "bsr": ["indices", "indptr"]}


@settings(max_examples=150)
@given(st.sampled_from([*FIELDS, "coo"]), st.sampled_from(CALLS), st.data())
def test_indices_out_of_bounds_are_refused(layout, call, data):
    X = S.asformat(layout, copy=True)
    assert X.has_canonical_format in (True, False)  # which SciPy then remembers, and trusts
    name = data.draw(st.sampled_from(FIELDS.get(layout, ["row", "col"])))
    array, how = (
        getattr(X, name),
        data.draw(st.sampled_from([-1, -(2**31), 4000, 2**31 - 1, "cut"])),
    )
    if how == "cut":
        setattr(X, name, array[:-1])
    else:
        array[data.draw(st.integers(0, len(array) - 1))] = how
    with pytest.raises(ValueError, match="sparse matrix is damaged"):
        call(X)


def test_the_row_that_is_out_of_bounds_is_named():
    X = WIDE.copy()
    X.indices[X.indptr[2000]] = 4200
    row = np.searchsorted(X.indptr, X.indptr[2000], "right") - 1
    with pytest.raises(ValueError, match=f"row {row:,} has the index 4,200, outside 0 to 4,199"):
        PCA(2, moments=False).fit(X)


@settings(max_examples=60)
@given(st.binary(max_size=800), st.sampled_from([1, 7, 10**6]), st.sampled_from([1, 3, 2**40]))
def test_any_codes_and_counts_stay_in_bounds(content, k, probes):
    codes = np.frombuffer(content[: len(content) // 8 * 8], np.uint8).reshape(-1, 8)
    rows = CODEC.search(DENSE[:3], codes[::-1], k)[1]
    assert rows.shape == (3, min(k, len(codes)))
    assert ((rows >= 0) & (rows < len(codes))).all()
    with suppress(UserWarning):
        found = Index(CODEC).add(DENSE[: len(codes)]).search(DENSE[0], k, probes=probes)[1]
        assert len(set(found)) == min(k, len(codes), len(DENSE))
