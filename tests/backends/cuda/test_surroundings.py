"""What a card meets in a real program: other CuPys, forks, graphs, masks and other GPU arrays."""

import ctypes
import gc
import importlib
import multiprocessing
import pickle
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from gpupca import PCA, Codec, Moments, cli
from gpupca.backends.cuda import probe
from gpupca.backends.cuda.densify import dense_part
from gpupca.inputs import adapt
from gpupca.torch import PCALayer
from tests.support import reference, simulator
from tests.support.reference import assert_same_fit, correlated, error
from tests.support.simulator import machine, tensors
from tests.support.simulator.machine import state


@pytest.fixture
def X(rng):
    return correlated(rng, 600, 12, np.float32)


def test_cupy_13_has_no_bfloat16_or_stream_protocol(X, monkeypatch):
    X, halves = X.astype(ml_dtypes.bfloat16), torch.from_numpy(X).bfloat16()
    expected = PCA(3, device="cpu").fit(X)
    tensors.pretend_cuda(monkeypatch)
    with simulator.installed("13.6.0"):
        tensor, out = (t.as_subclass(tensors.CardTensor) for t in (halves, halves[:, :3].clone()))
        for rows in (X, tensor):
            pca = PCA(3, device="cuda").fit(rows)
            assert_same_fit(pca, expected, 1e-5)
        state.streams_used.clear()
        pca.transform(tensor, out=out)
        assert tensors.STREAM in state.streams_used
    np.testing.assert_allclose(out.cpu().float(), expected.transform(X), rtol=2**-7, atol=1e-4)


def test_older_cupy_is_refused_before_any_launch(X):
    with simulator.installed("13.5.1"):
        with pytest.raises(RuntimeError, match=r"CuPy 13\.5\.1 is older than 13\.6"):
            PCA(device="cuda").fit(X)
        assert (state.launched, state.uploaded) == ([], [])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_fork(card, X, monkeypatch):
    if card.kind == "simulated":  # whose cards are not counted by a driver
        monkeypatch.setattr(probe, "_started_by", None)
        probe._note_start()
    pca, codec = PCA(3).fit(X), Codec.fit(X, 6)
    scores, codes, (ours, theirs) = pca.transform(X), codec.encode(X), multiprocessing.Pipe()

    def child():
        with pytest.raises(RuntimeError, match=r"forked.*before the fork") as refusal:
            pickle.dumps(pca)
        monkeypatch.delenv("GPUPCA_DEVICE")
        fit = PCA(3).fit(X).device_
        monkeypatch.setenv("GPUPCA_DEVICE", "cuda")
        theirs.send((pca.transform(X[:99]), codec.encode(X[:99]), fit, str(refusal.value)))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    found = ours.recv()
    np.testing.assert_allclose(found[0], scores[:99], atol=1e-5)
    assert ((found[1] == codes[:99]).mean() > 0.99, found[2]) == (True, "cpu")


def test_capturing_a_graph_is_refused(simulated, X, monkeypatch):
    rows, tensor, pca = simulated.put(X), simulated.put_tensor(torch.from_numpy(X)), PCA(2).fit(X)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    state.capturing, state.launched = True, []
    for call in (Moments().update, pca.transform):
        with pytest.raises(RuntimeError, match="CUDA graph is being captured"):
            call(rows)
    with pytest.raises(RuntimeError, match="CUDA graph is being captured"):
        PCALayer(12, 2).update(tensor)
    assert state.launched == []


