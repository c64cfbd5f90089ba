"""A layer's matrix: turning its outputs, and going back from them. All is float64, on the host."""

from dataclasses import replace

import numpy as np

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import Floats
from gpupca.solve.basis import Basis


def aligned(basis: Basis, last: Floats) -> Affine:
    """The projection, with its scores turned to lie closest to those of the weight `last`.

    Procrustes: the orthonormal rows Q that minimise E‖xPQ − xLᵀ‖² are UWᵀ, where UΣWᵀ = PᵀCLᵀ.
    P is made of eigenvectors, so PᵀC is ΛPᵀ, times the columns' squared scales.
    """
    affine = replace(basis, whiten=bool(basis.whiten)).projection()  # ZCA is one such turn
    overlap = (basis.variances[:, None] * (affine.matrix.T * basis.scale)) @ (last * basis.scale).T
    left, _, right = np.linalg.svd(overlap, full_matrices=False)
    return replace(affine, matrix=affine.matrix @ (left @ right))


def inverse_of(weight: Floats, scale: Floats, rank: int) -> Floats:
    """From outputs to the nearest rows within the components, as (d, outputs)."""
    scaled = weight * scale
    lengths = np.linalg.norm(scaled, axis=1)
    divisors = lengths + (lengths == 0)
    units = scaled / divisors[:, None]
    overlaps = units @ units.T
    if np.abs(overlaps - np.diag(lengths > 0)).max() < 1e-6:
        # Orthogonal rows keep their digits however much their lengths differ.
        inverse = np.linalg.solve(overlaps + np.diag(lengths == 0), units).T / divisors
    else:
        left, sizes, right = np.linalg.svd(scaled, full_matrices=False)
        rounding = np.finfo(
            np.float32 if (weight.astype(np.float32) == weight).all() else float
        ).eps
        live = min(rank, int((sizes > max(rounding, 1e-14) * np.linalg.norm(sizes)).sum()))
        inverse = (right[:live].T / sizes[:live]) @ left[:, :live].T
    unscaled: Floats = scale[:, None] * inverse
    return unscaled
