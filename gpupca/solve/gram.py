"""Fewer rows than columns: solve the n × n Gram matrix, and never form a d × d one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.accumulate import SQUARES_HELD
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.basis import Basis
from gpupca.dtypes import DOUBLE_NOISE, FLOAT64, Array, roundoff
from gpupca.inputs import ALL, Columns, Matrix, Source
from gpupca.ranges import slices
from gpupca.solve.assemble import Summary, assemble
from gpupca.solve.options import Options
from gpupca.solve.problem import Problem, Solution
from gpupca.sums import divisor

MIN_COLUMNS = 4097
BLOCK_VALUES = 1 << 22


def is_wide(rows: Any) -> bool:
    if not isinstance(rows, Matrix | Source):
        return False
    d = rows.shape[1]
    return 0 < (rows.shape[0] or 0) < d and d >= MIN_COLUMNS


def suits(problem: Problem) -> bool:
    return problem.gathered is None and is_wide(problem.rows)


def solve(problem: Problem) -> Solution:
    rows = problem.rows if isinstance(problem.rows, Matrix) else _read_whole(problem.rows)
    [(_, weights)] = inputs.weighted_batches(rows, problem.sample_weight)
    backend = dispatch.for_fitting(problem.device, rows, rows.shape[0] ** 2 * rows.shape[1])
    return Solution(_basis(rows, weights, problem.options, backend), Columns.of(rows), backend.name)


def _read_whole(source: Source) -> Matrix:
    """Wide files as one matrix, which is about the size of the components that they give."""
    n, d = inputs.known_rows(source), source.shape[1]
    dispatch.check_memory(16 * n * d, CPU, f"a fit of {n:,} × {d:,}")
    batches = list(source.batches())
    for batch in batches:
        if fault := inputs.find_fault(batch):  # while its file is known
            raise fault
    if len(batches) == 1:
        return batches[0]
    whole = Matrix(np.concatenate([batch.data for batch in batches]))
    whole.names = batches[0].names
    return whole


def _basis(rows: Matrix, weights: Matrix | None, options: Options, backend: Backend) -> Basis:
    """If YYᵀu = λu then YᵀY(Yᵀu) = λ(Yᵀu): two passes over the columns, in float64."""
    n, d = rows.shape
    options.check_rank(n, f"min(n_samples, n_features)={n}")
    kept = options.n_components if isinstance(options.n_components, int) else n
    needed = 8 * (SQUARES_HELD * n * n + 3 * kept * d)
    dispatch.check_memory(needed, backend, f"a fit of {n:,} × {d:,}")
    w = np.ones(n) if weights is None else weights.host(ALL).astype(np.float64)
    if not (np.isfinite(w) & (w >= 0)).all():
        raise inputs.explain_sums(rows, weights)
    weight = float(w.sum())
    dof = divisor(n, weight, options.ddof)
    mean, variance = np.empty(d), np.empty(d)

    def prepared_columns() -> Iterator[tuple[slice, Array]]:
        """Blocks of Y, where YᵀY is the matrix to be solved."""
        xp, share = backend.xp, backend.to_device(w / weight)[:, None]
        root = backend.to_device(np.sqrt(w / dof))[:, None]
        for columns in slices(d, BLOCK_VALUES // n):
            block = backend.widen(backend.fetch(rows, ALL, columns), FLOAT64)
            anchor = block[int(w.argmax())].copy()
            block -= anchor
            offset = (block * share).sum(axis=0)
            block -= offset
            block *= root
            spread = (block * block).sum(axis=0)
            if not options.center:
                block += root * (anchor + offset)
            if options.standardize:
                block /= xp.sqrt(spread + (spread == 0))
            mean[columns], variance[columns] = map(backend.to_host, (anchor + offset, spread))
            yield columns, block

    with backend.scope(rows):
        gram = backend.xp.zeros((n, n), np.float64)
        for _, block in prepared_columns():
            gram += block @ block.T
        if not backend.xp.isfinite(gram).all():
            raise inputs.explain_sums(rows, weights)
        summary = Summary(n, weight, dof, mean, variance, DOUBLE_NOISE, roundoff(rows.dtype))
        variances, vectors = backend.eigh(gram, min(n, summary.pairs_needed(options)))
        vectors = backend.to_device(vectors)
        directions = np.empty((len(variances), d))
        for columns, block in prepared_columns():
            directions[:, columns] = backend.to_host(vectors @ block)

    if len(directions):  # QR normalises them, and replaces null ones with orthogonal ones
        import scipy.linalg

        directions = scipy.linalg.qr(directions.T, overwrite_a=True, mode="economic")[0].T
    return assemble(summary, options, variances, directions)
