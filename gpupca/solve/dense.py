"""The eigenpairs of the d × d covariance, by LAPACK or cuSOLVER."""

from gpupca.solve.assemble import Summary, assemble
from gpupca.solve.problem import Problem, Solution
from gpupca.sums import add_outer


def suits(problem: Problem) -> bool:
    return problem.gathered is not None


def solve(problem: Problem) -> Solution:
    gathered, options = problem.gathered, problem.options
    assert gathered is not None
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
        variances, components = backend.eigh(matrix, k, spend=True)
        del matrix
    basis = assemble(summary, options, variances, components)
    return Solution(basis, gathered.columns, backend.name)
