"""Eigenpairs that the largest has swamped, as where a time stands beside a concentration."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import DOUBLE_NOISE, ROOT_NOISE, Floats, is_narrow
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.faint import root_of
from gpupca.gather.probe import STEEP, correlation
from gpupca.solve.krylov import Operator
from gpupca.solve.operators import on_the_host
from gpupca.solve.options import Options
from gpupca.solve.summary import RESOLVED, RESOLVED_AGAIN, Summary

WHOLE = 1e-6  # a correlation with no less variance in any direction has no null one


def all_pairs(
    gathered: Accumulator,
    summary: Summary,
    options: Options,
    rough: Callable[[int], tuple[Floats, Floats]],
) -> tuple[Summary, Floats, Floats]:
    """`rough` is the eigensolver. The summary is given back with the noise that is left."""
    sums, squares = gathered.total(), summary.squares(options)
    assert sums is not None
    is_steep = squares[squares > 0].min() < STEEP * squares.max()
    # A root keeps null directions null, whose rounding would hide tiny columns or a faint mean.
    needs_root = sums.root is not None or not (options.center or is_narrow(sums.input_roundoff))
    if is_steep and not needs_root:
        every, backend = np.arange(len(squares)), gathered.backend
        may_be_whole = options.center and squares.all()
        needs_root = not (
            may_be_whole and backend.is_definite(correlation(sums, backend, every), WHOLE)
        )
    if not needs_root:
        times, unit = on_the_host(gathered, summary, options)
        values, vectors = rough(len(squares))
        values, noise = values / unit, DOUBLE_NOISE * squares / unit
        with threads.for_factoring(len(squares)):
            for _ in range(1 + is_steep):
                values, vectors = _solved_again(times, noise, values, vectors)
            if not is_steep or _are_uncorrelated(times, values, vectors):
                return summary, values * unit, vectors
    if summary.arithmetic_noise <= DOUBLE_NOISE:
        summary = replace(summary, arithmetic_noise=ROOT_NOISE)
    mean = [] if options.center else [summary.mean * summary.weight**0.5]
    with threads.for_factoring(len(squares)):
        root = np.vstack([root_of(sums.map(gathered.backend.to_host)), *mean])
        return summary, *_of_root(root / summary.scale(options) / summary.divisor**0.5, squares)


def _are_uncorrelated(times: Operator, values: Floats, vectors: Floats) -> bool:
    """Whether the small pairs' scores are, with all the others: which shows that they are right."""
    if not values[-1] > RESOLVED_AGAIN:
        return False
    first, whitened = np.count_nonzero(values > STEEP), vectors / np.sqrt(values)[:, None]
    found = times(whitened[first:]) @ whitened.T
    return np.allclose(found, np.eye(len(found), len(values), int(first)), 0, 1e-4)


def _of_root(root: Floats, squares: Floats) -> tuple[Floats, Floats]:
    """Its span is found first. With the largest columns first, QR respects each one's scale."""
    import scipy.linalg

    order, unit = np.argsort(-squares), squares.max()
    axes = scipy.linalg.qr(root.T[order], pivoting=True)[0][np.argsort(order)].T
    span, root = axes[: len(root)], root / unit**0.5
    values, turn = CPU.eigh((inner := span @ root.T) @ inner.T, len(span))
    noise = ROOT_NOISE * squares / unit
    values, span[...] = _solved_again(lambda V: V @ root.T @ root, noise, values, turn @ span)
    return np.pad(values * unit, (0, len(axes) - len(values))), axes


def _solved_again(
    times: Operator, noise: Floats, values: Floats, vectors: Floats
) -> tuple[Floats, Floats]:
    """Of all the pairs. The small ones are solved within their own span, and so on.

    `noise` is what the rounding of `times` may add to a value, along each column.
    """
    count, is_real = 0, values > 0
    while is_real[count:].any() and values[count] > RESOLVED_AGAIN * values[0]:
        count += int(np.count_nonzero(values[count:] >= RESOLVED * values[count]))
        if count == len(values):
            break
        large, small = vectors[:count], vectors[count:]
        leaks = times(small) @ large.T / np.where(is_real, values, np.inf)[:count]
        leaks[np.abs(leaks) > 1e-4] = 0  # no true one is so large
        # As three shears, which keep them orthonormal to the second order.
        small -= leaks @ large / 2
        large += leaks.T @ small
        small -= leaks @ large / 2
        own, turn = np.linalg.eigh(times(small) @ small.T)
        values[count:], small[...] = own[::-1], turn.T[::-1] @ small
        is_real = values > vectors**2 @ noise
    order = np.argsort(-values, kind="stable")
    return values[order], vectors[order]
