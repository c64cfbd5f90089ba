"""What is particular to the CUDA backend: waits, streams, memory, and its fallbacks."""

import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

from gpupca import PCA, Moments
from gpupca.backends.cuda import blas, double, paths, sliced
from gpupca.backends.torch import products
from tests.support import reference
from tests.support.reference import assert_same_fit, correlated, error
from tests.support.simulator import cublas, machine, tensors
from tests.support.simulator.machine import state

SMALL = {"sliced_tile_rows": 256, "double_tile_rows": 100, "panel_columns": 16, "segment_rows": 48}


def contract_error(place, X, precision="auto"):
    m = Moments(precision=precision).update(place.put(X))
    return error(m.covariance(), reference.covariance(X))


@pytest.mark.parametrize("precision", ["auto", "double", "fast"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.uint8])
@pytest.mark.parametrize(("n", "d"), [(257, 1), (1999, 37), (1024, 132)])
def test_many_chunks_tiles_and_panels(card, rng, n, d, dtype, precision):
    card.always_slice()
    card.tune(**SMALL, scratch_bytes=400_000)
    X = (correlated(rng, n, d) * 5 + 60 + np.linspace(0, 9, n)[:, None]).clip(0, 127).astype(dtype)
    allowed = 1e-12 if X.itemsize == 1 else reference.LIMITS[precision]
    assert contract_error(card, X, precision) <= allowed


@pytest.mark.parametrize(("precision", "allowed"), [("auto", 1e-6), ("fast", 2e-4)])
@pytest.mark.slow
def test_slicing_error_shrinks_with_rows(card, rng, precision, allowed):
    card.always_slice()
    gaussian = rng.standard_normal((400_000, 8), dtype=np.float32)
    assert contract_error(card, gaussian, precision) <= allowed
    assert contract_error(card, gaussian[rng.integers(0, 10, 400_000)], precision) <= allowed


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
def test_longest_tile_at_the_ends_of_the_range(card, dtype):
    card.always_slice()
    card.tune(sliced_tile_rows=1 << 20)
    low, high = (0, 255) if dtype == np.uint8 else (-128, 127)
    X = np.tile(np.array([low, high, low, high], dtype), (2 * 65_536, 1))
    X[::65_536] = high, low, low + 1, high - 1
    # Bytes are exact. Floats at the ends of their range carry only the rounding of the scale.
    assert contract_error(card, X) <= (1e-12 if X.itemsize == 1 else 2**-23)


def two_rows_a_column(d):
    """All other values lie 0.15 of a step from 0, so that four roundings may each be 0.85 out."""
    X = np.where(np.eye(d), 1, 0.15 / 32_639)
    return np.float32(np.vstack([X, -X]))


def test_columns_that_two_rows_hold_are_not_rounded(card):
    card.always_slice(round_all=False)
    assert contract_error(card, two_rows_a_column(160)) <= 1e-12
    card.always_slice(round_all=True)
    assert contract_error(card, two_rows_a_column(160)) > reference.LIMITS["auto"]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("precision", ["auto", "fast"])
def test_only_the_coarse_column_of_a_tile_is_taken_in_float64(card, rng, precision, masked):
    card.always_slice(round_all=False)
    card.tune(**SMALL)
    X, mask = np.float32(rng.random((1000, 6)) + 50), np.arange(1000) % 5 >= masked
    X[601, 2], X[~mask] = 1000, 1e30
    weights = card.put(mask) if masked else None
    found = Moments(precision=precision).update(card.put(X), weights).covariance()
    expected = reference.covariance(X[mask])
    errors = np.abs(found - expected) / np.sqrt(np.outer(*[expected.diagonal()] * 2))
    assert errors.max() <= reference.LIMITS[precision]
    # The other tiles of that column are rounded by their own small ranges.
    assert errors[2].max() < 0.1 * errors[3:, :2].max()


@pytest.mark.parametrize("precision", ["auto", "fast"])
def test_hard_rows_with_some_columns_rounded_and_some_not(card, rng, precision):
    card.always_slice(round_all=False)
    card.tune(sliced_tile_rows=1024)
    for name, X in reference.hard_sets(rng).items():
        assert contract_error(card, X, precision) <= reference.LIMITS[precision], name


