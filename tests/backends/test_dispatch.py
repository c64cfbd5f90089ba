import re
import sys

import numpy as np
import pytest
import torch

from gpupca import PCA, Moments, cli
from gpupca.backends import dispatch
from gpupca.backends.cuda import probe
from tests.support import reference
from tests.support.reference import correlated, error


@pytest.fixture
def auto(simulated, monkeypatch):
    monkeypatch.delenv("GPUPCA_DEVICE")
    probe._open.cache_clear()
    return simulated


def test_cuda_is_an_order(monkeypatch):
    monkeypatch.setattr(probe, "count_cards", lambda: 0)
    with pytest.raises(RuntimeError, match="no NVIDIA driver"):
        PCA(device="cuda").fit(np.eye(3))
    monkeypatch.setenv("GPUPCA_DEVICE", "cuda")
    with pytest.raises(RuntimeError, match="no NVIDIA driver"):
        PCA().fit(np.eye(3))
    assert PCA(device="cpu").fit(np.eye(3)).device_ == "cpu"
    monkeypatch.setenv("GPUPCA_DEVICE", "tpu")
    with pytest.raises(ValueError, match="GPUPCA_DEVICE"):
        PCA().fit(np.eye(3))


def test_host_rows_move_to_the_gpu_once_there_are_enough(auto, rng, monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_GPU_PRODUCTS", 500 * 128**2)
    monkeypatch.setattr("gpupca.gather.pool.POOL_ROWS", 600)  # they move when a pool is full
    X = correlated(rng, 600, 128)
    pca = PCA(2).partial_fit(X[:300])
    assert pca.device_ == "cpu"
    assert pca.partial_fit(X[300:]).device_ == "cuda:0"
    assert error(pca.moments_.covariance(), reference.covariance(X)) <= 1e-12
    assert PCA().fit(X.reshape(-1, 2)).device_ == "cpu"


def test_gpu_rows_stay_on_their_gpu(auto, rng):
    cupy, X = sys.modules["cupy"], correlated(rng, 40, 3)
    with cupy.cuda.Device(1):
        rows = cupy.asarray(X)
    pca = PCA().fit(rows)
    assert (pca.device_, pca.transform(rows).device.id) == ("cuda:1", 1)
    np.testing.assert_allclose(pca.transform([rows[:9], rows[9:]]).get(), pca.transform(X))
    assert PCA(device="cuda").fit(rows).device_ == "cuda:1"
    with pytest.raises(RuntimeError, match="no cuda:2"):
        PCA(device="cuda:2").fit(X)

    total = Moments("cuda:0").update(rows) + pca.moments_ + Moments("cpu").update(rows)
    assert PCA().fit_moments(total).device_ == "cuda:0"
    assert PCA(device="cpu").fit_moments(total).device_ == "cpu"
    assert error(total.covariance(), reference.covariance(X)) <= 1e-12


def test_cpu_order_still_answers_on_the_gpu(card, rng):
    X = correlated(rng, 40, 3)
    pca = PCA(device="cpu").fit(card.put(X))
    assert pca.device_ == "cpu"
    np.testing.assert_allclose(pca.transform(card.put(X)).get(), pca.transform(X))
    scores = pca.transform(card.put_tensor(torch.from_numpy(X)))
    assert scores.is_cuda
    np.testing.assert_allclose(scores.cpu(), pca.transform(X))


@pytest.fixture
def tensor(auto, rng):
    return auto.put_tensor(torch.from_numpy(correlated(rng, 40, 3)))


def backend_of(moments):
    return type(moments._accumulator.backend).__name__


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize("lack", ["CuPy", "CUDA"])
def test_tensors_go_to_pytorch_where_cupy_cannot_serve(tensor, monkeypatch, device, lack):
    assert backend_of(Moments(device).update(tensor)) == "CudaBackend"
    probe._open.cache_clear()
    if lack == "CuPy":
        monkeypatch.setitem(sys.modules, "cupy", None)
    else:
        monkeypatch.setattr(torch.version, "hip", "7.0")
    pca, X = PCA(device=device).fit(tensor), tensor.cpu().numpy()
    assert backend_of(pca.moments_) == "TorchBackend"
    assert pca.transform(tensor).is_cuda
    np.testing.assert_allclose(pca.transform(tensor).cpu(), PCA(device="cpu").fit_transform(X))
    assert backend_of(Moments("cpu").update(tensor)) == "CpuBackend"


def test_host_rows_without_cupy_warn_once_or_raise(auto, rng, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(dispatch, "MIN_GPU_PRODUCTS", 1)
    X = correlated(rng, 40, 128)
    with pytest.warns(RuntimeWarning, match=r"pip install.*cuda1[23].*using the CPU") as caught:
        devices = [PCA().fit(X).device_ for _ in range(2)]
    assert (len(caught), devices) == (1, ["cpu", "cpu"])
    with pytest.raises(RuntimeError, match="CuPy cannot be imported"):
        PCA(device="cuda").fit(X)


def test_a_cupy_that_is_too_old_is_named_before_pytorch_takes_over(tensor, monkeypatch):
    monkeypatch.setattr(sys.modules["cupy"], "__version__", "13.5.1")
    with pytest.warns(RuntimeWarning, match=r"older than 13\.6.*using PyTorch") as caught:
        names = [backend_of(Moments().update(tensor)) for _ in range(2)]
    assert (len(caught), names) == (1, ["TorchBackend"] * 2)


def test_doctor_says_that_pytorch_runs(auto, monkeypatch, capsys):
    monkeypatch.setattr(probe, "count_cards", lambda: 0)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr("gpupca.cli.doctor.CHECK_SHAPE", (600, 20))
    monkeypatch.setattr(
        "gpupca.cli.doctor._as_gpu_tensor", lambda X, _: auto.put_tensor(torch.from_numpy(X))
    )
    assert cli.run(["doctor"]) == 0
    assert re.search(
        r"GPU tensors: PyTorch .* ROCm\ncheck on a GPU tensor.* ok", capsys.readouterr().out
    )


def test_missing_library_is_named(auto, monkeypatch):
    def missing():
        raise ImportError("libcublas.so.12: cannot open shared object file")

    monkeypatch.setattr(sys.modules["cupy"].cuda, "get_cublas_handle", missing)
    with pytest.warns(RuntimeWarning, match="libcublas"):
        assert PCA().fit(auto.put(np.eye(3))).device_ == "cpu"
