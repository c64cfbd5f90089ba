"""Fewer rows than columns: solve the n × n Gram matrix, and never form a d × d one."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import (
    DOUBLE_NOISE,
    FLOAT64,
    ROOT_NOISE,
    Array,
    Floats,
    roundoff,
)
from gpupca.base.ranges import slices
from gpupca.inputs import ALL, Columns, Matrix, Rows, faults
from gpupca.inputs.spool import Spool
from gpupca.solve.assemble import Solution, assemble
from gpupca.solve.basis import Basis
from gpupca.solve.operators import squares_left
from gpupca.solve.options import Options
from gpupca.solve.summary import RESOLVED, Summary
from gpupca.sums import divisor

BLOCK_VALUES = 1 << 22
STEP = 1e-4  # of the largest variance left: those above it are exact enough to be taken out
SQUARES_HELD = 6  # of n × n


def bytes_needed(n: int, d: int, options: Options) -> int:
    kept = n if options.count is None else options.count
    return 8 * (SQUARES_HELD * n * n + 3 * kept * d)


@dataclass(frozen=True)
class Gram:
    def __str__(self) -> str:
        return "the Gram matrix"

    def solve(
        self, rows: Matrix | Rows, device: str, options: Options, may_narrow: bool
    ) -> Solution:
        with ExitStack() as stack:
            if isinstance(rows, Rows):  # which come whole, but are summed over columns
                file = stack.enter_context(tempfile.TemporaryFile())
                rows = Spool(faults.checked(rows.dense_batches()), file)
            backend = dispatch.for_fitting(device, rows, rows.shape[0] ** 2 * rows.shape[1])
            return Solution(_basis(rows, options, backend), Columns.of(rows), backend.name)


def _basis(rows: Matrix, options: Options, backend: Backend) -> Basis:
    """If YYᵀu = λu then YᵀY(Yᵀu) = λ(Yᵀu): two passes over the columns, in float64."""
    n, d = rows.shape
    options.check_rank(n, f"min(n_samples, n_features)={n}")
    dispatch.check_memory(bytes_needed(n, d, options), backend, f"a fit of {n:,} × {d:,}")
    w = np.ones(n) if rows.weights is None else rows.weights.host(ALL).astype(np.float64)
    if not (np.isfinite(w) & (w >= 0)).all():
        raise inputs.explain_sums(rows)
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

    def gram_without(large: Floats) -> tuple[Array, float]:
        """With these of its eigenvectors taken out of Y first, where they would swamp the rest;
        and the variance of the columns that have more than rounding left."""
        gram, on_device = backend.xp.zeros((n, n), np.float64), backend.to_device(large)
        live = 0.0
        for _, block in prepared_columns():
            if len(large):
                before = (block * block).sum(axis=0)
                block -= on_device.T @ (on_device @ block)
                block *= (is_live := (block * block).sum(axis=0) > ROOT_NOISE * before)
                live += float((before * is_live).sum())
            gram += block @ block.T
        return gram, live

    with backend.scope(rows):
        gram, live = gram_without(np.empty((0, n)))
        if not backend.xp.isfinite(gram).all():
            raise inputs.explain_sums(rows)
        u = roundoff(rows.stored_dtype)
        summary = Summary(n, weight, dof, mean, variance, DOUBLE_NOISE, u).beside(rows, options)
        variances, vectors = backend.eigh(gram, k := min(n, summary.pairs_needed(options)))
        is_lost = k and variances[-1] < RESOLVED * variances[0]
        if (is_lost or summary.leaves_little(options, variances)) and k < n:
            variances, vectors = backend.eigh(gram, n)
        count, real = 0, variances[: n - options.center]  # centring makes the last one null
        while len(real) and RESOLVED * real[count] > real[-1] and real[count] > ROOT_NOISE * live:
            count += int(np.sum(real[count:] >= STEP * real[count]))
            gram, live = gram_without(vectors[:count].copy())
            # Within their own span, since those taken out now look null too.
            rest = backend.to_device(vectors[count:].copy())
            variances[count:], turn = backend.eigh(rest @ gram @ rest.T, n - count)
            vectors[count:] = turn @ vectors[count:]
        if again := count > 0:
            summary = replace(summary, arithmetic_noise=ROOT_NOISE)
        unit = summary.total_variance(options) or 1.0
        left = squares_left(
            lambda V: backend.to_host(backend.to_device(V) @ gram) / unit, vectors, 128
        )
        vectors = backend.to_device(vectors)
        directions = np.empty((len(variances), d))
        for columns, block in prepared_columns():
            directions[:, columns] = backend.to_host(vectors @ block)

    if len(directions):  # QR normalises them, and replaces null ones with orthogonal ones
        import scipy.linalg

        axes, triangle = scipy.linalg.qr(directions.T, overwrite_a=True, mode="economic")
        # What has only leaked from larger pairs lies along those, and so is not in the triangle.
        is_null = triangle.diagonal() ** 2 < variances / 2
        directions, variances = axes.T, variances * ~is_null * (variances > 100 * ROOT_NOISE * live)
    basis = assemble(summary, options, variances, directions, again)
    dropped = variances[len(basis.variances) :] / unit
    return replace(basis, squares_left=left + float(dropped @ dropped))
