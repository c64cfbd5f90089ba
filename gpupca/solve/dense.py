"""The eigenpairs of the d × d covariance, by LAPACK or cuSOLVER."""

from dataclasses import dataclass, replace

from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import DOUBLE_NOISE, ROOT_NOISE, Floats, is_narrow
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.faint import root_of
from gpupca.solve.assemble import Solution, assemble
from gpupca.solve.operators import on_the_host, scaled_operator
from gpupca.solve.options import Options
from gpupca.solve.small_pairs import solved_again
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

        def pairs(count: int) -> tuple[Floats, Floats]:
            matrix = sums.scatter / summary.divisor
            if not options.center:
                add_outer(matrix, sums.mean * (summary.weight / summary.divisor) ** 0.5)
            if options.standardize:
                scale = backend.to_device(summary.scale(options))
                matrix /= scale
                matrix /= scale[:, None]
            return backend.eigh(matrix, count, overwrite=True)

        with gathered.scope():
            variances, components = pairs(k)
            has_root = sums.root is not None
            if again := summary.hides_small_pairs(options, variances, has_root):
                if k < len(summary.mean):
                    variances, components = pairs(len(summary.mean))
                times, unit = on_the_host(gathered, summary, options)
                tau, squares = DOUBLE_NOISE, summary.squares(options)
                # The rounding of a null direction would hide tiny columns, or a faint mean.
                is_steep = squares[squares > 0].min() < 100 * RESOLVED * squares.max()
                if has_root or is_steep or not (options.center or is_narrow(sums.input_roundoff)):
                    root, tau = root_of(sums.map(backend.to_host)), ROOT_NOISE
                    times, _ = scaled_operator(CPU, lambda V: V @ root.T @ root, summary, options)
                    if summary.arithmetic_noise <= DOUBLE_NOISE:
                        summary = replace(summary, arithmetic_noise=tau)
                noise = tau * squares / unit
                variances, components = solved_again(times, noise, variances / unit, components)
                variances *= unit
        basis = assemble(summary, options, variances, components, again)
        return Solution(basis, gathered.columns, backend.name)
