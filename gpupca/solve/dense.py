"""The eigenpairs of the d × d covariance, by LAPACK or cuSOLVER."""

from dataclasses import dataclass

from gpupca.gather.accumulate import Accumulator
from gpupca.solve.assemble import Solution, Summary, assemble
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
        with gathered.scope():
            matrix = sums.scatter / summary.divisor
            if not options.center:
                add_outer(matrix, sums.mean * (summary.weight / summary.divisor) ** 0.5)
            if options.standardize:
                scale = backend.to_device(summary.scale(options))
                matrix /= scale
                matrix /= scale[:, None]
            variances, components = backend.eigh(matrix, k, overwrite=True)
            del matrix
        basis = assemble(summary, options, variances, components)
        return Solution(basis, gathered.columns, backend.name)
