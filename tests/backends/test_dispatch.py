import sys

import numpy as np
import pytest
import torch

from gpupca import PCA, Moments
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


def test_gpu_without_cupy_warns_once(auto, rng, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    tensor = auto.put_tensor(torch.from_numpy(correlated(rng, 40, 3)))
    with pytest.warns(RuntimeWarning, match=r"pip install.*cuda1[23]") as caught:
        scores = [PCA().fit_transform(tensor) for _ in range(2)]
    assert (len(caught), scores[0].is_cuda) == (1, True)
    with pytest.raises(RuntimeError, match="CuPy cannot be imported"):
        PCA(device="cuda").fit(tensor)


def test_missing_library_is_named(auto, monkeypatch):
    def missing():
        raise ImportError("libcublas.so.12: cannot open shared object file")

    monkeypatch.setattr(sys.modules["cupy"].cuda, "get_cublas_handle", missing)
    with pytest.warns(RuntimeWarning, match="libcublas"):
        assert PCA().fit(auto.put(np.eye(3))).device_ == "cpu"
