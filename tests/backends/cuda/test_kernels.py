"""The kernels themselves, bit for bit."""

import copy

import ml_dtypes
import numpy as np
import pytest

from gpupca import Codec
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cuda import double, sliced
from gpupca.backends.cuda.card import KERNEL_DTYPES, Block
from gpupca.compression.kernels import cuda
from gpupca.inputs import Matrix
from gpupca.sums import ARRAYS
from tests.support import reference, slicing_model
from tests.support.simulator.arrays import ndarray
from tests.support.simulator.machine import Allocation, UnownedMemory

SHAPES = [(1, 1), (127, 3), (300, 16), (515, 130), (256, 260)]
FORMS = [(dtype, planes) for dtype in ("f4", "f2", ml_dtypes.bfloat16) for planes in (1, 2)]
FORMS += [("i1", 1), ("u1", 1)]


def spanning(rng, shape, dtype):
    """Rows whose first columns reach the ends of the dtype, or barely vary."""
    dtype = np.dtype(dtype)
    if dtype.itemsize == 1:
        X = rng.integers(0, 256, shape, np.uint8)
        X[:4, 0] = [0, 127, 128, 255][: len(X)]
        return X.view(dtype)
    X = rng.standard_normal(shape) * 10 + 30
    if shape[1] > 3:
        info = ml_dtypes.finfo(dtype)
        X[:, 0] = rng.choice([-1, 0, 1], len(X)) * min(float(info.max), 3.4e38)
        X[:, 1] = rng.integers(-9, 9, len(X)) * max(float(info.smallest_subnormal), 2.0**-149)
        X[:, 2] = 1 + rng.integers(0, 2, len(X)) * float(info.eps)
        X[:, 3] = 7
    return X.astype(dtype)


@pytest.mark.parametrize(("dtype", "planes"), FORMS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_planes_match_the_model(card, rng, shape, dtype, planes):
    card.tune(sliced_tile_rows=256, segment_rows=100)
    X = spanning(rng, shape, dtype)
    cut = sliced.slices_of(card.gpu.card, Block(card.gpu.xp, card.put(X)), planes, 2**32 - 100)
    expected, sums = slicing_model.slices(X, planes, cut.planes.shape[2], 2**32 - 100)
    np.testing.assert_array_equal(cut.planes.get(), expected)
    np.testing.assert_array_equal(cut.q_sums.get(), sums)


@pytest.mark.parametrize("round_all", [False, True])
@pytest.mark.parametrize("planes", [1, 2])
def test_sums_from_planes(card, rng, planes, round_all):
    card.always_slice(round_all)
    card.tune(sliced_tile_rows=256, panel_columns=32)
    X = spanning(rng, (515, 35), "f4")
    sums = sliced.chunk_sums(card.gpu.card, Block(card.gpu.xp, card.put(X)), planes)
    error = reference.error(sums.scatter.get() / 515, reference.covariance(X))
    assert error <= reference.LIMITS["auto" if planes == 2 else "fast"]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_double_path_on_ragged_shapes(card, rng, shape, dtype):
    card.tune(double_tile_rows=100, panel_columns=48)
    X, weights = spanning(rng, shape, dtype), rng.random(shape[0])
    sums = double.chunk_sums(card.gpu.card, Block(card.gpu.xp, card.put(X)), card.put(weights))
    expected = reference.covariance(X, weights)
    assert reference.error(sums.scatter.get() / weights.sum(), expected) <= 1e-12


def test_rows_more_than_two_billion_elements_apart(simulated, rng):
    memory = np.empty((5, 2**30), np.uint8)  # only the pages that are touched exist
    X = memory[:, :8]
    X[:] = rng.integers(0, 256, X.shape)
    borrowed = Allocation(memory.size, UnownedMemory(memory.ctypes.data, memory.size, memory))
    card, rows = simulated.gpu.card, Block(simulated.gpu.xp, ndarray(X, borrowed))
    for sums in (double.chunk_sums(card, rows, None), sliced.chunk_sums(card, rows, 1)):
        assert reference.error(sums.scatter.get() / 5, reference.covariance(X)) <= 1e-12


@pytest.mark.parametrize("weights", [(1, 3), (3, 1), (0, 2), (2, 0), (0, 0), (None, 1)], ids=str)
@pytest.mark.parametrize("bad", [False, True])
def test_merge_is_the_cpus(card, rng, weights, bad):
    def sums(weight):
        rows = Matrix(1e5 + rng.random((9, 300)))
        return CPU.sums(rows, Matrix(np.full(9, weight)), "auto", None, 0)

    first, second = (None if weight is None else sums(weight) for weight in weights)
    second.scatter[299, 299] += np.inf if bad else 0
    sides = [s and s.map(card.put) for s in (first, second)]
    found, good = card.gpu.add_if_finite(*sides)
    expected, _ = CPU.add_if_finite(first, second)
    assert (bool(good), found.count) == (not bad, expected.count)
    np.testing.assert_allclose(found.mean.get(), expected.mean, rtol=1e-15)
    for name in {*ARRAYS} - {"anchor", "offset"}:
        np.testing.assert_allclose(getattr(found, name).get(), getattr(expected, name), atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("width", "k"), [(1, 1), (7, 7), (600, 10), (601, 10), (5000, 70)])
def test_lowest_is_a_stable_sort(card, rng, monkeypatch, width, k, dtype):
    monkeypatch.setattr(cuda, "SEGMENT", 600)
    costs = rng.integers(-50, 50, (3, width)).astype(dtype)
    costs[0] = np.sort(costs[0])[::-1]
    if width > k:
        costs[1, 0], costs[2, -1] = np.nan, np.inf
    kept, places = cuda.lowest(card.gpu.card, card.put(costs), k)
    expected = costs.argsort(axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(places.get(), expected)
    np.testing.assert_array_equal(kept.get(), np.take_along_axis(costs, expected, 1))


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
@pytest.mark.parametrize("size", [1, 5, 37, 70])
def test_codes_are_the_cpus(card, rng, metric, size):
    X = rng.standard_normal((203, 70)) * np.geomspace(300, 1, 70) + 10
    X[7] *= 50  # beyond the grid
    on_cpu = Codec.fit(X, size, metric, device="cpu")
    on_card, codes = copy.copy(on_cpu), on_cpu.encode(X)
    on_card._device = "auto"
    np.testing.assert_array_equal(on_card.encode(card.put(X)).get(), codes)
    decoded = on_cpu.decode(codes)
    found = on_card.decode(card.put(np.tile(codes, 2))[:, size:]).get()
    np.testing.assert_allclose(found, decoded, atol=1e-6 * np.abs(decoded).max())
