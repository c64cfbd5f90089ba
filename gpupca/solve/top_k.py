"""A few eigenpairs of a wide covariance. Where they come slowly, the dense solver takes over."""

from gpupca.dtypes import Array
from gpupca.solve import dense, krylov
from gpupca.solve.assemble import Summary, assemble, scaled_operator
from gpupca.solve.options import is_count
from gpupca.solve.problem import Problem, Solution

MIN_COLUMNS = 1536
MIN_GPU_COLUMNS = 2049  # cuSOLVER is kept below this, until a card says otherwise
MIN_COLUMNS_A_PAIR = 20  # each pair takes products with about five vectors


def suits(problem: Problem) -> bool:
    gathered, k = problem.gathered, problem.options.n_components
    if gathered is None or gathered.columns is None or not (is_count(k) and k):
        return False
    least = MIN_COLUMNS if gathered.backend.name == "cpu" else MIN_GPU_COLUMNS
    return gathered.columns.width >= max(least, MIN_COLUMNS_A_PAIR * int(k))


def solve(problem: Problem) -> Solution:
    gathered, options = problem.gathered, problem.options
    assert gathered is not None
    summary, sums, backend = Summary.of(gathered, options), gathered.total(), gathered.backend
    k, d = summary.pairs_needed(options), len(summary.mean)
    assert sums is not None
    assert gathered.columns is not None

    def times_scatter(vectors: Array) -> Array:
        return vectors @ sums.scatter

    block = 8 if k <= 64 else 16
    # Reading the matrix costs as much as multiplying it by 8 more vectors. This many take about
    # a third of the dense solver's time.
    most_vectors = d * block // (3 * (block + 8))
    with gathered.scope():
        multiply, unit = scaled_operator(backend, times_scatter, summary, options)
        pairs = krylov.top_pairs(backend, multiply, d, k, block, most_vectors)
    if pairs is None:
        return dense.solve(problem)
    basis = assemble(summary, options, pairs[0] * unit, pairs[1])
    return Solution(basis, gathered.columns, backend.name)
