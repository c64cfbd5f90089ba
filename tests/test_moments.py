import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import gpupca
from gpupca import Moments
from gpupca.backends.cpu.backend import CPU
from tests.support import reference
from tests.support.reference import correlated, error, limit

HARD = reference.hard_sets(np.random.default_rng(1))
DTYPES = [*"?bBhHiIqQefdg", ">f4", ml_dtypes.bfloat16]


def is_long(name):
    return len(HARD[name]) > 3


@pytest.mark.parametrize("precision", ["auto", "double", "fast"])
@pytest.mark.parametrize("name", HARD)
@pytest.mark.sliced(when=lambda case: case["precision"] != "double" and is_long(case["name"]))
def test_error_contract(backend, name, precision):
    X = HARD[name]
    found = Moments(precision=precision).update(backend.put(X)).covariance()
    assert error(found, reference.covariance(X)) <= reference.LIMITS[precision]


@pytest.mark.parametrize("name", HARD)
@pytest.mark.sliced(when=lambda case: is_long(case["name"]))
@pytest.mark.slow
def test_error_contract_over_many_blocks(backend, name):
    X = reference.long_hard_sets(140_000, 5)[name]
    expected = reference.covariance(X)
    assert error(gpupca.covariance(X), expected) <= 5e-5
    assert error(gpupca.covariance(X.astype(np.float64)), expected) <= 1e-12


@pytest.mark.sliced
def test_ordinary_data_is_near_a_millionth(backend, rng):
    X = correlated(rng, 60_000, 24, np.float32)
    assert error(gpupca.covariance(X), reference.covariance(X)) <= 2e-6


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(np.dtype(dtype)))
@pytest.mark.sliced(when=lambda case: limit(case["dtype"]) > 1e-12)
def test_every_real_dtype(backend, rng, dtype):
    X = (rng.uniform(0, 100, (700, 7)) * (rng.random((700, 7)) < 0.7)).astype(dtype)
    m = Moments().update(X)
    assert error(m.covariance(), reference.covariance(X)) <= limit(dtype)
    np.testing.assert_allclose(m.mean, X.astype(np.float64).mean(axis=0), rtol=1e-6)


def test_every_finite_float16_widens_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    X = halves[np.isfinite(halves)].reshape(-1, 4)
    identity = gpupca.PCA(center=False).fit(np.diag([4.0, 3, 2, 1]))
    np.testing.assert_array_equal(identity.transform(X), X.astype(np.float32))


def test_formula_is_one_over_n(backend):
    X = [[1, 2], [3, 6], [5, 1]]
    np.testing.assert_allclose(gpupca.covariance(X), np.cov(np.transpose(X), ddof=0))
    np.testing.assert_allclose(gpupca.covariance(X, ddof=1), np.cov(np.transpose(X)))
    np.testing.assert_allclose(Moments().update(X).correlation(), np.corrcoef(np.transpose(X)))


def test_weights_count_as_repetitions(backend, rng):
    X, weights = correlated(rng, 500, 5), rng.integers(0, 4, 500)
    m = Moments().update(backend.put(X), backend.put(weights))
    assert (m.count, m.weight) == (500, weights.sum())
    assert error(m.covariance(1), np.cov(X.repeat(weights, axis=0).T)) <= 1e-12
    streamed = Moments().update(np.array_split(X, 7), weights)
    assert error(streamed.covariance(), m.covariance()) <= 1e-12


def test_rows_without_weight_may_lie_anywhere(backend, rng):
    X = 1e5 + 1e-5 * rng.standard_normal((300, 3))
    weights = np.ones(300)
    X[:120], weights[:120] = 0, 0
    m = Moments().update(np.split(X, 3), weights)
    assert error(m.covariance(), reference.covariance(X[120:])) <= 1e-12


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_bad_weight_names_its_row(backend, rng, bad):
    weights = np.ones(20)
    weights[13] = bad
    with pytest.raises(ValueError, match="row 13 has the weight"):
        Moments().update(backend.put(rng.random((20, 2))), backend.put(weights))


@pytest.mark.parametrize("length", [19, 21])
@pytest.mark.parametrize("split", [lambda X: X, lambda X: np.split(X, 2)])
def test_weights_of_another_length_raise(rng, length, split):
    m = Moments()
    with pytest.raises(ValueError, match=f"sample_weight has {length} entries"):
        m.update(split(rng.random((20, 2))), np.ones(length))
    assert m.count == 0


