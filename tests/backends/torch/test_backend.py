"""What is particular to PyTorch's backend. The `backend` fixture runs all other tests on it too."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpupca import PCA, Codec, Moments
from gpupca.backends.cpu import threads
from gpupca.backends.torch import backend as module
from gpupca.backends.torch import products
from gpupca.base.dtypes import FLOAT32
from gpupca.gather.passes import Passes
from gpupca.inputs import adapt
from gpupca.torch import PCALayer
from tests.support import reference, torch_backend
from tests.support.reference import correlated, error

here_or_on_a_gpu = pytest.mark.parametrize(
    "place", ["torch", pytest.param("torch-gpu", marks=pytest.mark.cuda)], indirect=True
)


@pytest.fixture
def X(rng):
    return torch.from_numpy(correlated(rng, 600, 12, np.float32))


class Calls(TorchDispatchMode):
    """Each operator that ran, with the tensors that it took and gave."""

    def __init__(self):
        super().__init__()
        self.seen, self.launches = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs, result))
        self.seen.append((function.__name__, [t for t in leaves if isinstance(t, torch.Tensor)]))
        self.launches += not function.is_view
        return result

    def devices(self):
        return {tensor.device.type for _, tensors in self.seen for tensor in tensors}


def test_update_and_forget_neither_wait_nor_leave_the_device(monkeypatch):
    """A meta tensor has no values, so whatever would wait for one raises."""
    torch_backend.choose_always(monkeypatch, "meta")
    monkeypatch.setattr(module, "BLOCK_VALUES", 12 * 5000)
    x, layer = torch.empty(3, 4000, 12, dtype=torch.bfloat16, device="meta"), PCALayer(12, 3)
    with Calls() as calls:
        layer.update(x, x[..., 0] > 0)
        layer.forget(0.9)
        layer.update(x)
        layer.forget(0.9)
    assert calls.devices() == {"meta"}
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        Moments().update(x[0])  # which does wait, to name a bad row


@pytest.mark.parametrize(
    ("shape", "has_fast_float64", "most"),
    [
        ((16_384, 4096), True, 206),
        ((16_384, 4096), False, 322),
        ((1 << 20, 128), True, 402),
        ((1 << 20, 128), False, 530),
    ],
)
def test_launches_of_an_update(monkeypatch, shape, has_fast_float64, most):
    torch_backend.choose_always(monkeypatch, "meta")
    monkeypatch.setattr(products, "_has_fast_float64", lambda _: has_fast_float64)
    x, layer = torch.empty(shape, device="meta"), PCALayer(shape[1], 3)
    layer.update(x)
    with Calls() as calls:
        layer.update(x)
    assert calls.launches <= most


@pytest.mark.parametrize("n", [1, 255, 257, 17 * 256 + 3, 40_000])
@pytest.mark.parametrize(("whole_columns", "values"), [(99, 1 << 26), (8, 5000), (8, 300), (8, 20)])
def test_a_gpus_strips_and_groups_of_tiles(rng, monkeypatch, n, whole_columns, values):
    class OnGpu(torch.Tensor):
        is_cpu = False

    monkeypatch.setattr(products, "WHOLE_COLUMNS", whole_columns)
    monkeypatch.setattr(products, "PRODUCT_VALUES", values)
    X = 1 + rng.random((n, 13))
    found = products.lower_scatter(torch.tensor(X).as_subclass(OnGpu))
    np.testing.assert_allclose(found.tril(), np.tril(X.T @ X), rtol=2e-6)


def test_projecting_and_coding_stay_on_the_device(X):
    backend, codec = module.TorchBackend(torch.device("meta")), Codec.fit(X, 6)
    steps = {
        (3, torch.float32): backend.projector(PCA(3).fit(X)._state.affine(), FLOAT32),
        (6, torch.uint8): codec._layout.encoder(backend, FLOAT32),
    }
    x = X.to("meta")
    with Calls() as calls:
        for (width, dtype), step in steps.items():
            step(x, x.new_empty((600, width), dtype=dtype))
    assert calls.devices() == {"meta"}


class DroppingBits(TorchDispatchMode):
    """float32 products as tensor cores take them, from operands cut to so many bits."""

    def __init__(self, bits):
        super().__init__()
        self.mask, self.dtypes = -(1 << (23 - bits)), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(("mm.", "bmm.", "addmm.")):
            self.dtypes.add(args[0].dtype)
            if args[0].dtype == torch.float32:
                args = [(a.view(torch.int32) & self.mask).view(torch.float32) for a in args]
        return function(*args, **kwargs or {})


@here_or_on_a_gpu
@pytest.mark.parametrize(("setting", "bits"), [("highest", 23), ("high", 10), ("medium", 10)])
def test_no_setting_of_pytorch_costs_digits(place, X, setting, bits):
    x, precision = place.put_tensor(X + 100), torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision(setting)
        torch.set_default_dtype(torch.float16)
        with torch.autocast(x.device.type, torch.bfloat16), DroppingBits(bits) as products:
            pca = PCA(3).fit(x)
            scores = pca.transform(x)
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_default_dtype(torch.float32)
    assert error(pca.moments_.covariance(), reference.covariance(x.cpu())) <= 2e-6
    expected = (x.cpu().double().numpy() - pca.mean_) @ pca.components_.T
    np.testing.assert_allclose(scores.cpu(), expected, atol=2e-6 * np.abs(expected).max())
    if not x.is_cuda:
        assert products.dtypes == {torch.float64 if setting == "medium" else torch.float32}


@here_or_on_a_gpu
def test_in_and_out_of_inference_mode(place, X):
    layer, x = PCALayer(12, 3), place.put_tensor(X)
    with torch.inference_mode():
        layer.update(x[:300].clone())
        out = x[:, :3].clone()
    layer.update(x[300:])
    pca = layer.to_pca()
    np.testing.assert_allclose(pca.transform(x, out=out).cpu(), PCA(3).fit_transform(X), atol=1e-4)


@here_or_on_a_gpu
def test_many_blocks_and_short_memory(place, X, monkeypatch):
    sums = module._sums

    def in_little_room(block, *others):
        if len(block) > 100:
            raise torch.OutOfMemoryError("no room")
        return sums(block, *others)

    monkeypatch.setattr(module, "_sums", in_little_room)
    monkeypatch.setattr(module, "TILE_ROWS", 16)
    weights = np.arange(600.0) // 100
    with pytest.warns(RuntimeWarning, match="smaller blocks"):
        m = Moments(precision="double").update(place.put_tensor(X), place.put(weights))
    assert error(m.covariance(), reference.covariance(X, weights)) <= 1e-12


@here_or_on_a_gpu
def test_a_failed_solve_goes_to_the_cpu(place, X, monkeypatch):
    expected = PCA(3).fit(X)
    monkeypatch.setattr(torch.linalg, "eigh", lambda m: (m[0] * torch.nan, m))
    with pytest.warns(RuntimeWarning, match="solving on the CPU"):
        reference.assert_same_fit(PCA(3).fit(X), expected, 1e-12)


def test_a_change_of_stream_is_ordered_both_ways(X, monkeypatch):
    def rows_on(name):
        rows = adapt(X)
        rows.stream = SimpleNamespace(name=name, wait_stream=lambda s: log.append((name, s.name)))
        return rows

    backend, log = module.TorchBackend(torch.device("cuda:0")), []
    monkeypatch.setattr(backend, "_holds", lambda _: True)
    monkeypatch.setattr(torch.cuda, "stream", lambda s: nullcontext(log.append(s.name)))
    old, new = rows_on("old"), rows_on("new")
    for previous, rows in [(old, old), (old, new)]:
        with backend.handover(previous, rows), backend.scope(rows):
            pass
    assert log == ["old", ("new", "old"), "new", ("old", "new")]


@pytest.mark.cuda
@pytest.mark.parametrize("place", ["torch-gpu"], indirect=True)
def test_update_never_waits_on_a_gpu(place):
    x, layer = torch.randn(8192, 256, device="cuda"), PCALayer(256, 8, precision="double")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            layer.update(x, x[:, 0] > -99)
        layer.forget(0.5)
        layer.update(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found = layer.to_pca().moments_.covariance()
    assert error(found, reference.covariance(x.cpu())) <= 1e-12


def test_an_mps_tensor_is_touched_from_one_thread(rng, monkeypatch):
    touching = set()

    class Mps(torch.Tensor):
        is_cpu = False

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            touching.add(threading.get_ident())
            return super().__torch_function__(function, types, args, kwargs)

    monkeypatch.setattr(threads._BlasLimit, "callers_threads", lambda _: 4)
    monkeypatch.setattr(threads.limits, "cores", lambda: 4)
    monkeypatch.setattr("gpupca.compression.kernels.segment.TASK_BYTES", 10_000)
    host = torch.from_numpy(correlated(rng, 40_000, 128, np.float32))
    x, codec = host.as_subclass(Mps), Codec.fit(host[:999], 16)
    pca = PCA(4).fit(x)
    for rows in (x, host):
        PCA(4).fit(rows, sample_weight=x[:, 0].abs())
        out = pca.transform(rows, out=x[:, :4].clone())
    codec.search(x[:2], codec.encode(x))
    Passes(adapt(x), "cpu").column_sums()
    assert touching == {threading.get_ident()}
    np.testing.assert_allclose(out, PCA(4).fit_transform(host), atol=1e-4)