@pytest.mark.parametrize("in_batches", [False, True])
def test_earlier_rows_let_a_tile_be_rounded_and_have_other_dither(card, in_batches):
    """With the same dither, each copy of the rows would add the same error."""
    card.always_slice(round_all=False)
    X = np.pad(two_rows_a_column(16), [(0, 224), (0, 0)])
    card.tune(transfer_bytes=X.nbytes)
    m = Moments().update([card.put(X)] * 200 if in_batches else np.tile(X, (200, 1)))
    assert 1e-9 < error(m.covariance(), reference.covariance(X)) <= 5e-6


def test_host_rows_cross_in_blocks_of_their_own_dtype(card, rng):
    card.tune(transfer_bytes=3000)
    X = correlated(rng, 1111, 9, np.float16)
    pca = PCA(4).fit(X)
    if card.kind == "simulated":
        pca.transform(X[:1])  # which uploads the matrix
        state.uploaded.clear()
        PCA(4).fit(X)
    assert_same_fit(pca, PCA(4, device="cpu").fit(X), 1e-5)
    np.testing.assert_allclose(pca.transform(X), (X - pca.mean_) @ pca.components_.T, atol=1e-5)
    if card.kind == "simulated":
        assert len(state.uploaded) >= 14
        assert set(state.uploaded) == {X.dtype}
        assert not state.in_flight


@pytest.mark.parametrize(("owner", "method"), [("Stream", "wait_event"), ("Event", "synchronize")])
def test_simulator_notices_a_missing_wait(simulated, rng, monkeypatch, owner, method):
    simulated.tune(transfer_bytes=3000)
    monkeypatch.setattr(getattr(machine, owner), method, lambda *args: None)
    with pytest.raises(AssertionError, match=r"races|in flight"):
        Moments().update(rng.random((1000, 4)))


def test_tensors_use_their_own_stream_and_allocator(simulated, rng):
    tensor = simulated.put_tensor(torch.from_numpy(correlated(rng, 50, 4)))
    state.streams_used.clear()
    state.limit = 0
    PCA(2).fit(tensor).transform(tensor)
    assert state.streams_used == {tensors.STREAM}


@pytest.mark.cuda
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_waits_for_work_queued_on_a_side_stream(card):
    with torch.cuda.stream(torch.cuda.Stream()):
        Moments().update(torch.ones(4096, 8, device="cuda"))
        rows = torch.zeros(4096, 8, device="cuda")
        torch.cuda._sleep(10**8)
        rows += 3
        assert (Moments().update(rows).mean == 3).all()


@pytest.mark.parametrize("slicing", [False, True])
def test_out_of_memory_shrinks_the_block(simulated, rng, slicing):
    if slicing:
        simulated.always_slice()
    X = correlated(rng, 50_000, 16, np.float32)
    expected = PCA(3).fit(X)
    state.limit = X.nbytes // 3
    with pytest.warns(RuntimeWarning, match="smaller blocks"):
        pca = PCA(3).fit(X)
    with pytest.warns(RuntimeWarning, match="smaller blocks"):
        scores = pca.transform(X)
    assert_same_fit(pca, expected, 1e-5)
    np.testing.assert_allclose(scores, (X - pca.mean_) @ pca.components_.T, atol=1e-5)


@pytest.mark.parametrize("precision", ["auto", "double", "fast"])
@pytest.mark.parametrize("order", "CF")
def test_scratch_stays_in_its_budget(simulated, rng, precision, order):
    """The default budget at d = 4,096, with d and the tiles a sixteenth and the bytes a 256th."""
    simulated.always_slice()
    default = simulated.gpu.card.tuning
    sizes = ("sliced_tile_rows", "double_tile_rows", "panel_columns")
    simulated.tune(
        scratch_bytes=default.scratch_bytes // 256, **{s: getattr(default, s) // 16 for s in sizes}
    )
    rows = simulated.put(np.asarray(correlated(rng, 7000, 256, np.float32), order=order))
    m = Moments(precision=precision).update(rows[:300])
    state.peak = 0
    m.update(rows)
    assert state.peak - rows.nbytes <= 2**30 / 256