def test_small_total_weight_suggests_ddof_0(rng):
    m = Moments().update(rng.random((10, 2)), np.full(10, 0.1))
    with pytest.raises(ValueError, match="ddof=0"):
        m.covariance(ddof=1)
    assert np.isfinite(m.covariance(ddof=0)).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("n", [1500, 40_000])
@pytest.mark.sliced(when=lambda case: limit(case["dtype"]) > 1e-12)
def test_bad_value_names_its_row_and_changes_nothing(backend, rng, dtype, value, word, n):
    X = rng.random((n, 4)).astype(dtype)
    m = Moments().update(X[:100])
    before = m.covariance()
    X[1234, 2] = value
    for bad in (backend.put(X), np.array_split(X, 5)):
        with pytest.raises(ValueError, match=f"row 1,234 holds {word}"):
            m.update(bad)
        assert m.count == 100
        np.testing.assert_array_equal(m.covariance(), before)


def test_float64_overflow_is_not_called_nan(backend, rng):
    with pytest.raises(ValueError, match="too large"):
        Moments().update(rng.random((10, 4)) * 1e200)


def test_stream_that_fails_adds_nothing(backend, rng):
    def stream():
        yield rng.random((50, 3))
        raise OSError("gone")

    m = Moments().update(rng.random((5, 3)))
    with pytest.raises(OSError, match="gone"):
        m.update(stream())
    assert m.count == 5


def test_adding_checks_widths_and_names(rng):
    frame = pd.DataFrame(rng.random((5, 2)), columns=["a", "b"])
    with pytest.raises(ValueError, match="3 features"):
        Moments().update(frame) + Moments().update(rng.random((5, 3)))
    with pytest.raises(ValueError, match="feature names"):
        Moments().update(frame) + Moments().update(frame[["b", "a"]])


def test_sums_and_copies_are_independent(backend, rng):
    X = rng.random((40, 3))
    a = Moments().update(X[:10])
    total, twin, unpickled = Moments() + a + Moments(), copy.copy(a), pickle.loads(pickle.dumps(a))
    a.update(X[10:])
    a.mean[:] = 7
    for other in (total, twin, unpickled):
        other.update(X[10:20])
        assert error(other.covariance(), reference.covariance(X[:20])) <= 1e-12
    np.testing.assert_allclose(a.mean, X.mean(axis=0))


def test_copying_multiplies_nothing_and_copies_share_no_later_rows(rng, monkeypatch):
    X = rng.random((60, 3))
    first = Moments().update(X[:20])
    with monkeypatch.context() as patch:
        patch.delattr(type(CPU), "sums")
        second, third = copy.copy(first), copy.copy(first)
    first.update(X[20:30])
    second.update(X[30:])
    first.update(np.float32(X[:5] > 0.5))  # another dtype, which empties the pool
    rows = np.r_[X[:30], X[:5] > 0.5], np.r_[X[:20], X[30:]], X[:20]
    for moments, own in zip((first, second, third), rows, strict=True):
        assert error(moments.covariance(), reference.covariance(own)) <= 1e-7


def test_a_copy_keeps_its_rows_when_the_pool_is_filled_again(rng, monkeypatch):
    monkeypatch.setattr("gpupca.gather.pool.POOL_ROWS", 20)
    X = rng.random((50, 3))
    first = Moments().update(X[:10])
    twin = copy.copy(first)
    for part in np.split(X[10:], 4):
        first.update(part)
    assert error(twin.covariance(), reference.covariance(X[:10])) <= 1e-12
    assert error(first.covariance(), reference.covariance(X)) <= 1e-12


def test_empty_moments_have_no_mean():
    m = Moments().update(np.empty((0, 3))).update([])
    assert (m.count, m.weight) == (0, 0)
    with pytest.raises(ValueError, match="no rows"):
        m.covariance()


@pytest.mark.sliced
def test_same_bits_every_time_even_if_read_on_the_way(backend, rng):
    parts = np.array_split(correlated(rng, 90_000, 6, np.float32), 9)
    read = Moments()
    for part in parts:
        read.update(part).covariance()
    np.testing.assert_array_equal(read.covariance(), gpupca.covariance(iter(parts)))


