"""The eigenpairs of the d × d covariance, by LAPACK or cuSOLVER."""

from gpupca.solve.assemble import Summary, assemble
from gpupca.solve.problem import Problem, Solution


def suits(problem: Problem) -> bool:
    return problem.gathered is not None


def solve(problem: Problem) -> Solution:
    gathered, options = problem.gathered, problem.options
    assert gathered is not None
    divisor = gathered.divisor(options.ddof)
    sums, backend, columns = gathered.total(), gathered.backend, gathered.columns
    assert sums is not None
    assert columns is not None
    summary = Summary(
        gathered.count,
        gathered.weight,
        divisor,
        gathered.read(lambda sums: sums.mean),
        gathered.read(lambda sums: sums.scatter.diagonal() / divisor),
        sums.arithmetic_noise,
        sums.input_roundoff,
    )
    k = summary.pairs_needed(options)
    with gathered.scope():
        matrix = sums.scatter / divisor
        if not options.center:
            matrix += sums.mean[:, None] * sums.mean * (summary.weight / divisor)
            if not backend.xp.isfinite(matrix.diagonal()).all():
                raise ValueError("the squares of the mean overflow float64; scale the values down")
        if options.standardize:
            scale = backend.to_device(summary.scale(options))
            matrix /= scale
            matrix /= scale[:, None]
        variances, components = backend.eigh(matrix, k)
    return Solution(assemble(summary, options, variances, components), columns, backend.name)