@pytest.mark.cuda
@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_a_real_capture_is_refused_and_survives(card, X):
    x, graph = torch.from_numpy(X).cuda(), torch.cuda.CUDAGraph()
    layer = PCALayer(12, 2).cuda().fit([x])
    expected = layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
        with pytest.raises(RuntimeError, match="being captured"):
            layer.update(x)
    graph.replay()
    torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("precision", ["auto", "fast"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("kept", [np.s_[1::2], np.s_[700:1100], np.s_[-3:], np.s_[5::7]], ids=str)
def test_masked_rows_may_lie_anywhere(card, rng, kept, dtype, precision):
    card.always_slice()
    card.tune(sliced_tile_rows=256, segment_rows=100)
    X, mask = np.full((1500, 19), 255 if dtype == np.uint8 else 1e30, dtype), np.zeros(1500, bool)
    mask[kept], X[kept] = True, 100 + 5 * correlated(rng, len(X[kept]), 19, offset=0)
    m = Moments(precision=precision).update(card.put(X), card.put(mask))
    m.update(card.put(X), np.zeros(1500))
    is_exact = dtype == np.uint8 or mask.sum() < 256  # so few rows are not rounded
    allowed = 1e-12 if is_exact else reference.LIMITS[precision]
    assert error(m.covariance(), reference.covariance(X[kept])) <= allowed
    np.testing.assert_allclose(m.mean, X[kept].mean(axis=0, dtype=np.float64), rtol=1e-12)
    assert (m.count, m.weight) == (3000, mask.sum())


def test_a_masked_nan_is_named_as_on_the_cpu(backend, X):
    if backend.has_cupy:
        backend.always_slice()
    X[77, 3] = np.nan
    with pytest.raises(ValueError, match="row 77 holds NaN"):
        Moments().update(backend.put(X), backend.put(np.arange(600) > 500))


def test_edits_to_a_model_reach_the_card(backend, X):
    pca, rows = PCA(3, whiten=True).fit(X), backend.put(X)
    scores = backend.get(pca.transform(rows))
    restored = backend.get(pca.inverse_transform(backend.put(scores)))
    pca.components_[1] *= -1
    np.testing.assert_allclose(backend.get(pca.transform(rows)), scores * [1, -1, 1], atol=1e-6)
    pca.explained_variance_[2] *= 4
    pca.components_ = -pca.components_
    np.testing.assert_allclose(backend.get(pca.transform(rows)), scores * [-1, 1, -0.5], atol=1e-6)
    pca.mean_[:] += 1
    again = pca.inverse_transform(backend.put(np.float32(scores * [-1, 1, -0.5])))
    np.testing.assert_allclose(backend.get(again), restored + 1, atol=1e-5)


def test_tables_leave_the_card_with_their_model(simulated, X):
    rows = simulated.put(X)  # host rows would leave the card its buffers for uploads
    pca, codec = PCA(3).fit(rows), Codec.fit(rows, 6)
    pca.transform(rows), codec.search(X[:2], codec.encode(rows)), codec.decode(codec.encode(rows))
    del rows
    alive = weakref.ref(pca)
    assert state.live > 0
    del pca, codec
    gc.collect()
    assert (alive(), state.live) == (None, 0)


def has_cusparse():
    try:
        importlib.import_module("cupyx.cusparse")  # which loads it
        library, major = ctypes.CDLL("libcusparse.so.12"), ctypes.c_int()
        return library.cusparseGetProperty(0, ctypes.byref(major)) == 0
    except (ImportError, OSError, AttributeError):
        return False


def sparse_on_card(card, matrix, kind, converts=True):
    if card.kind == "cuda":
        import cupyx.scipy.sparse

        if not has_cusparse():
            pytest.skip("cupyx's sparse matrices need cuSPARSE, which the test extra lacks")
        return getattr(cupyx.scipy.sparse, f"{kind}_matrix")(matrix.asformat(kind))

    class Sparse:
        def __init__(self, matrix):
            self._matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype
            self.format, self.ndim = matrix.format, 2
            places = ("row", "col") if matrix.format == "coo" else ("indptr", "indices")
            for name in ("data", *places):
                setattr(self, name, card.put(getattr(matrix, name)))

        def tocsr(self):
            assert converts or self.format == "csr", "cuSPARSE was given unchecked indices"
            return self if self.format == "csr" else Sparse(self._matrix.tocsr())

        def __getitem__(self, index):
            return Sparse(self._matrix[index])

        def get(self):
            return self._matrix

    module = SimpleNamespace(issparse=lambda value: isinstance(value, Sparse))
    card.patch.setitem(sys.modules, "cupyx.scipy.sparse", module)
    return Sparse(matrix.asformat(kind))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_sparse_matrices_stay_on_the_card(card, rng, X, kind):
    card.tune(scratch_bytes=40_000, map_bytes=10_000)
    X *= rng.random(X.shape) < 0.2
    sparse = sparse_on_card(card, scipy.sparse.csr_matrix(X), kind)
    card.patch.delenv("GPUPCA_DEVICE")
    pca = PCA(3).fit(sparse)
    assert pca.device_ == "cuda:0"
    assert error(pca.moments_.covariance(), reference.covariance(X)) <= 5e-5
    np.testing.assert_allclose(pca.transform(sparse).get(), pca.transform(X), atol=1e-5)
    X[321, 5] = np.nan
    with pytest.raises(ValueError, match="row 321 holds NaN"):
        PCA().fit(sparse_on_card(card, scipy.sparse.csr_matrix(X), kind))


@pytest.mark.parametrize(
    ("kind", "part", "at", "value", "message"),
    [
        ("csr", "indices", 25, 12, "row 2 has the index 12, outside 0 to 11"),
        ("csr", "indices", 0, -1, "row 0 has the index -1"),
        ("csr", "indptr", 3, 2**30, "indptr does not rise"),
        ("csr", "indptr", 600, 2**30, "differ in their number of entries"),
        ("csc", "indices", 600, 600, "column 1 has the index 600, outside 0 to 599"),
        ("coo", "row", 7, -5, "entry 7 is in row -5"),
        ("coo", "col", 7, 12, "entry 7 is in column 12"),
    ],
)
def test_a_bad_sparse_index_is_named(card, X, kind, part, at, value, message):
    pca = PCA(3).fit(X)
    sparse = sparse_on_card(card, scipy.sparse.csr_matrix(X), kind, converts=False)
    getattr(sparse, part)[at] = value
    for call in (PCA(3).fit, pca.transform):
        with pytest.raises(ValueError, match=f"damaged: .*{message}"):
            call(sparse)


def test_a_sparse_matrix_is_refused_without_a_wait_during_a_capture(simulated, X):
    sparse = sparse_on_card(simulated, scipy.sparse.csr_matrix(X), "csr")
    state.capturing, state.waits = True, 0
    with pytest.raises(RuntimeError, match="CUDA graph is being captured"):
        Moments().update(sparse)
    assert state.waits == 0


@pytest.mark.parametrize("dtype", [bool, np.float32, np.float64])
@pytest.mark.parametrize("index", ["ii", "qq", "iq", "hi"])
def test_part_of_a_sparse_matrix_with_entries_given_twice(card, rng, dtype, index):
    parts = (3 * rng.random(900)).astype(dtype), rng.integers(0, 9, 900), np.arange(0, 901, 3)
    expected = scipy.sparse.csr_array(parts).toarray()[5:290, 2:7]
    csr = SimpleNamespace(shape=(300, 9), dtype=np.dtype(dtype), data=card.put(parts[0]))
    csr.indices, csr.indptr = map(card.put, map(np.astype, parts[1:], index))
    csr.data = card.put(parts[0].repeat(2))[::2]
    found = dense_part(card.gpu.card, csr, slice(5, 290), slice(2, 7))
    np.testing.assert_array_equal(found.get(), expected)


def test_a_layer_orders_two_streams_without_waiting(simulated, X, monkeypatch):
    x, layer, waits = simulated.put_tensor(torch.from_numpy(X)), PCALayer(12, 2), []
    layer.update(x)
    monkeypatch.setattr(
        machine.Stream, "wait_event", lambda s, event: waits.append((s.ptr, event._stream.ptr))
    )
    state.waits = 0
    layer.update(x)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=7))
    layer.update(x)
    assert (waits, state.waits) == ([(7, tensors.STREAM), (tensors.STREAM, 7)], 0)


