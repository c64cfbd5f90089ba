"""How other libraries do each job. A fit gives the k largest variances, on the host."""

import importlib
import os
import sys
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from gpupca.base.dtypes import Array, is_bfloat16
from gpupca.base.ranges import ceil_div, slices
from gpupca.bench.rows import widened


def solvers(n: int, d: int, k: int) -> list[str]:
    """scikit-learn's default, by its documented rule; then its exact ones that may be quickest."""
    least = min(n, d)
    default = "randomized" if max(n, d) > 500 and k < 0.8 * least else "full"
    default = "covariance_eigh" if d <= 1000 and n >= 10 * d else default
    work = {"covariance_eigh": n * d * d + 12 * d**3, "full": 12 * n * d * least + 24 * least**3}
    if k < least:  # each of its products reads all the rows twice
        work["arpack"] = 40 * n * d * (30 + 3 * k)
    return list(dict.fromkeys([default, *(s for s in work if work[s] <= 4 * min(work.values()))]))


def by_scikit_learn(k: int, X: Array, solver: str = "auto") -> Array:
    from sklearn.decomposition import PCA

    X = widened(X) if is_bfloat16(X.dtype) else X
    return PCA(k, svd_solver=solver, random_state=0).fit(X).explained_variance_


def by_faiss(k: int, X: Array) -> Array:
    faiss = import_faiss()
    pca = faiss.PCAMatrix(X.shape[1], k)
    pca.max_points_per_d = len(X)  # by default it samples
    pca.train(X)
    return faiss.vector_to_array(pca.eigenvalues)[:k] / (len(X) - 1)


def by_cuml(k: int, X: Array) -> Array:
    with X.device:
        pca = importlib.import_module("cuml").PCA(n_components=k, output_type="numpy")
        return pca.fit(X).explained_variance_


def by_loop(k: int, batch: int, X: Any) -> Array:
    """Sums about the origin, as they are written by hand in NumPy or PyTorch."""
    xp = np if isinstance(X, np.ndarray) else sys.modules["torch"]
    d, dtype = X.shape[1], xp.promote_types(X.dtype, xp.float32)
    total, products = (xp.zeros(shape, dtype=dtype, device=X.device) for shape in (d, (d, d)))
    for rows in (xp.asarray(X[span], dtype=dtype) for span in slices(len(X), batch)):
        total += rows.sum(0)
        if xp is np:
            products += rows.T @ rows
        else:
            products.addmm_(rows.T, rows)
    squares = xp.linalg.eigh(products - xp.outer(total, total) / len(X))[0]
    return np.array(squares.tolist())[::-1][:k] / (len(X) - 1)


def faiss_codecs(d: int, size: int) -> list[str]:
    """Of `size` bytes: a quick one, and a better one. `OPQ` is better still, but takes minutes."""
    quick = f"PCAR{2 * size},SQ4" if 2 * size <= d else f"PCAR{size},SQ8"
    return [quick, f"Pad{ceil_div(d, size) * size},PQ{size}np"]


def by_faiss_codec(factory: str, X: Array) -> tuple[Any, Array]:
    faiss = import_faiss()
    codec = faiss.index_factory(X.shape[1], factory)
    if "PQ" in factory:  # on few rows, each of its k-means would print a warning
        faiss.downcast_index(codec.index).pq.cp.min_points_per_centroid = 1
    codec.train(X)
    return codec.sa_decode, codec.sa_encode(X)


def as_tensor(device: str, X: Array) -> Any:
    import torch

    if is_bfloat16(X.dtype):
        return torch.from_numpy(X.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(X).to(device)


def import_faiss() -> Any:
    """With NumPy's OpenBLAS kernel: its own older OpenBLAS takes a slow one on new processors."""
    if "faiss" in sys.modules or "OPENBLAS_CORETYPE" in os.environ:
        return importlib.import_module("faiss")
    for pool in threadpool_info():
        if pool["internal_api"] == "openblas" and pool["architecture"]:
            os.environ["OPENBLAS_CORETYPE"] = pool["architecture"]
    try:
        return importlib.import_module("faiss")
    finally:
        os.environ.pop("OPENBLAS_CORETYPE", None)
