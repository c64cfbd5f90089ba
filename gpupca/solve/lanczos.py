"""A few eigenpairs of a wide covariance, from products with it."""

from dataclasses import dataclass

from gpupca.gather.accumulate import Accumulator
from gpupca.solve import krylov
from gpupca.solve.assemble import Solution, assemble
from gpupca.solve.operators import scaled_operator
from gpupca.solve.options import Options
from gpupca.solve.summary import Summary


@dataclass(frozen=True)
class Lanczos:
    block: int
    most_vectors: int  # after products with so many, it gives up

    def __str__(self) -> str:
        return "Lanczos on the covariance"

    def solve(self, gathered: Accumulator, options: Options) -> Solution | None:
        summary, sums, backend = Summary.of(gathered, options), gathered.total(), gathered.backend
        k, d = summary.pairs_needed(options), len(summary.mean)
        assert sums is not None
        assert gathered.columns is not None
        with gathered.scope():
            multiply, unit = scaled_operator(backend, lambda V: V @ sums.scatter, summary, options)
            goal = krylov.Goal(leaves_flat=True)
            pairs = krylov.top_pairs(backend, multiply, d, k, self.block, self.most_vectors, goal)
        if pairs is None or summary.hides_small_pairs(
            options, pairs[0] * unit, sums.root is not None
        ):
            return None
        basis = assemble(summary, options, pairs[0] * unit, pairs[1])
        return Solution(basis, gathered.columns, backend.name)