def test_a_stream_that_the_caller_uses_stays_current(card, X):
    cuda = card.gpu.xp.cuda
    before, stream = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
    stream.use()
    try:
        for rows in (X, card.put(X), card.put_tensor(torch.from_numpy(X))):
            PCA(2).fit(rows).transform([rows, rows])
            assert cuda.get_current_stream().ptr == stream.ptr
    finally:
        before.use()


@pytest.mark.parametrize("version", ["13.6.0", "14.2.0"])
def test_pytorchs_default_stream_is_not_taken_for_the_per_thread_one(X, monkeypatch, version):
    tensors.pretend_cuda(monkeypatch)
    monkeypatch.setattr(tensors, "STREAM", 0)
    with simulator.installed(version):
        probe.find(0)
        state.streams_used.clear()
        Moments().update(torch.from_numpy(X).as_subclass(tensors.CardTensor))
        assert state.streams_used == {1}


def test_cupys_per_thread_default_stream(simulated, X, monkeypatch):
    def exported(tensor):
        assert state.stream.ptr != 2, "PyTorch does not export to the per-thread stream"
        return export(tensor)

    export = tensors.CardTensor.simulated_values
    monkeypatch.setattr(tensors.CardTensor, "simulated_values", exported)
    monkeypatch.setattr(state.null_stream, "ptr", 2)
    rows, weights = simulated.put(X), simulated.put_tensor(torch.arange(600.0))
    found = Moments().update(rows, weights).covariance()
    assert error(found, reference.covariance(X, np.arange(600.0))) <= 1e-12
    state.waits = 0
    matrix = adapt(rows)
    assert state.waits == 1  # before any other thread can read them
    matrix.write(slice(0, 9), X[:9])
    assert state.waits == 3  # for the upload, and for the assignment