def test_half_precision_is_projected_without_a_whole_copy(simulated, rng):
    simulated.tune(map_bytes=100_000)
    rows = simulated.put(correlated(rng, 20_000, 32, np.float16))
    pca = PCA(2).fit(rows[:100])
    state.peak = 0
    scores = pca.transform(rows)
    assert state.peak - rows.nbytes - scores.nbytes < 150_000


def test_eigensolve_falls_back_to_the_host(card, rng, monkeypatch):
    def fail(matrix):
        raise np.linalg.LinAlgError("no convergence")

    X = correlated(rng, 100, 4)
    monkeypatch.setattr(card.gpu.xp.linalg, "eigh", fail)
    with pytest.warns(RuntimeWarning, match="cuSOLVER failed"):
        assert_same_fit(PCA().fit(X), PCA(device="cpu").fit(X), 1e-12)


def corrupt_products(monkeypatch, change, only_type=None):
    def corrupt(product):
        def broken(*args):
            named = dict(zip(product.__code__.co_varnames, args, strict=False))
            if only_type in (None, named["Atype"]):
                change(named)
            product(**named)

        monkeypatch.setattr(sys.modules["cupy"].cuda.cublas, product.__name__, broken)

    corrupt(cublas.gemmStridedBatchedEx)
    corrupt(cublas.gemmEx)


def test_a_refused_batch_is_multiplied_a_tile_at_a_time(card, rng, monkeypatch):
    binding, refused = card.gpu.xp.cuda.cublas, []
    batched = binding.gemmStridedBatchedEx

    def refuse_int8(*args):
        if args[8] != 3:
            return batched(*args)
        refused.append(args[20])
        raise binding.CUBLASError(cublas.NOT_SUPPORTED)

    card.always_slice()
    card.tune(**SMALL)
    rows = card.put(correlated(rng, 1000, 37, np.float32))
    expected = Moments().update(rows).covariance()
    monkeypatch.setattr(card.gpu, "paths", paths.Paths(card.gpu.card))  # which checks afresh
    monkeypatch.setattr(binding, "gemmStridedBatchedEx", refuse_int8)
    np.testing.assert_array_equal(Moments().update(rows).covariance(), expected)
    assert (card.gpu.paths.fault, refused[-1]) == (None, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a.update(k=a["k"] - 64), "were wrong"),
        (lambda a: a.update(strideB=0), "were wrong"),
        (lambda a: a.update(m=a["n"]), "were wrong"),
        (lambda a: a.update(strideB=a["strideB"] * (a["k"] > 128)), "was off by"),
        (lambda a: a.update(computeType=0), "refused"),
    ],
    ids=["short sums", "later tiles", "later panels", "short tiles", "refusal"],
)
def test_guard_warns_once_and_uses_double(simulated, rng, monkeypatch, change, message):
    simulated.always_slice()
    corrupt_products(monkeypatch, change, only_type=3)
    X = correlated(rng, 600, 20, np.float32)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        errors = [contract_error(simulated, X) for _ in range(2)]
    assert len(caught) == 1
    assert max(errors) <= 1e-12


def test_guard_notices_sums_that_are_rounded_as_floats(simulated, monkeypatch):
    def rounded(xp, a, b, out, **flips):
        multiply(xp, a, b, out, **flips)
        out[...] = out.astype(np.float32).astype(out.dtype)

    multiply = blas.multiply
    monkeypatch.setattr(blas, "multiply", rounded)
    with pytest.warns(RuntimeWarning, match="integer sums of a test product were wrong"):
        assert not simulated.gpu.paths._trusted()


@pytest.mark.cuda
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_products_of_the_usual_size_are_exact(card, rng):
    """cuBLAS picks its kernel by shape, and the guard's shapes are small."""
    tuning, xp = card.gpu.card.tuning, card.gpu.xp
    tiles = rng.integers(
        -128, 100, (2, 2 * tuning.panel_columns + 16, tuning.sliced_tile_rows), "i1"
    )
    found = xp.empty((2, tiles.shape[1], tiles.shape[1]), np.int32)
    blas.lower_products(xp, card.put(tiles), found, tuning.panel_columns, by_column=True)
    wide = tiles.astype(np.float64)
    np.testing.assert_array_equal(np.tril(found.get()), np.tril(wide @ wide.mT))


