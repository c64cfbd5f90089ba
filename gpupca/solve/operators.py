"""Products with the matrix to be solved."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import (
    Array,
    Floats,
)
from gpupca.gather.accumulate import Accumulator
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options
from gpupca.solve.summary import Summary


def scaled_operator(
    backend: Backend, times_scatter: Callable[[Array], Array], summary: Summary, options: Options
) -> tuple[Callable[[Array], Array], float]:
    """Products with the matrix to solve, over its trace so that none overflows; and the trace."""
    unit, scale = summary.total_variance(options) or 1.0, summary.scale(options)
    # A constant column has no scatter, however large a factor its rounding noise would be given.
    factor = backend.to_device(
        (summary.variance > 0) / (scale * np.sqrt(summary.divisor) * np.sqrt(unit))
    )
    mean = summary.mean / scale * np.sqrt(summary.weight / summary.divisor) / np.sqrt(unit)
    mean = None if options.center else backend.to_device(mean[None])

    def multiply(vectors: Array) -> Array:
        product = times_scatter(vectors * factor) * factor
        return product if mean is None else product + (vectors @ mean.T) * mean

    return multiply, unit


def squares_left(multiply: Callable[[Floats], Floats], vectors: Floats, probes: int) -> float:
    """The sum of the squares of the eigenvalues that `vectors` leave out of an operator.

    Exact with as many probes as columns; else Hutchinson's estimate.
    """
    d = vectors.shape[1]
    signs = np.eye(d) if probes >= d else np.random.default_rng(0).choice([-1, 1], (probes, d))
    block = signs / np.sqrt(1 if probes >= d else probes)
    block = multiply(block - (block @ vectors.T) @ vectors)
    return float(np.sum((block - (block @ vectors.T) @ vectors) ** 2))


def with_squares_left(basis: Basis, gathered: Accumulator, options: Options) -> Basis:
    """For a model that is about to lose its moments."""
    summary = Summary.of(gathered, options)
    with gathered.scope():
        times, _ = on_the_host(gathered, summary, options)
        return replace(basis, squares_left=squares_left(times, basis.components, 128))


def on_the_host(
    gathered: Accumulator, summary: Summary, options: Options
) -> tuple[Callable[[Floats], Floats], float]:
    """`scaled_operator` of the sums, for vectors on the host."""
    sums, backend = gathered.total(), gathered.backend
    assert sums is not None
    multiply, unit = scaled_operator(backend, lambda V: V @ sums.scatter, summary, options)
    return lambda V: backend.to_host(multiply(backend.to_device(V))), unit