def test_a_cupy_array_keeps_its_own_allocator_beside_a_tensor(simulated, X):
    cupy = simulated.gpu.xp
    array, tensor = adapt(simulated.put(X)), adapt(simulated.put_tensor(torch.from_numpy(X)))
    with simulated.gpu.scope(tensor):
        assert cupy.empty(4)._block.owner is not None
        with array.on_own_stream(cupy):
            assert cupy.empty(4)._block.owner is None


def test_widened_weights_are_not_left_in_pytorchs_pool(X, monkeypatch):
    tensors.pretend_cuda(monkeypatch)
    weights = torch.arange(600.0).bfloat16()
    with simulator.installed("13.6.0"), sys.modules["cupy"].cuda.Stream():
        gpu, matrix = probe.find(0), adapt(weights.as_subclass(tensors.CardTensor))
        state.waits = 0
        fetched = gpu.fetch(matrix, slice(0, 600))
        assert (fetched._block.owner, state.waits) == (None, 1)
        np.testing.assert_array_equal(fetched.get(), weights.float())


def test_forget_after_a_fork_leaves_cuda_alone(simulated, X, monkeypatch):
    m = Moments("cpu").update(simulated.put(X))
    monkeypatch.setattr(probe, "_started_by", -1)
    monkeypatch.setattr(machine.Device, "__enter__", None)
    assert m.forget(0.5).weight == 300


def test_forgetting_queues_nothing_that_another_stream_could_race(simulated, X):
    m = Moments().update(X)
    state.launched.clear()
    with simulated.gpu.xp.cuda.Stream():
        m.forget(0.5).forget(0.5)
        assert not state.launched
        state.waits = 0
        m._accumulator.total()
        assert state.waits == 1
    assert m.weight == 150


def test_a_sparse_matrix_on_another_card_than_the_current(simulated, X):
    simulated.patch.delenv("GPUPCA_DEVICE")
    with simulated.gpu.xp.cuda.Device(1):
        sparse = sparse_on_card(simulated, scipy.sparse.csr_matrix(X), "csr")
    pca = PCA(3).fit(X)
    np.testing.assert_allclose(pca.transform([sparse]).get(), pca.transform(X), atol=1e-5)


@pytest.mark.slow
def test_more_columns_than_a_grid_is_high(card, rng):
    rows = rng.integers(-128, 128, (2, 65_536 * 128 + 3), np.int8)
    with card.gpu.scope():
        np.testing.assert_array_equal(card.gpu.widen(card.put(rows), np.dtype("f4")).get(), rows)


def test_out_may_lie_beside_the_rows_but_not_on_them(card, X):
    pca, both = PCA(4).fit(X[:, :8]), card.put(X)
    for whole in (both, card.put_tensor(torch.from_numpy(X.copy()))):
        for rows, out in [(whole[:, :8], whole[:, 7:11]), (whole[:-1, :8], whole[1:, :4])]:
            with pytest.raises(ValueError, match="overlaps"):
                pca.transform(rows, out=out)
    pca.transform(both[:, :8], out=both[:, 8:])
    np.testing.assert_allclose(both[:, 8:].get(), pca.transform(X[:, :8]), atol=1e-5)


@pytest.mark.parametrize("k", [5, 550])
def test_search_short_of_memory_takes_smaller_blocks(simulated, X, monkeypatch, k):
    monkeypatch.setattr("gpupca.compression.kernels.cuda.SORTED_VALUES", 3000)
    codec = Codec.fit(X, 12, "ip")
    codes = codec.encode(np.tile(X, (8, 1)) * np.linspace(1, 2, 4800)[:, None])
    expected = np.sort(X[:3] @ codec.decode(codes).T)[:, : -k - 1 : -1]
    np.testing.assert_allclose(codec.search(X[:3], codes, k)[0], expected, rtol=1e-5)
    simulated.tune(scan_values=4800 * 48)
    state.limit = state.live + 250_000
    with pytest.warns(RuntimeWarning, match="smaller blocks"):
        np.testing.assert_allclose(codec.search(X[:3], codes, k)[0], expected, rtol=1e-5)


