"""From eigenpairs to a basis, whichever solver found them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpupca.base.dtypes import (
    DOUBLE_NOISE,
    EPSILON,
    NARROW_NOISE,
    Floats,
    is_narrow,
)
from gpupca.base.ranges import first_true, slices
from gpupca.gather.accumulate import Accumulator
from gpupca.inputs import Columns
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options
from gpupca.solve.rank import components_for_share, most_likely_rank
from gpupca.solve.summary import RESOLVED_AGAIN, Summary

SIGN_TOLERANCE = 1e-4
MOST_DWARFING = 1e5  # beyond this, what float64 cannot resolve may be more than rounding
ROUNDING_MARGIN = 2.5  # times the variance that storing the rows adds


class Solution(NamedTuple):
    basis: Basis
    columns: Columns
    device: str  # where it was found


def assemble(
    summary: Summary,
    options: Options,
    variances: Floats,
    components: Floats,
    solved_again: bool = False,
) -> Basis:
    """Choose how many eigenpairs to keep, fix their signs, and mark those that are only noise."""
    scale, total = summary.scale(options), summary.total_variance(options)
    variances = np.maximum(variances, 0)
    # The noise floor of docs/precision.md: from the products, the stored rows, and the solver.
    products, _, sampled = summary.noise_along(variances, components, options)
    is_constant = summary.variance == 0
    is_null = is_constant & (options.center | (summary.mean == 0))
    largest = variances.max(initial=0)
    solver = 16 * EPSILON * largest
    if solved_again:
        own = np.einsum("kj,j->k", np.abs(components), np.sqrt(summary.variance) / scale) ** 2
        share = min(16 * EPSILON, summary.arithmetic_noise)
        solver = np.minimum(solver, share * own + RESOLVED_AGAIN * largest)
    if is_null.any():  # along which any variance has leaked from the other columns
        variances[(components[:, is_null] ** 2).sum(axis=1) > 0.5] = 0
    is_noise = variances <= products + ROUNDING_MARGIN * sampled + solver
    if not is_narrow(summary.input_roundoff) and summary.arithmetic_noise <= DOUBLE_NOISE:
        variances[variances <= products + solver] = 0  # the rows showed nothing there

    k = min(len(variances), summary.pairs_needed(options))
    if options.n_components == "mle":
        shown, tiny = (
            (variances * ~is_noise, RESOLVED_AGAIN) if solved_again else (variances, 1e-15)
        )
        k = most_likely_rank(shown, summary.weight, tiny)
    elif options.n_components is not None and options.count is None:
        k = components_for_share(variances, total, float(options.n_components))
    spanned = summary.count - options.center
    if summary.most_dwarfing > MOST_DWARFING:  # the noise variance rests on the next one
        _check_not_swamped(summary, variances < 1000 * products, components, min(k + 1, spanned))
    if not summary.input_roundoff:
        spanned = min(k, spanned)
        _check_whole_numbers(summary, options, variances[:spanned], components[:spanned])
    kept = components if k >= len(components) else components[:k].copy()
    is_whole = solved_again and len(variances) >= summary.max_rank
    return Basis(
        mean=summary.mean if options.center else np.zeros_like(summary.mean),
        scale=scale,
        components=_with_fixed_signs(np.ascontiguousarray(kept)),
        variances=variances[:k].copy(),
        is_noise=is_noise[:k].copy(),
        variance_left=float(variances[k:].sum()) if is_whole else None,
        is_constant=is_constant if is_constant.any() else None,
        constants=summary.mean * is_constant if (is_constant != is_null).any() else None,
        input_roundoff=summary.input_roundoff,
        total_variance=total,
        max_rank=summary.max_rank,
        count=summary.count,
        divisor=float(summary.divisor),
        **options.whitening,
    )


def check_resolved(gathered: Accumulator, options: Options, basis: Basis) -> None:
    """Refuse variances that are smaller than these moments were gathered for."""
    sums = gathered.total()
    if gathered.precision == "fast" or sums is None or sums.sound is None:
        return
    if sums.noise_for(options.kept) <= DOUBLE_NOISE:
        return
    summary = Summary.of(gathered, options)
    products, stored, _ = summary.noise_along(basis.variances, basis.components, options)
    products *= min(1, NARROW_NOISE / sums.arithmetic_noise)  # "fast" was asked for
    # The true errors are some tenths of the bound. Directions past the rows' count are null.
    # Half-precision rows may be as rough themselves, unless a variance far under that belies it.
    is_rough = (stored >= products / 10) & (basis.variances >= stored / 16)
    is_lost = (basis.variances < 10 * products) & ~is_rough
    if (first := first_true(is_lost[: basis.count - options.center])) is not None:
        raise ValueError(
            f"the variance of component {first + 1:,} is too small for these moments, which were "
            f"gathered for larger ones; keep at most {first:,}, gather the rows again, or pass "
            "precision='fast' to accept rough small variances"
        )


def _check_not_swamped(
    summary: Summary, is_lost: NDArray[np.bool_], components: Floats, needed: int
) -> None:
    are_all = len(components) == len(summary.mean)
    if are_all and np.sum(components[is_lost] ** 2 * (summary.dwarfing > MOST_DWARFING)) < 1e-6:
        return  # such directions lie among the other columns, so are null
    if (first := first_true(is_lost[:needed])) is not None:
        raise ValueError(
            f"a few rows are over {summary.most_dwarfing:.0e} times the rest, as fill values may "
            f"be, and float64 cannot hold component {first + 1:,} beside them; drop those rows, "
            "or replace such values by NaN and pass missing='mean'"
        )


def _check_whole_numbers(
    summary: Summary, options: Options, variances: Floats, components: Floats
) -> None:
    """Integers are exact, but float64 rounds those beyond 2⁵³, as times in nanoseconds are."""
    sizes = np.abs(summary.mean) + 2 * np.sqrt(summary.variance)
    if (is_rounded := (sizes > 2.0**53) & (summary.variance > 0)).any():
        noise = (np.spacing(sizes) * is_rounded / summary.scale(options)) ** 2 / 12
        if (first := first_true(variances < 100 * (components**2 @ noise))) is not None:
            raise ValueError(
                f"component {first + 1:,} rests on the last digits of integers beyond 2**53, which "
                "float64 rounds; subtract an offset from those columns, or keep fewer components"
            )


def _with_fixed_signs(components: Floats) -> Floats:
    """Near-ties go to the first loading, so that rounding cannot flip a sign between backends."""
    for rows in slices(len(components), 64):
        block = components[rows]
        size = np.abs(block)
        leading = (size >= (1 - SIGN_TOLERANCE) * size.max(axis=1, keepdims=True)).argmax(axis=1)
        block *= np.sign(block[np.arange(len(block)), leading])[:, None]
    return components
