"""gpupca and its peers, each by its fastest exact method."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import threadpoolctl

import gpupca
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.dtypes import Array, is_bfloat16, is_float

BASELINE = "scikit-learn"


@dataclass(frozen=True)
class Contender:
    name: str
    fit: Callable[[Any, int], Array]  # rows and k to the k largest variances, on the host
    place: Callable[[Array], Any] = lambda rows: rows  # where it wants them; this is not timed


def installed(backends: list[Backend]) -> Iterator[Contender]:
    """gpupca on each of these, and then the peers that are installed."""
    cards = [backend for backend in backends if backend is not CPU]
    for backend in backends:
        fit = partial(by_gpupca, device=backend.name)
        if backend is CPU:
            yield Contender("gpupca cpu", fit)
        else:
            yield Contender(f"gpupca {backend.name}", fit, partial(_to_card, backend))
            yield Contender(f"gpupca {backend.name} from host", fit)
    yield Contender(BASELINE, by_scikit_learn)
    if importlib.util.find_spec("faiss"):
        yield Contender("faiss", by_faiss)
    if importlib.util.find_spec("torch"):
        yield Contender("PyTorch cpu", by_torch, as_tensor)
        if cards:
            device = cards[0].name
            yield Contender(f"PyTorch {device}", by_torch, lambda X: as_tensor(X).to(device))
    if cards and importlib.util.find_spec("cuml"):
        yield Contender(f"cuML {cards[0].name}", by_cuml, partial(_to_card, cards[0]))


def by_gpupca(X: Any, k: int, device: str = "cpu") -> Array:
    return gpupca.PCA(k, device=device).fit(X).explained_variance_


def by_scikit_learn(X: Array, k: int) -> Array:
    from sklearn.decomposition import PCA

    X = X.astype(np.float32) if is_bfloat16(X.dtype) else X
    return PCA(k, svd_solver="covariance_eigh").fit(X).explained_variance_


def by_faiss(X: Array, k: int) -> Array:
    faiss = import_faiss()
    pca = faiss.PCAMatrix(X.shape[1], k)
    pca.max_points_per_d = len(X)  # by default it samples
    pca.train(X)
    return faiss.vector_to_array(pca.eigenvalues)[:k] / (len(X) - 1)


def by_torch(X: Any, k: int) -> Array:
    """The usual recipe. PyTorch's own `pca_lowrank` is slower, and only approximate."""
    import torch

    X = X.to(torch.promote_types(X.dtype, torch.float32))
    centred = X - X.mean(dim=0)
    return torch.linalg.eigh(centred.T @ centred / (len(X) - 1))[0].flip(0)[:k].cpu().numpy()


def by_cuml(X: Array, k: int) -> Array:
    X = X if is_float(X.dtype) and X.dtype.itemsize >= 4 else X.astype(np.float32)
    with X.device:
        pca = importlib.import_module("cuml").PCA(n_components=k, output_type="numpy")
        return pca.fit(X).explained_variance_


def as_tensor(X: Array) -> Any:
    import torch

    if is_bfloat16(X.dtype):
        return torch.from_numpy(X.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(X)


def import_faiss() -> Any:
    """faiss ships an older OpenBLAS, which takes a slow kernel on processors that it does not
    know. This gives it the one that NumPy chose."""
    variable, kernel = "OPENBLAS_CORETYPE", None
    if "faiss" not in sys.modules and variable not in os.environ:
        pools = threadpoolctl.threadpool_info()
        kernel = next((p["architecture"] for p in pools if p["internal_api"] == "openblas"), None)
    if not kernel:
        return importlib.import_module("faiss")
    os.environ[variable] = kernel
    try:
        return importlib.import_module("faiss")
    finally:
        del os.environ[variable]


def _to_card(backend: Backend, X: Array) -> Array:
    with backend.scope():
        return backend.to_device(X)
