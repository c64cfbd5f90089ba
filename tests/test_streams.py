"""Batches that are multiplied on other threads, while their caller goes on."""

import copy
import os
import threading
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpupca
from gpupca import PCA, Moments
from gpupca.backends.cpu import compiled_sums, convert, threads
from gpupca.gather import pool
from gpupca.native import kernels
from gpupca.torch import PCALayer
from tests.support import reference
from tests.support.reference import correlated, error

compiled = pytest.mark.skipif(not kernels.has_covariance(), reason="no compiled kernel")


@pytest.fixture(autouse=True)
def _short_pools(monkeypatch):
    """Of 256 rows, which batches of up to 600 rows of 16 columns go through."""
    monkeypatch.setattr(pool, "KERNEL_VALUES", 256 * 16)
    monkeypatch.setattr(pool, "KERNEL_BATCH_VALUES", 600 * 16)
    monkeypatch.setattr(threads, "available", lambda *_: 3)
    monkeypatch.setattr(compiled_sums, "MIN_WORKER_PRODUCTS", 1)


@given(
    st.lists(st.tuples(st.integers(1, 900), st.sampled_from("..brc")), min_size=1, max_size=12),
    st.sampled_from([np.float16, np.float32, np.float64]),
)
def test_bad_batches_reads_and_copies_change_no_bits(steps, dtype):
    X = correlated(np.random.default_rng(0), sum(n for n, _ in steps), 16, dtype)
    batches = np.split(X, np.cumsum([n for n, _ in steps])[:-1])
    plain, troubled, buffer = Moments(), Moments(), np.empty((900, 16), dtype)
    for batch, (n, trouble) in zip(batches, steps, strict=True):
        plain.update(batch)
        buffer[:n] = batch
        if trouble == "b":  # in the last row, so after any pool that the batch has filled
            buffer[n - 1, 15] = np.nan
            with pytest.raises(ValueError, match=f"row {n - 1} .*NaN"):
                troubled.update(buffer[:n])
            buffer[:n] = batch
        twin = copy.copy(troubled)
        troubled.update(buffer[:n])
        if trouble == "c":
            twin.update(buffer[:n] + 1)
        buffer[:] = np.inf
        if trouble == "r":
            troubled.covariance()
    assert troubled.count == len(X)
    np.testing.assert_array_equal(troubled.covariance(), plain.covariance())
    if len(X) > 1:
        assert error(plain.covariance(), reference.covariance(X)) <= reference.limit(dtype)


def holding_helpers(monkeypatch, then=lambda: None):
    """Helpers stop before the kernel. Gives events: that one has, and to let them go on."""
    add_rows, is_held, go = kernels.extension.add_rows, threading.Event(), threading.Event()

    def held(*given):
        if threading.current_thread() is not threading.main_thread():
            is_held.set()
            assert go.wait(60)
            then()
        return add_rows(*given)

    monkeypatch.setattr(kernels.extension, "add_rows", held)
    return is_held, go


@compiled
@pytest.mark.parametrize("kind", ["PCA", "Moments", "PCALayer"])
@pytest.mark.usefixtures("without_doubts")  # or the first rows would be looked at
def test_a_call_returns_before_its_rows_are_multiplied(rng, monkeypatch, kind):
    X, (is_held, go) = correlated(rng, 300, 16, np.float32), holding_helpers(monkeypatch)
    buffer = X.copy()
    fed = {
        "PCA": lambda: PCA(2).partial_fit(buffer),
        "Moments": lambda: Moments().update(buffer),
        "PCALayer": lambda: (layer := PCALayer(16, 2), layer.update(torch.from_numpy(buffer)))[0],
    }[kind]()
    assert is_held.wait(60)
    buffer[:] = 0
    go.set()
    fed = fed.to_pca() if kind == "PCALayer" else fed
    assert error(getattr(fed, "moments_", fed).covariance(), reference.covariance(X)) <= 1e-6


@compiled
@pytest.mark.usefixtures("without_doubts")  # or the first rows would be looked at
def test_rows_that_a_helper_failed_on_are_not_lost(rng, monkeypatch):
    def fail():
        raise MemoryError

    X, (is_held, go) = correlated(rng, 300, 16, np.float32), holding_helpers(monkeypatch, fail)
    moments = Moments().update(X)
    assert is_held.wait(60)
    go.set()
    assert error(moments.covariance(), reference.covariance(X)) <= 1e-6


@compiled
@pytest.mark.usefixtures("without_doubts")  # or the first rows would be looked at
def test_a_child_multiplies_the_rows_that_a_helper_held_at_the_fork(rng, monkeypatch):
    X, (is_held, go) = correlated(rng, 300, 16, np.float32), holding_helpers(monkeypatch)
    moments, expected = Moments().update(X), reference.covariance(X)
    assert is_held.wait(60)
    with warnings.catch_warnings(action="ignore"):  # of threads
        child = os.fork()
    go.set()
    if not child:
        try:
            os._exit(int(error(moments.update(X).covariance(), expected) > 1e-6))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@compiled
def test_a_stream_is_as_exact_as_one_fit_wherever_it_ends(rng):
    X, moments = rng.standard_normal((120_000, 32), np.float32), Moments()
    errors = {}
    for stop in range(500, len(X) + 1, 500):
        moments.update(X[stop - 500 : stop])
        if stop in (25_000, 30_000, 50_000, 120_000):
            errors[stop] = error(moments.covariance(), reference.covariance(X[:stop]))
    assert errors[25_000] < 1e-7 < errors[50_000]  # since rounding has begun
    assert max(errors.values()) <= 4e-6


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("size", [1, 7, 32, 37])
def test_a_copy_finds_a_bad_value_in_any_place(dtype, size):
    largest = convert.LARGEST / 2 if dtype == np.float64 else np.finfo(dtype).max
    block, out = np.resize([largest, -largest], (1, size)).astype(dtype), np.zeros((1, size), dtype)
    assert convert.copy_if_moderate(out, block)
    np.testing.assert_array_equal(out, block)
    for bad in [np.nan, -np.nan, np.inf, -np.inf] + [-1e200] * (dtype == np.float64):
        for at in range(size):
            spoilt = block.copy()
            spoilt[0, at] = bad
            assert not convert.copy_if_moderate(out, spoilt)


def test_files_wait_seldom_for_a_card_and_a_bad_row_is_still_named(simulated, rng, tmp_path):
    from tests.support.simulator.machine import state

    X = correlated(rng, 400, 16, np.float32)
    for number, part in enumerate(np.split(X, 10)):
        np.save(tmp_path / f"{number}.npy", part)
    moments, waits = Moments().update(X), []
    with pytest.MonkeyPatch.context() as patch:
        sums = type(simulated.gpu).sums
        patch.setattr(type(simulated.gpu), "sums", lambda *a: waits.append(state.waits) or sums(*a))
        moments.update(gpupca.open(tmp_path))
        by_file, waits[:] = waits[-1] - waits[0], []
        Moments().update(iter(np.split(X, 10)))
    assert by_file <= waits[-1] - waits[0] - 9  # the rest are for an upload's buffer
    X[125, 3] = np.inf
    np.save(tmp_path / "3.npy", X[120:160])
    with pytest.raises(ValueError, match=r"row 5 of .*3\.npy holds inf"):
        moments.update(gpupca.open(tmp_path))
    assert moments.count == 800