def test_cublas_short_of_memory_does_not_turn_slicing_off(simulated, rng, monkeypatch):
    def fail_once(arguments):
        if failures:
            raise failures.pop()

    simulated.always_slice()
    failures = [cublas.CUBLASError(cublas.ALLOC_FAILED)]
    corrupt_products(monkeypatch, fail_once, only_type=3)
    with pytest.warns(RuntimeWarning, match="smaller blocks"):
        assert 1e-9 < contract_error(simulated, correlated(rng, 600, 20, np.float32)) <= 5e-5


def test_refusal_after_the_guard_also_falls_back(simulated, rng, monkeypatch):
    simulated.always_slice()
    X = correlated(rng, 600, 20, np.float32)
    assert contract_error(simulated, X) > 1e-9
    corrupt_products(monkeypatch, lambda a: a.update(computeType=0), only_type=3)
    with pytest.warns(RuntimeWarning, match="refused"):
        assert contract_error(simulated, X) <= 1e-12


@pytest.mark.parametrize("precision", ["auto", "double"])
@pytest.mark.parametrize("fault", ["batch stride", "leading dimension", "transpose"])
def test_a_broken_stride_or_transpose_is_noticed(simulated, rng, monkeypatch, precision, fault):
    simulated.always_slice()
    simulated.tune(sliced_tile_rows=256, double_tile_rows=256, panel_columns=512)
    X = correlated(rng, 512, 256 if precision == "double" else 128, np.float32)  # square tiles
    assert contract_error(simulated, X, precision) <= 5e-5
    if fault == "transpose":
        for path in (double, sliced):
            monkeypatch.setattr(
                path,
                "lower_products",
                lambda xp, tiles, *rest, by_column: blas.lower_products(
                    xp, xp.asarray(tiles.get().mT.copy()), *rest, by_column=by_column
                ),
            )
    else:
        corrupt_products(
            monkeypatch, lambda a: a.update(strideA=0) if fault == "batch stride" else None
        )
        if fault == "leading dimension":
            rows = double.Block.__init__

            def halve_the_stride(self, xp, block):
                rows(self, xp, block)
                self.arguments = (block, self.d // 2, self.n, self.d)

            monkeypatch.setattr(double.Block, "__init__", halve_the_stride)
    assert contract_error(simulated, X, precision) > 1e-2


@pytest.mark.parametrize(
    ("capability", "n", "d", "dtype", "precision", "planes"),
    [
        ((9, 0), 4_000_000, 1024, "f4", "auto", 2),
        ((9, 0), 4_000_000, 1024, "f2", "fast", 1),
        ((9, 0), 4_000_000, 1024, "u1", "double", 1),
        ((9, 0), 4_000_000, 1024, "f4", "double", 0),
        ((9, 0), 4_000_000, 1024, "f8", "fast", 0),
        ((9, 0), 4_000_000, 32, "f4", "auto", 0),
        ((9, 0), 256, 1024, "f4", "auto", 0),
        ((8, 9), 256, 1024, "f4", "auto", 2),
        ((8, 9), 10, 4096, "f4", "auto", 0),
        ((7, 0), 4_000_000, 1024, "f4", "auto", 0),
    ],
)
def test_choice_of_path(simulated, capability, n, d, dtype, precision, planes):
    simulated.gpu.card.capability = capability
    with simulated.gpu.scope():
        assert paths.Paths(simulated.gpu.card).choose(n, d, np.dtype(dtype), precision) == planes


@pytest.mark.parametrize(
    ("model", "is_fast"),
    [
        *((name, False) for name in ("H20", "H20-3e", "H800", "H800 PCIe")),
        *((name, True) for name in ("H200", "GH200 480GB", "H100 80GB HBM3")),
    ],
)
def test_fast_float64_is_not_taken_from_the_capability_alone(
    simulated, monkeypatch, model, is_fast
):
    card = simulated.gpu.card
    card.model = f"NVIDIA {model}"
    assert (simulated.gpu.paths.choose(4_000_000, 32, np.dtype("f4"), "auto") == 0) == is_fast
    properties = SimpleNamespace(name=card.model, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert products._has_fast_float64.__wrapped__(torch.device("cuda:0")) == is_fast
