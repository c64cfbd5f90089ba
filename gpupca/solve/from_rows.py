"""A few eigenpairs with no covariance at all: each product with it is a pass over the rows."""

from contextlib import nullcontext

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu import threads
from gpupca.backends.cpu.backend import CPU
from gpupca.dtypes import DOUBLE_NOISE
from gpupca.passes import Passes
from gpupca.solve import krylov
from gpupca.solve.assemble import Summary, assemble, scaled_operator
from gpupca.solve.options import is_count
from gpupca.solve.problem import Problem, Route, Solution
from gpupca.sums import divisor

MOST_PASSES = 2000


def can_solve(d: int, k: object) -> bool:
    """There must be room for the basis, even with the block that repeated eigenvalues need."""
    count = int(k) if is_count(k) else 0  # type: ignore[call-overload]
    return count > 0 and 2 * krylov.basis_size(count, max(count, 32)) <= d


def suits(problem: Problem) -> bool:
    return problem.route is Route.PASSES


def solve(problem: Problem) -> Solution:
    options, passes = problem.options, Passes(problem.rows, problem.sample_weight, problem.device)
    sums, columns, device = passes.column_sums()
    dof = divisor(sums.count, float(sums.weight), options.ddof)
    variance = (sums.scatter / dof).clip(0)
    summary = Summary(
        sums.count, float(sums.weight), dof, sums.mean, variance, DOUBLE_NOISE, sums.input_roundoff
    )
    k, d = summary.pairs_needed(options), columns.width
    # A wider block takes fewer passes but more arithmetic, which is all that sparse rows cost.
    block = 8 if isinstance(problem.rows, inputs.Matrix) and problem.rows.is_thin else 32
    dispatch.check_memory(16 * d * krylov.basis_size(k, block), CPU, f"a fit of {k:,} × {d:,}")
    # On threads, the small products between passes would leave BLAS spinning during the next.
    with CPU.scope(), threads.single_threaded_blas() if block == 8 else nullcontext():
        multiply, unit = scaled_operator(CPU, passes.times_scatter(sums), summary, options)
        pairs = krylov.top_pairs(CPU, multiply, d, k, block, MOST_PASSES * block)
    if pairs is None:
        raise RuntimeError(
            f"the top {k:,} components did not converge in {MOST_PASSES:,} passes over the rows; "
            "check that they are the same on each pass, or try another number of components"
        )
    return Solution(assemble(summary, options, pairs[0] * unit, pairs[1]), columns, device)
