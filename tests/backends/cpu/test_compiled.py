"""The compiled kernel: each variant against a model, and the fits that go through it."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch

import gpupca
from gpupca import Moments
from gpupca.backends.cpu import compiled_sums, threads
from gpupca.native import kernels
from tests.support import ROOT, reference, tile_model
from tests.support.reference import correlated, error

HARD = list(reference.hard_sets(np.random.default_rng(0), 3, 1))
VARIANTS = list(filter(kernels.has_covariance, kernels.available()))
FORMATS = [np.float32, np.float16, ml_dtypes.bfloat16, np.uint8, np.int8]


@pytest.fixture(params=VARIANTS)  # pytest's header names them
def variant(request, monkeypatch):
    monkeypatch.setenv("GPUPCA_KERNEL", request.param)
    return request.param


@pytest.fixture
def rounded(monkeypatch):
    """Runs the fastest variant. Gives a function that counts the rows rounded so far."""
    if not VARIANTS:
        pytest.skip("no compiled kernel can run here")
    monkeypatch.delenv("GPUPCA_KERNEL", raising=False)
    counts, add_rows = [], kernels.extension.add_rows
    monkeypatch.setattr(
        kernels.extension, "add_rows", lambda *given: counts.append(add_rows(*given)) or counts[-1]
    )
    return lambda: sum(counts)


def by_kernel(X, scatter_floor=None, first_row=0, parts=1):
    kernel, d = kernels.chosen(), X.shape[1]
    triangle, scatter = np.zeros(kernels.extension.sizes(kernel, d)[0]), np.empty((d, d))
    floor = compiled_sums.NOTHING if scatter_floor is None else scatter_floor
    for part in range(parts):
        running = compiled_sums.Running(kernel, d, triangle, part, parts)
        rounded = running.add(X, floor, first_row)
    kernels.extension.unfold(kernel, d, triangle, compiled_sums.NOTHING, scatter)
    return scatter, running.columns, rounded


def assert_like_the_model(X, scatter_floor=None, first_row=0, parts=1):
    """To 1e-12, where one integer rounded the other way would show as 1e-6 or more."""
    found, (anchor, offset, _), rounded = by_kernel(X, scatter_floor, first_row, parts)
    expected, tiles = tile_model.scatter(X, scatter_floor, first_row)
    assert error(found, expected) <= 1e-12
    assert rounded == sum(map(len, tiles))
    np.testing.assert_array_equal(found, found.T)
    exact = X.astype(np.float64)
    np.testing.assert_array_equal(anchor, exact[0])
    gaps = offset - (exact - exact[0]).mean(axis=0)
    assert (np.abs(gaps) <= 1e-13 * np.ptp(exact, axis=0)).all()
    return tiles


def everything_is_quiet(X):
    return np.full(X.shape[1], np.inf)


@pytest.mark.parametrize("dtype", FORMATS, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize(
    ("n", "d"), [(1, 16), (2, 17), (129, 31), (255, 24), (256, 48), (777, 65), (1409, 263)]
)
def test_model_on_ragged_shapes(variant, rng, dtype, n, d):
    X = (rng.uniform(0, 120, (n, d)) * rng.random(d)).astype(dtype)
    assert_like_the_model(X, everything_is_quiet(X), first_row=2**32 - 300)
    assert_like_the_model(X[: 2**24 // d**2])


@pytest.mark.parametrize("name", HARD)
def test_model_on_hard_sets(variant, rng, name):
    X = reference.hard_sets(rng, 700, 19)[name]
    assert_like_the_model(X, everything_is_quiet(X))
    assert_like_the_model(X)


def test_model_at_the_ends_of_the_integer_range(variant, rng):
    signs = rng.choice([-1, 1], 2048)
    spike = np.tile(np.eye(256)[7], 8)
    two_spikes = spike - np.roll(spike, -1)  # in one word, so that vpmaddwd's own sum is extreme
    largest = np.finfo(np.float32).max
    columns = [signs, spike, two_spikes, signs * largest, spike * 1e-45]
    X = np.tile(np.float32([*columns, *np.negative(columns)]).T, 2)
    tiles = np.array(assert_like_the_model(X, everything_is_quiet(X)))
    products = tiles.transpose(0, 2, 1) @ tiles
    assert 0.998 * 2**31 < min(products.max(), -products.min()) <= products.max() < 2**31
    assert 32750 < min(tiles.max(), -tiles.min()) <= np.abs(tiles).max() < 2**15


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_model_at_the_ends_of_the_byte_range(variant, rng, dtype):
    ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    assert_like_the_model(ends[(rng.random((1000, 20)) < np.linspace(0, 1, 20)).astype(int)])


def test_model_with_loud_tiles_among_quiet_ones(variant, rng):
    X = correlated(rng, 3000, 270, np.float32)
    X[[5, 1000, 1100, 2999], [0, 269, 100, 7]] *= 3000
    tiles = assert_like_the_model(X, 10**5 * X[6:1000].var(axis=0, dtype=np.float64), parts=3)
    assert 7 <= len(tiles) <= 9


def test_model_on_rows_in_place(variant, rng):
    X = correlated(rng, 600, 40, np.float32)
    unaligned = np.frombuffer(b"?" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for view in (X[::-1], X[::2, 3:-5], unaligned, np.broadcast_to(X[0], X.shape)):
        assert_like_the_model(view, everything_is_quiet(view))


def test_model_survives_bad_values_and_sizes(variant, rng):
    for value in (np.nan, np.inf):
        X = correlated(rng, 300, 20, np.float32)
        X[77, 19] = value
        assert not np.isfinite(by_kernel(X, everything_is_quiet(X))[1][1, 19])
    with pytest.raises(ValueError, match="wrong size"):
        compiled_sums.Running(variant, 20, np.zeros(7)).add(X)
    with pytest.raises(ValueError, match="wrong size"):
        compiled_sums.Running(variant, 19).add(X)


def test_every_variant_gives_the_same_bits(variant, rng, monkeypatch):
    X = correlated(rng, 100_001, 27, np.float32)
    X[50_000] *= 1000
    found = gpupca.covariance(X)
    monkeypatch.setenv("GPUPCA_KERNEL", "avx2")
    np.testing.assert_array_equal(found, gpupca.covariance(X))


@pytest.mark.parametrize("name", HARD)
def test_error_contract(rounded, name):
    X = reference.long_hard_sets(120_000, 18)[name]
    expected = reference.covariance(X)
    assert error(gpupca.covariance(X), expected) <= 5e-5
    assert error(gpupca.covariance(np.array_split(X, 3)), expected) <= 5e-5


@pytest.mark.parametrize("start", [0, 256, 16_384, 119_040])
def test_a_loud_tile_is_not_rounded(rounded, rng, start):
    X = rng.standard_normal((120_000, 64), np.float32)
    X[start : start + 256] *= 3000
    assert error(gpupca.covariance(X), reference.covariance(X)) <= 2e-6
    assert rounded() == len(X) - 256


def test_repeated_tiles_do_not_err_alike(rounded, rng):
    tile = np.float32(np.sign(rng.standard_normal((256, 32))) * rng.random(32))
    expected, X = reference.covariance(tile), np.tile(tile, (200, 1))
    assert error(gpupca.covariance([X] * 20), expected) <= 1.5e-6
    assert rounded() >= 19 * len(X)


@pytest.mark.parametrize(("n", "most"), [(99_999, 2e-7), (100_000, 4e-6), (1_000_000, 1.5e-6)])
@pytest.mark.slow
def test_error_on_gaussian_rows(rounded, rng, n, most):
    X = rng.standard_normal((n, 48), np.float32)
    found, expected = gpupca.covariance(X), reference.covariance(X)
    assert error(found, expected) <= most
    assert rounded() == (0 if n < 100_000 else n)
    np.testing.assert_allclose(found.diagonal(), expected.diagonal(), rtol=2e-7)


def test_rounding_adds_no_variance_to_null_directions(rounded, rng):
    X = rng.standard_normal((100_000, 256), np.float32)
    X -= X.mean(axis=1, keepdims=True)  # as after layer normalisation
    X[:, :2] = X[:, :2].mean(axis=1, keepdims=True)
    assert np.abs(np.linalg.eigvalsh(gpupca.covariance(X))[:2]).max() < 1e-7
    assert rounded() == len(X)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, bool])
@pytest.mark.parametrize("batches", [1, 500])
def test_bytes_are_exact(rounded, rng, dtype, batches):
    X = rng.integers(0, 2 if dtype is bool else 256, (150_000, 17)).astype(dtype)
    X[1:, 0] = X.max()
    assert error(gpupca.covariance(np.split(X, batches)), reference.covariance(X)) <= 1e-12


def test_streams_and_files_are_rounded(rounded, rng, tmp_path):
    X = correlated(rng, 400_000, 16, np.float16)
    for index, part in enumerate(np.split(X, 8)):
        np.save(tmp_path / f"{index}.npy", part)
    expected = reference.covariance(X)
    assert error(gpupca.covariance(gpupca.open(tmp_path)), expected) <= 4e-6
    assert rounded() == len(X)
    assert error(gpupca.covariance(iter(np.split(X, 400))), expected) <= 4e-6
    assert 350_000 <= rounded() - len(X) <= 375_000


def test_a_failed_file_leaves_the_moments_as_they_were(rounded, rng, tmp_path):
    X = correlated(rng, 9000, 16, np.float32)
    for index, part in enumerate(np.split(X, 3)):
        np.save(tmp_path / f"{index}.npy", part.astype(np.float16) if index == 1 else part)
    moments = Moments().update(X[:10]).update(gpupca.open(tmp_path))
    seen = np.concatenate([X[:10], *gpupca.open(tmp_path)])
    X[4000, 3] = np.nan
    np.save(tmp_path / "3.npy", X)
    with pytest.raises(ValueError, match=r"row 4,000 of .*3\.npy holds NaN"):
        moments.update(gpupca.open(tmp_path))
    assert moments.count == len(seen)
    assert error(moments.covariance(), reference.covariance(seen)) <= 3e-7


def test_double_and_weights_are_never_rounded(rounded, rng):
    X = correlated(rng, 100_000, 16, np.float32)
    for moments in (Moments(precision="double").update(X), Moments().update(X, np.ones(len(X)))):
        assert error(moments.covariance(), reference.covariance(X)) <= 1e-12


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, scipy.sparse.csr_array, torch.tensor, np.int16, lambda X: X.astype(">f4")],
)
def test_any_form_of_rows_gives_the_same_bits(rounded, rng, form):
    X = np.rint(100 * correlated(rng, 100_000, 16, np.float32))
    np.testing.assert_array_equal(gpupca.covariance(form(X)), gpupca.covariance(X))


@pytest.mark.parametrize(("room", "grid"), [(9, (6, 1)), (3, (3, 2)), (0, (1, 6))])
def test_threads_share_triangles_to_save_memory(rounded, rng, monkeypatch, room, grid):
    monkeypatch.setattr(threads, "available", lambda *_: 6)
    triangle, scratch = kernels.extension.sizes(kernels.chosen(), 300)
    monkeypatch.setattr(compiled_sums, "SCRATCH_BYTES", 6 * scratch + room * 8 * triangle)
    monkeypatch.setattr(compiled_sums, "SPAN_ROWS", 8192)
    X = correlated(rng, 50_001, 300, np.float32)
    assert compiled_sums._thread_grid(*X.shape, 6) == grid
    assert error(gpupca.covariance(X), reference.covariance(X)) <= 3e-7


def test_subnormals_count_even_if_the_thread_flushes_them(rounded, rng):
    X = reference.hard_sets(rng, 40_000, 16)["subnormal"]
    expected = reference.covariance(X)
    torch.set_flush_denormal(True)
    try:
        found = gpupca.covariance(X)
        assert not X[0].sum()  # the thread's own setting is back
    finally:
        torch.set_flush_denormal(False)
    assert error(found, expected) <= 3e-7


def test_an_impossible_kernel_is_refused(monkeypatch):
    monkeypatch.setenv("GPUPCA_KERNEL", "altivec")
    with pytest.raises(ValueError, match=r"GPUPCA_KERNEL is 'altivec', but .* only .*numpy"):
        gpupca.covariance(np.ones((40_000, 16), np.float32))


@pytest.mark.slow
@pytest.mark.skipif(kernels.available() == ["numpy"], reason="no compiled kernel can run here")
def test_under_the_sanitizers(tmp_path):
    package = shutil.copytree(ROOT / "gpupca", tmp_path / "gpupca")
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    flags = "-O1 -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all"
    sources, built = package.rglob("*.c"), "native/extension.abi3.so"
    include = sysconfig.get_paths()["include"]
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        *shlex.split(flags),
        "-I",
        include,
        "-I",
        package,
        *sources,
    ]
    subprocess.run([*command, "-o", package / built], check=True)
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-qxs",
            "tests/backends/cpu",
            "tests/compression",
            "tests/solve/test_from_rows.py",
            "tests/inputs/test_damaged_sparse.py",
            "-k",
            "(model and not numpy) or bounds",
        ],
        cwd=tmp_path,
        env=os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    assert " passed" in run.stdout
