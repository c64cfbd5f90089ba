"""gpupca and its peers, each by its fastest exact method."""

import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import threadpoolctl

import gpupca
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, is_bfloat16, is_float
from gpupca.bench.rows import head
from gpupca.inputs import Rows

BASELINE = "scikit-learn"

Fit: TypeAlias = Callable[[Any, int], Array]  # rows and k to the k largest variances, on the host


@dataclass(frozen=True)
class Contender:
    name: str
    # Its ways to fit n × d rows to k components, by name. Each is tried, and the quickest counts.
    methods: Callable[[int, int, int], dict[str, Fit]]
    place: Callable[[Array], Any] = lambda rows: rows  # where it wants them; this is not timed
    package: str | None = None  # whose BLAS takes its products
    most_rows: float = math.inf


def installed(backends: list[Backend]) -> Iterator[Contender]:
    """gpupca on each of these, and then the peers that are installed."""
    cards = [backend for backend in backends if backend is not CPU]
    for backend in backends:
        methods = _only(partial(by_gpupca, device=backend.name))
        if backend is CPU:
            yield Contender("gpupca cpu", methods)
        else:
            yield Contender(f"gpupca {backend.name}", methods, partial(_to_card, backend))
            yield Contender(f"gpupca {backend.name} from host", methods)
    yield Contender(BASELINE, exact_solvers, package="numpy")
    default = _only(partial(by_scikit_learn, solver="auto"))
    yield Contender(f"{BASELINE} default", default, package="numpy")
    if importlib.util.find_spec("faiss"):
        yield Contender("faiss", _only(by_faiss), package="faiss")
    if importlib.util.find_spec("torch"):
        yield Contender("PyTorch cpu", _only(by_torch), as_tensor, "torch")
        if cards:
            device = cards[0].name
            yield Contender(f"PyTorch {device}", _only(by_torch), lambda X: as_tensor(X).to(device))
    if cards and importlib.util.find_spec("cuml"):
        yield Contender(f"cuML {cards[0].name}", _only(by_cuml), partial(_for_cuml, cards[0]))


def from_files(backends: list[Backend], files: Rows, most_rows: int) -> Iterator[Contender]:
    """gpupca again, reading as many rows as the others are given in memory."""
    for backend in backends:
        yield Contender(
            f"gpupca {backend.name} from files",
            _only(partial(by_gpupca, device=backend.name)),
            lambda X: head(files, len(X)),
            most_rows=most_rows,
        )


def exact_solvers(n: int, d: int, k: int) -> dict[str, Fit]:
    """Those of scikit-learn's that could be the quickest, by a rough count of their work."""
    least = min(n, d)
    work = {"covariance_eigh": n * d * d + 12 * d**3, "full": 12 * n * d * least + 24 * least**3}
    if k < least:  # each of its products reads all the rows twice
        work["arpack"] = 40 * n * d * (30 + 3 * k)
    likely = (name for name in work if work[name] <= 4 * min(work.values()))
    return {name: partial(by_scikit_learn, solver=name) for name in likely}


def by_gpupca(X: Any, k: int, device: str = "cpu") -> Array:
    return gpupca.PCA(k, device=device).fit(X).explained_variance_


def by_scikit_learn(X: Array, k: int, solver: str = "covariance_eigh") -> Array:
    from sklearn.decomposition import PCA

    X = X.astype(np.float32) if is_bfloat16(X.dtype) else X
    return PCA(k, svd_solver=solver, random_state=0).fit(X).explained_variance_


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


def _for_cuml(backend: Backend, X: Array) -> Array:
    """It works by columns, in float32 or float64, and would copy any other rows first."""
    dtype = X.dtype if is_float(X.dtype) and X.dtype.itemsize >= 4 else np.float32
    return _to_card(backend, np.asfortranarray(X, dtype))


def _only(fit: Fit) -> Callable[[int, int, int], dict[str, Fit]]:
    return lambda n, d, k: {"": fit}
