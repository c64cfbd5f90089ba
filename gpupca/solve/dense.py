"""The eigenpairs of the d × d covariance, by LAPACK or cuSOLVER."""

from dataclasses import dataclass
from functools import cache

from gpupca.base.dtypes import Floats
from gpupca.gather.accumulate import Accumulator
from gpupca.solve.assemble import Solution, assemble
from gpupca.solve.options import Options
from gpupca.solve.small_pairs import all_pairs
from gpupca.solve.summary import RESOLVED, Summary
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

        @cache
        def pairs(count: int) -> tuple[Floats, Floats]:
            matrix = sums.scatter / summary.divisor
            if not options.center:
                add_outer(matrix, sums.mean * (summary.weight / summary.divisor) ** 0.5)
            if options.standardize:
                scale = backend.to_device(summary.scale(options))
                matrix /= scale
                matrix /= scale[:, None]
            return backend.eigh(matrix, count, overwrite=True)

        # The least variance is at most that of any column, so a first solve may be sure to lose it.
        squares = summary.squares(options)
        again = k == len(squares) and any((squares > 0) & (squares < RESOLVED * squares.max()))
        with gathered.scope():
            if not again:
                variances, components = pairs(k)
                again = summary.hides_small_pairs(options, variances, sums.root is not None)
            if again:
                summary, variances, components = all_pairs(gathered, summary, options, pairs)
        basis = assemble(summary, options, variances, components, again)
        return Solution(basis, gathered.columns, backend.name)