@pytest.mark.sliced
def test_batches_may_change_dtype_and_reuse_their_buffer(backend, rng):
    X = rng.integers(0, 100, (900, 4))
    m = Moments()
    for part, dtype in zip(np.split(X, 3), (np.float32, np.float64, np.uint8), strict=True):
        buffer = part.astype(dtype)
        m.update(buffer)
        buffer[:] = 0
    assert error(m.covariance(), reference.covariance(X)) <= 5e-5


def test_concurrent_fits_leave_blas_threads_alone(rng):
    X = rng.standard_normal((60_000, 64), dtype=np.float32)
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(3) as pool:
        before = threadpoolctl.threadpool_info()
        results = list(pool.map(gpupca.covariance, [X] * 9))
        assert threadpoolctl.threadpool_info() == before
    assert all(np.array_equal(result, results[0]) for result in results)


def test_impossible_width_is_refused_with_its_size(backend):
    with pytest.raises(
        MemoryError, match=r"24,000\.0 GB" if backend.kind == "numpy" else r"48,000\.0 GB"
    ):
        Moments().update(np.zeros((1, 1_000_000), np.float32))


@st.composite
def samples(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, d = draw(st.integers(2, 900)), draw(st.integers(1, 9))
    X = correlated(rng, n, d, offset=draw(st.sampled_from([0, 1, 1e3])))
    cuts = sorted(draw(st.lists(st.integers(0, n), max_size=5)))
    return X.astype(draw(st.sampled_from([np.float32, np.float64]))), cuts, rng


@given(samples())
@example((HARD["drifting"], [300, 300, 2000], None))
@pytest.mark.sliced
def test_any_batching(backend, sample):
    X, cuts, _ = sample
    assert error(gpupca.covariance(np.split(X, cuts)), reference.covariance(X)) <= limit(X.dtype)


@given(samples())
@example((HARD["drifting"], [300, 2000], np.random.default_rng(0)))
@pytest.mark.sliced
def test_merging_in_any_order(backend, sample):
    X, cuts, rng = sample
    parts = [Moments().update(part) for part in np.split(X, cuts)]
    rng.shuffle(parts)
    merged = sum(parts, Moments())
    assert merged.count == len(X)
    assert error(merged.covariance(), reference.covariance(X)) <= limit(X.dtype)


@given(samples(), st.integers(-(2**15), 2**15))
@example((HARD["gaussian"], [], None), 1000)
@pytest.mark.sliced
def test_shifting_changes_nothing(backend, sample, shift):
    X = np.round(sample[0] * 64) / 64  # so that the shift is exact
    assert error(gpupca.covariance(X + shift), reference.covariance(X)) <= limit(X.dtype)


@given(samples())
def test_rotating_the_rows_rotates_the_covariance(backend, sample):
    X, _, rng = sample
    X = (X - X.mean(axis=0)).astype(np.float64)
    Q = np.linalg.qr(rng.standard_normal((X.shape[1],) * 2))[0]
    C = gpupca.covariance(X)
    np.testing.assert_allclose(gpupca.covariance(X @ Q), Q.T @ C @ Q, atol=1e-12 * C.trace())


@pytest.mark.parametrize("weighted", [False, True])
def test_second_moment_and_tensors(backend, rng, weighted):
    X, weights = correlated(rng, 300, 7, offset=3), rng.random(300) if weighted else None
    X[:, 2] = 5
    m = Moments().update(backend.put_tensor(torch.from_numpy(X)), weights)
    expected = np.average(X[:, :, None] * X[:, None], axis=0, weights=weights)
    assert error(m.second_moment(), expected) <= 1e-12
    for matrix in (m.second_moment, m.correlation, partial(m.covariance, 1)):
        before, tensor = matrix(), matrix(as_tensor=True)
        assert (tensor.dtype, tensor.is_cuda) == (torch.float64, backend.device != "cpu")
        np.testing.assert_allclose(tensor.cpu(), before, rtol=1e-14)
        tensor.zero_()
        np.testing.assert_array_equal(matrix(), before)
    assert m.across_ranks().count == 300
    with pytest.raises(ValueError, match="overflow"):
        Moments().update([[1e200]]).second_moment()
