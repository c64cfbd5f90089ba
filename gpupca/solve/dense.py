"""The eigenpairs of the d × d covariance, by LAPACK or cuSOLVER."""

from dataclasses import dataclass

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, Floats
from gpupca.gather.accumulate import Accumulator
from gpupca.solve.assemble import RESOLVED, Solution, Summary, assemble
from gpupca.solve.options import Options
from gpupca.sums import add_outer


@dataclass(frozen=True)
class Dense:
    def __str__(self) -> str:
        return "the dense solver on the covariance"

    def solve(self, gathered: Accumulator, options: Options) -> Solution:
        summary, sums, backend = Summary.of(gathered, options), gathered.total(), gathered.backend
        assert sums is not None
        assert gathered.columns is not None
        k = summary.pairs_needed(options)
        summary.total_variance(options)  # which raises if the matrix would overflow

        def matrix() -> Array:
            matrix = sums.scatter / summary.divisor
            if not options.center:
                add_outer(matrix, sums.mean * (summary.weight / summary.divisor) ** 0.5)
            if options.standardize:
                scale = backend.to_device(summary.scale(options))
                matrix /= scale
                matrix /= scale[:, None]
            return matrix

        with gathered.scope():
            variances, components = backend.eigh(matrix(), k, overwrite=True)
            if again := summary.hides_small_pairs(options, variances):
                if k < (d := len(summary.mean)):
                    variances, components = backend.eigh(matrix(), d, overwrite=True)
                variances, components = _solved_again(backend, matrix(), variances, components, k)
        basis = assemble(summary, options, variances, components, again)
        return Solution(basis, gathered.columns, backend.name)


def _solved_again(
    backend: Backend, matrix: Array, values: Floats, vectors: Floats, k: int
) -> tuple[Floats, Floats]:
    """The small pairs, from the matrix within their own span, where no large one rounds them."""
    count = int(np.count_nonzero(values >= RESOLVED * values[0]))
    large, small = vectors[:count], vectors[count:]

    def times(rows: Floats) -> Floats:
        return np.asarray(backend.to_host(backend.to_device(rows) @ matrix))

    leaks = times(small) @ large.T / values[:count]
    large[...], small[...] = large + leaks.T @ small, small - leaks @ large
    own, turn = np.linalg.eigh(times(small) @ small.T)
    values[count:], small[...] = own[::-1], turn.T[::-1] @ small
    order = np.argsort(-values, kind="stable")[:k]
    return values[order], vectors[order]
