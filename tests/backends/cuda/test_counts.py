"""Launches, uploads and waits of warm calls. Python's time for each would set a card's pace."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

from gpupca import PCA, Codec, Moments
from gpupca.backends.cuda import backend, transfer
from gpupca.compression.kernels import cuda
from gpupca.inputs import adapt
from gpupca.torch import PCALayer
from tests.support.reference import correlated, covariance, error
from tests.support.simulator import arrays
from tests.support.simulator.machine import state


def warm(call):
    """The launches, waits and uploads of its second call."""
    call()
    state.launched, state.waits, state.uploaded = [], 0, []
    call()
    return state.launched, state.waits, len(state.uploaded)


@pytest.fixture(params=["double", "sliced"])
def path(request, simulated):
    """A batch of 512 × 96 then has as many panels as 4,096 × 768 does by default."""
    simulated.tune(panel_columns=32, double_tile_rows=512, segment_rows=64)
    if request.param == "sliced":
        simulated.always_slice(round_all=False)
    return request.param


@pytest.fixture
def X(rng):
    return correlated(rng, 512, 96, np.float32, offset=0.1)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_update(simulated, path, X, as_tensor):
    rows, m = (
        simulated.put_tensor(torch.from_numpy(X)) if as_tensor else simulated.put(X),
        Moments(),
    )
    launched, waits, uploads = warm(lambda: m.update(rows))
    assert (len(launched), waits, uploads) == ({"double": 9, "sliced": 11}[path], 1, 0)


@pytest.mark.parametrize("masked", [False, True])
def test_layer_update(simulated, path, X, masked):
    x, layer = simulated.put_tensor(torch.from_numpy(X).bfloat16()), PCALayer(96, 4)
    layer.fit([x])  # until a solve, the products are float64
    mask = simulated.put_tensor(torch.arange(512) % 3) if masked else None
    launched, waits, uploads = warm(lambda: layer.update(x, mask))
    assert (len(launched) <= 12, waits, uploads) == (True, 0, 0)
    assert ("slice" in launched) == (path == "sliced")


@pytest.mark.parametrize(
    ("weights", "slices", "waits"),
    [([False, True], True, 1), ([0, 1], True, 2), ([0.0, 1.0], True, 2), ([0.5, 1.0], False, 2)],
)
def test_only_a_mask_takes_the_unweighted_path(simulated, path, X, weights, slices, waits):
    rows, weights, m = simulated.put(X), simulated.put(np.resize(weights, 512)), Moments()
    launched, found, _ = warm(lambda: m.update(rows, weights))
    assert ("slice" in launched, found) == ((slices, waits) if path == "sliced" else (False, 1))


def test_many_chunks_wait_once(simulated, path, X):
    simulated.tune(scratch_bytes=300_000, map_bytes=10_000)
    rows, m, pca = simulated.put(np.tile(X + 100, (2, 1))), Moments(), PCA(2).fit(X + 100)
    for call in (lambda: m.update(rows), lambda: pca.transform(rows)):
        launched, waits, uploads = warm(call)
        assert (len(launched) > 20, waits, uploads) == (True, 1, 0)


def test_fit_from_the_host(simulated, path, X):
    simulated.tune(transfer_bytes=X.nbytes)
    launched, _, uploads = warm(lambda: Moments().update(np.tile(X, (3, 1))))
    assert (len(launched) <= 10 * 3 + 7, uploads) == (True, 3)  # the look for doubts takes 7


def test_the_next_block_is_read_while_this_one_is_worked_on(simulated, X, monkeypatch):
    simulated.tune(transfer_bytes=X[:128].nbytes)
    read, chunk_sums, seen = [threading.Event() for _ in range(4)], backend.double.chunk_sums, []

    class Stored:
        shape, dtype, __array__ = X.shape, X.dtype, X.__array__

        def __getitem__(self, rows):
            read[rows.start // 128].set()
            return X[rows]

    def watching(*arguments):
        seen.append(read[min(len(seen) + 1, 3)].wait(5))
        return chunk_sums(*arguments)

    monkeypatch.setattr(backend.double, "chunk_sums", watching)
    Moments().update(Stored())
    assert seen == [True] * 4


@pytest.mark.parametrize("blocks", [1, 3])
def test_no_batch_waits_for_the_work_on_the_last_block(simulated, X, monkeypatch, blocks):
    """Neither by the host, nor by way of the stream that copies."""
    simulated.tune(transfer_bytes=X.nbytes)
    gpu, upload, chunk_sums = simulated.gpu, arrays.ndarray.set, backend.double.chunk_sums
    awaited, begun, waited_for, wait = [], [], [], state.wait

    def noting_upload(array, values, stream):
        awaited.append(stream._seen)
        upload(array, values, stream)

    monkeypatch.setattr(arrays.ndarray, "set", noting_upload)
    monkeypatch.setattr(state, "wait", lambda s, *until: waited_for.append(s) or wait(s, *until))
    monkeypatch.setattr(
        backend.double, "chunk_sums", lambda *a: begun.append(next(state.clock)) or chunk_sums(*a)
    )
    with gpu.scope():
        for _ in range(3):
            gpu.sums(adapt(np.tile(X, (blocks, 1))), None, "auto", None, 0)
    assert len(awaited) == 3 * blocks
    assert all(copy < work for copy, work in zip(awaited[1:], begun, strict=False))
    assert state.null_stream not in waited_for


def test_copies_use_several_threads_while_blas_has_one(card, X, monkeypatch):
    pca, copyto, together, met = PCA(48).fit(X), np.copyto, threading.Barrier(4, timeout=9), []

    def copy_beside_others(into, *rest):
        together.wait()
        met.append(into.shape)
        copyto(into, *rest)

    expected = pca.transform(X)
    monkeypatch.setattr(transfer.limits, "cores", lambda: 4)
    monkeypatch.setattr(transfer, "MIN_THREAD_BYTES", 1000)
    monkeypatch.setattr(transfer, "np", SimpleNamespace(copyto=copy_beside_others))
    with threadpool_limits(1):
        np.testing.assert_array_equal(pca.transform(X), expected)
    assert met == [(128, 96)] * 4 + [(128, 48)] * 4


def test_an_upload_during_another_has_its_own_buffers(card, X, monkeypatch):
    card.tune(transfer_bytes=X[:128].nbytes)
    chunk_sums, others, found = backend.double.chunk_sums, [-2 * X[::-1]], []

    def interrupted(*arguments):
        if others:
            found.append(Moments().update(others.pop()).covariance() / 4)
        return chunk_sums(*arguments)

    monkeypatch.setattr(backend.double, "chunk_sums", interrupted)
    found.append(Moments().update(X).covariance())
    assert [error(own, covariance(X)) <= 1e-12 for own in found] == [True, True]


def test_a_small_mean_is_folded_and_no_rows_are_copied(simulated, X, monkeypatch):
    monkeypatch.setattr(backend, "IN_PLACE_ROWS", 128)  # four blocks, as for 4,000,000 rows
    simulated.tune(map_bytes=1000)
    rows, pca = simulated.put(X), PCA(8).fit(X)
    assert warm(lambda: pca.transform(rows)) == (["full", *["gemm", "finish"] * 4], 1, 0)


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_encode_is_one_kernel_after_the_product(simulated, X, metric):
    rows, codec = simulated.put(X), Codec.fit(X, 24, metric)
    centring = [] if metric == "cosine" else ["centre"]
    assert warm(lambda: codec.encode(rows)) == (["full", *centring, "gemm", "pack"], 1, 0)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_search(simulated, X, metric, monkeypatch):
    """With blocks and segments a 256th of their sizes, this stands for a million codes."""
    codec = Codec.fit(X, 48, metric)
    codes = simulated.put(np.resize(codec.encode(X), (10**6 // 256, 48)))
    # The codes have a quarter of the axes that 96 bytes of MiniLM's do.
    simulated.tune(scan_values=simulated.gpu.card.tuning.scan_values // 256 // 4)
    monkeypatch.setattr(cuda, "SEGMENT", cuda.SEGMENT // 256)
    queries = simulated.put(X[:3])
    launched, waits, _ = warm(lambda: codec.search(queries, codes))
    assert launched.count("unpack") > 5
    assert (len(launched) <= 200, waits <= 10) == (True, True)
