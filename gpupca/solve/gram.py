"""Fewer rows than columns: solve the n × n Gram matrix, and never form a d × d one."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import (
    DOUBLE_NOISE,
    FLOAT64,
    Array,
    DType,
    HostArray,
    result_dtype,
    roundoff,
)
from gpupca.base.ranges import slices
from gpupca.inputs import ALL, Columns, Matrix
from gpupca.solve.assemble import Rows, Solution, Summary, assemble
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options
from gpupca.sums import divisor

BLOCK_VALUES = 1 << 22
SQUARES_HELD = 6  # of n × n


def bytes_needed(n: int, d: int, options: Options) -> int:
    kept = n if options.count is None else options.count
    return 8 * (SQUARES_HELD * n * n + 3 * kept * d)


@dataclass(frozen=True)
class Gram:
    def __str__(self) -> str:
        return "the Gram matrix"

    def solve(self, given: Rows, options: Options, noise: float | None) -> Solution:
        with ExitStack() as stack:
            rows = given.data
            if not isinstance(rows, Matrix):
                rows = _spooled(rows, stack.enter_context(tempfile.TemporaryFile()))
            [(_, weights)] = inputs.weighted_batches(rows, given.sample_weight)
            backend = dispatch.for_fitting(given.device, rows, rows.shape[0] ** 2 * rows.shape[1])
            basis = _basis(rows, weights, options, backend)
        return Solution(basis, Columns.of(rows), backend.name)


class _Spool(Matrix):
    """Batches, of any dtypes, one after another in a file. They are read by ranges of columns."""

    def __init__(self, file: IO[bytes], parts: list[tuple[int, int, DType]], d: int) -> None:
        self._file, self._parts = file, parts  # each part's place, rows and dtype
        self.shape = sum(n for _, n, _ in parts), d
        dtypes = {dtype for *_, dtype in parts}
        self.dtype = (
            dtypes.pop() if len(dtypes) == 1 else np.result_type(*map(result_dtype, dtypes))
        )

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        d = self.shape[1]
        first, stop, _ = columns.indices(d)
        starts = [(at + row * d * t.itemsize, t) for at, n, t in self._parts for row in range(n)]
        block = np.empty((len(starts[rows]), stop - first), self.dtype)
        for line, (start, dtype) in zip(block, starts[rows], strict=True):
            self._file.seek(start + first * dtype.itemsize)
            line[:] = np.frombuffer(self._file.read(len(line) * dtype.itemsize), dtype)
        return block


def _spooled(stream: Any, file: IO[bytes]) -> Matrix:
    """A stream gives whole rows, but the Gram matrix is summed over columns."""
    parts = []
    for batch in inputs.dense_batches(stream):
        if fault := inputs.find_fault(batch):  # while its file is known
            raise fault
        parts.append((file.tell(), batch.shape[0], batch.dtype))
        file.write(np.ascontiguousarray(batch.data).view(np.uint8).data)
    spool = _Spool(file, parts, batch.shape[1])
    spool.names = batch.names
    return spool


def _basis(rows: Matrix, weights: Matrix | None, options: Options, backend: Backend) -> Basis:
    """If YYᵀu = λu then YᵀY(Yᵀu) = λ(Yᵀu): two passes over the columns, in float64."""
    n, d = rows.shape
    options.check_rank(n, f"min(n_samples, n_features)={n}")
    dispatch.check_memory(bytes_needed(n, d, options), backend, f"a fit of {n:,} × {d:,}")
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
            anchor = xp.copy(block[int(w.argmax())])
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
