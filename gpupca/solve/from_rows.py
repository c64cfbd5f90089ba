"""A few eigenpairs with no covariance at all: each product with it is a pass over the rows."""

from dataclasses import dataclass

from gpupca.backends import dispatch
from gpupca.backends.cpu import products, threads
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import DOUBLE_NOISE
from gpupca.gather.passes import Passes
from gpupca.solve import krylov
from gpupca.solve.assemble import Rows, Solution, Summary, assemble, scaled_operator
from gpupca.solve.options import Options
from gpupca.sums import divisor


@dataclass(frozen=True)
class FromRows:
    block: int
    most_vectors: int  # after products with so many, it gives up

    def __str__(self) -> str:
        return "passes over the rows"

    def solve(self, rows: Rows, options: Options, noise: float | None) -> Solution | None:
        """`noise` is τ for whitening, if not that of float64."""
        passes = Passes(*rows)
        sums, columns, device = passes.column_sums()
        weight, noise = float(sums.weight), noise or DOUBLE_NOISE
        dof = divisor(sums.count, weight, options.ddof)
        variance = (sums.scatter / dof).clip(0)
        summary = Summary(sums.count, weight, dof, sums.mean, variance, noise, sums.input_roundoff)
        k, d = summary.pairs_needed(options), columns.width
        needed = 16 * d * krylov.basis_size(k, self.block)
        dispatch.check_memory(needed, CPU, f"a fit of {k:,} × {d:,}")
        # On threads, the small products between passes would leave BLAS spinning during the next.
        with CPU.scope(), threads.single_threaded_blas(self.block == products.WIDTH):
            multiply, unit = scaled_operator(CPU, passes.times_scatter(sums), summary, options)
            pairs = krylov.top_pairs(CPU, multiply, d, k, self.block, self.most_vectors)
        if pairs is None:
            return None
        return Solution(assemble(summary, options, pairs[0] * unit, pairs[1]), columns, device)
