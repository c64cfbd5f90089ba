"""A layer's matrix: what float32 can hold of it, turning it, and inverting it. All is float64."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import FLOAT32, Floats, roundoff
from gpupca.base.ranges import first_true
from gpupca.gather.accumulate import Accumulator
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options
from gpupca.solve.summary import COMPUTED_NOISE, Summary
from gpupca.sums import Sums

MOST_FLOAT32_DWARFING, MOST_OUTLASTED = 1e4, 1e8
FADED = 1e-10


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


def outlasting_a_spike(gathered: Accumulator) -> Accumulator:
    """The other rows stay right beside it, so only what is tiny among them is taken for noise."""
    sums = gathered.total()
    if not (sums and MOST_FLOAT32_DWARFING < sums.most_dwarfing < MOST_OUTLASTED):
        return gathered
    sums = replace(sums, dwarfing=np.minimum(sums.dwarfing, MOST_FLOAT32_DWARFING))
    return gathered.adopt(sums, None, gathered.place)


def without_dead_units(gathered: Accumulator, last_batch: Tensor | None) -> Accumulator:
    """Under momentum their variance fades without ever being 0, and their gain would overflow."""
    if (sums := gathered.total()) is None:
        return gathered
    squares = gathered.read(lambda sums: sums.scatter.diagonal())
    # Its mean fades as its variance does, and so twice as fast as its deviation.
    of_mean = gathered.weight * gathered.read(lambda sums: sums.mean) ** 2
    is_dead = (of_mean < FADED * squares) & (squares < max(FADED * squares.max(), 1e-50))
    if is_dead.any() and last_batch is not None:  # a centred unit has no mean either
        is_dead &= ~last_batch.reshape(-1, len(squares)).any(dim=0).bool().cpu().numpy()
    if not (is_dead.any() and gathered.weight < gathered.count):
        return gathered
    with gathered.scope():
        is_live = gathered.backend.to_device(1.0 - is_dead)
        root = None if sums.root is None else sums.root * ~is_dead
        sums = replace(sums, scatter=sums.scatter * is_live * is_live[:, None], root=root)
        return gathered.adopt(sums, None, gathered.place)


def check_float32(
    gathered: Accumulator, options: Options, basis: Basis, may_be_rough: bool
) -> None:
    """Refuse to whiten, by float32 weights, what those cannot resolve."""
    summary = Summary.of(gathered, options)
    tempered = np.nan_to_num(basis.divisors, posinf=0) ** 2  # `eps` and `shrinkage` bound the gain
    if summary.most_dwarfing > MOST_FLOAT32_DWARFING:
        raise ValueError(
            f"a few rows are over {summary.most_dwarfing:.0e} times the rest, and float32 cannot "
            "whiten the others beside them; reset() and mask such rows, or pass precision='double'"
        )
    if summary.input_roundoff < (u := roundoff(FLOAT32)):
        rough = replace(summary, input_roundoff=u)
        products, stored, _ = rough.noise_along(basis.variances, basis.components, options)
        noise = products + stored
        if (first := first_true((tempered <= noise) & ~basis.is_noise)) is not None:
            raise ValueError(
                f"component {first + 1:,} is too small for float32 to whiten; pass "
                "precision='double', or if it is only noise, give the rows as float32"
            )
    if not may_be_rough and replace(basis, variances=tempered).projection().cancels:
        raise ValueError(
            "the last components are too small for float32 to whiten; keep fewer, or pass "
            "precision='double'"
        )


def spreads(weight: Floats, sums: Sums) -> Floats:
    """The deviation of each output on the gathered rows, or 0 if that is only rounding."""
    variances = np.vecdot(weight @ sums.scatter, weight)
    noise = max(sums.arithmetic_noise, COMPUTED_NOISE) * (squares := sums.scatter.diagonal())
    noise += sums.weight * (sums.input_roundoff * sums.mean) ** 2 * (squares > 0)
    return np.asarray(np.sqrt(variances * (variances > weight**2 @ noise) / (sums.weight or 1)))
