"""Fewer rows than columns: solve the n × n Gram matrix, and never form a d × d one."""

from collections.abc import Iterator

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu import CPU
from gpupca.backends.matrix import ALL, Matrix, row_ranges
from gpupca.backends.protocol import Backend
from gpupca.basis import Basis
from gpupca.dtypes import FLOAT64, Array, roundoff
from gpupca.moments import DOUBLE_NOISE, SQUARES_HELD, divisor
from gpupca.solve import Options, Summary, assemble

MIN_COLUMNS = 4097
BLOCK_VALUES = 1 << 22


def is_wide(n: int, d: int) -> bool:
    return 0 < n < d and d >= MIN_COLUMNS


def gather(source: inputs.Source) -> Matrix:
    """Wide files as one matrix, which is about the size of the components that they give."""
    n, d = inputs.known_rows(source), source.shape[1]
    inputs.check_memory(16 * n * d, CPU.memory(), f"a fit of {n:,} × {d:,}", CPU.name)
    batches = list(source._batches())
    for fault in filter(None, map(inputs.find_fault, batches)):  # while their files are known
        raise fault
    if len(batches) == 1:
        return batches[0]
    whole = Matrix(np.concatenate([batch.data for batch in batches]))
    whole.names = batches[0].names
    return whole


def solve_wide(rows: Matrix, weights: Matrix | None, options: Options, backend: Backend) -> Basis:
    """If YYᵀu = λu then YᵀY(Yᵀu) = λ(Yᵀu): two passes over the columns, in float64."""
    n, d = rows.shape
    options.check_rank(n, f"min(n_samples, n_features)={n}")
    kept = options.n_components if isinstance(options.n_components, int) else n
    needed = 8 * (SQUARES_HELD * n * n + 3 * kept * d)
    inputs.check_memory(needed, backend.memory(), f"a fit of {n:,} × {d:,}", backend.name)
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
        for columns in row_ranges(d, BLOCK_VALUES // n):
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
