"""A few eigenpairs with no covariance at all: each product with it is a pass over the rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpupca.backends import dispatch
from gpupca.backends.cpu import products, threads
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import DOUBLE_NOISE, FLOAT32, Floats, is_narrow
from gpupca.gather.passes import Passes
from gpupca.inputs import ALL, Matrix, Rows, as_rows
from gpupca.solve import krylov
from gpupca.solve.assemble import Solution, assemble
from gpupca.solve.operators import scaled_operator, squares_left
from gpupca.solve.options import Options
from gpupca.solve.summary import COMPUTED_NOISE, Summary
from gpupca.sums import divisor

NARROW_RANGE = 1e-3  # below this share of the largest, a variance needs products in float64
GRADED = 1e-6  # a column with less of the largest one's variance may hold far smaller real ones
NULL = 1e-21  # of the total variance: what converged pairs may leave of themselves


@dataclass(frozen=True)
class FromRows:
    block: int
    most_vectors: int  # after products with so many, it gives up
    keeps_rows: bool = False  # whether the model will, in the place of its moments

    def __str__(self) -> str:
        return "passes over the rows"

    def solve(
        self, rows: Matrix | Rows, device: str, options: Options, may_narrow: bool
    ) -> Solution | None:
        """If `may_narrow`, products may be float32, and `rows` must be one unweighted array."""
        passes = Passes(rows, device)
        sums, columns, device = passes.column_sums()
        weight, noise = float(sums.weight), DOUBLE_NOISE
        dof = divisor(sums.count, weight, options.ddof)
        variance = (sums.scatter / dof).clip(0)
        summary = Summary(sums.count, weight, dof, sums.mean, variance, noise, sums.input_roundoff)
        first = next(batch for batch in as_rows(rows).batches() if batch.shape[0])
        summary = summary.beside(first, options)
        k, d = summary.pairs_needed(options), columns.width
        needed = 16 * d * krylov.basis_size(k, self.block)
        dispatch.check_memory(needed, CPU, f"a fit of {k:,} × {d:,}")

        def search(
            times_scatter: krylov.Operator, goal: krylov.Goal
        ) -> tuple[Floats, Floats] | None:
            multiply, unit = scaled_operator(CPU, times_scatter, summary, options)
            pairs = krylov.top_pairs(CPU, multiply, d, k, self.block, self.most_vectors, goal)
            return pairs and (pairs[0] * unit, pairs[1])

        def left_by(vectors: Floats) -> float:
            multiply, _ = scaled_operator(CPU, passes.times_scatter(sums), summary, options)
            return squares_left(multiply, vectors, 16)

        # On threads, the small products between passes would leave BLAS spinning during the next.
        with CPU.scope(), threads.single_threaded_blas(self.block == products.WIDTH):
            pairs, needs_double = None, True
            may_narrow = may_narrow and _is_moderate(variance)
            if may_narrow and isinstance(rows, Matrix) and rows.dtype == FLOAT32:
                narrow = np.require(rows.host(ALL), FLOAT32, ["C", "A"])
                pairs = search(partial(products.in_float32, narrow, sums.mean), krylov.SINGLE)
                if needs_double := pairs is not None:  # the noise variance is a difference
                    least = min(pairs[0][-1], summary.total_variance(options) - pairs[0].sum())
                    needs_double = least < NARROW_RANGE * pairs[0][0]
            if needs_double:
                pairs = search(passes.times_scatter(sums), krylov.DOUBLE)
            if pairs is None:
                return None
            squares, is_lost = np.sort(summary.squares(options)), pairs[0] < 1e-13 * pairs[0][0]
            noise = COMPUTED_NOISE / summary.most_dwarfing**2 * is_narrow(summary.input_roundoff)
            if summary.leaves_little(options, pairs[0]) and (
                0 < squares[-k - 1] < GRADED * squares[-1]
                or left_by(pairs[1]) > (NULL + noise) ** 2
            ):
                return None  # the total hides what is left out, which may be real
            if is_lost.any() and left_by(pairs[1][~is_lost]) > NULL**2:
                return None  # the lost pairs are faint, and not null
            basis = assemble(summary, options, *pairs)
            if not self.keeps_rows:
                basis = replace(basis, squares_left=left_by(basis.components))
        return Solution(basis, columns, device)


def _is_moderate(variance: Floats) -> bool:
    """Whether no product of such columns could leave float32's range."""
    return bool(((variance == 0) | ((variance > 1e-16) & (variance < 1e16))).all())