def test_a_cupy_that_cannot_compile_its_own_kernels_is_not_chosen(X, monkeypatch):
    def fail(*_):
        raise RuntimeError('cannot open source file "cuda_fp16.h"')

    with simulator.installed("13.6.0"):
        monkeypatch.setattr(sys.modules["cupy"], "full", fail)
        with pytest.raises(RuntimeError, match=r"needs a working GPU.*cuda_fp16"):
            PCA(device="cuda").fit(X)


def test_pytorch_short_of_memory_while_widening(X, monkeypatch):
    tensors.pretend_cuda(monkeypatch)
    x, failures = torch.from_numpy(X).bfloat16(), [torch.OutOfMemoryError("no room")]

    def to(tensor, dtype):
        if failures:
            raise failures.pop()
        return torch.Tensor.to(tensor, dtype)

    monkeypatch.setattr(tensors.CardTensor, "to", to)
    with simulator.installed("13.6.0"), pytest.warns(RuntimeWarning, match="smaller blocks"):
        assert_same_fit(PCA().fit(x.as_subclass(tensors.CardTensor)), PCA().fit(x), 1e-5)


@pytest.fixture
def cudf(card, monkeypatch):
    """As much of cuDF as gpupca uses, by its documentation, around pandas."""

    class Frame:
        def __init__(self, *arguments):
            self._pandas = getattr(pd, type(self).__name__)(*arguments)

        def __getattr__(self, name):
            if name not in ("ndim", "columns", "dtypes", "dtype", "name"):
                raise AttributeError(name)
            return getattr(self._pandas, name)

        def __array__(self, dtype=None, copy=None):
            raise TypeError("Implicit conversion to a host NumPy array is not allowed")

        def __getitem__(self, name):
            return Series(self._pandas[name])

        def astype(self, dtype):
            return type(self)(self._pandas.astype(dtype))

        def to_cupy(self, dtype=None, copy=False, na_value=None):
            assert na_value is not None or not self._pandas.isna().any(axis=None)
            return card.put(np.asfortranarray(self._pandas.to_numpy()))

    Series = type("Series", (Frame,), {"null_count": property(lambda s: s._pandas.isna().sum())})
    module = SimpleNamespace(Series=Series, DataFrame=type("DataFrame", (Frame,), {}))
    monkeypatch.setitem(sys.modules, "cudf", module)
    monkeypatch.delenv("GPUPCA_DEVICE")
    return module


def test_cudf_frames_stay_on_the_card(cudf, rng, X):
    frame, weights = cudf.DataFrame(dict(zip("abcd", X.T, strict=False))), rng.random(600)
    pca = PCA(2).fit(frame, sample_weight=cudf.Series(weights))
    assert (pca.device_, list(pca.feature_names_in_)) == ("cuda:0", [*"abcd"])
    assert_same_fit(pca, PCA(2).fit(X[:, :4], sample_weight=weights), 1e-12)
    np.testing.assert_allclose(pca.transform(frame).get(), pca.transform(X[:, :4]), atol=1e-5)
    with pytest.raises(ValueError, match="row 1 holds NaN"):
        PCA().fit(cudf.DataFrame({"a": [1, None, 3], "b": [1, 2, 4]}))
    with pytest.raises(ValueError, match="column 'b' does not hold real numbers"):
        PCA().fit(cudf.DataFrame({"a": [1, 2], "b": ["x", "y"]}))


def test_doctor_checks_tensors_where_pytorch_has_a_gpu(simulated, monkeypatch, capsys):
    monkeypatch.setattr("gpupca.cli.doctor.CHECK_SHAPE", (600, 20))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch, "from_numpy", lambda X: SimpleNamespace(to=lambda _: put(torch.tensor(X)))
    )
    put = simulated.put_tensor
    assert cli.run(["doctor"]) == 0
    assert "GPU tensors: CuPy on cuda:0\ncheck on a GPU tensor, auto" in capsys.readouterr().out
    monkeypatch.setattr(torch, "tensor", lambda X: 2 * torch.as_tensor(X))  # a faulty copy
    assert cli.run(["doctor"]) == 1
