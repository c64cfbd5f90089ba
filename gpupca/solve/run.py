"""Describing a job to the plan, and carrying the plan out."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.base import forks
from gpupca.base.dtypes import Precision, arithmetic_noise, working_dtype
from gpupca.gather.accumulate import Accumulator
from gpupca.inputs import Matrix, Source
from gpupca.native import kernels
from gpupca.solve import plan as planning
from gpupca.solve.assemble import Rows, Solution
from gpupca.solve.options import Options
from gpupca.solve.plan import Job, Plan, plan_for

_log = logging.getLogger("gpupca")


def plan_of_rows(
    rows: Rows, options: Options, precision: Precision, keeps_moments: bool
) -> Plan | None:
    """None for a stream whose width is not known until it has been gathered."""
    data = rows.data
    if isinstance(data, Iterator) and not keeps_moments:
        raise TypeError(
            "moments=False may read the rows many times, but an iterator can be read only once; "
            "pass an array, a list of batches or gpupca.open(...), or keep the moments"
        )
    n, d, first = _shape(data, peek=not keeps_moments)
    if not d:
        return None
    is_whole = isinstance(data, Matrix | Source) and n is not None
    memory = dispatch.for_fitting(rows.device, first, 0).memory()
    is_gpu = dispatch.would_use_gpu(rows.device, first, (n or 0) * d * d)
    # Other rows give up their covariance only if they must, and are counted only then.
    can_reread = is_whole or not (keeps_moments and planning.has_room(d, memory))
    if n is None and can_reread and d >= planning.WIDE_COLUMNS:
        n = _count_up_to(data, d)
    is_sparse = data.is_sparse if isinstance(data, Source) else bool(first and first.is_sparse)
    copy_bytes = None
    is_plain = isinstance(data, Matrix) and data.is_dense and rows.sample_weight is None
    if is_plain and not is_gpu and kernels.has_covariance():
        copy_bytes = math.prod(data.shape) * working_dtype(data.dtype, precision).itemsize
    job = Job(n, d, is_gpu, memory, can_reread, is_sparse, keeps_moments, copy_bytes)
    return _planned(job, options)


@forks.held_off()
def solve_rows(rows: Rows, options: Options, precision: Precision, plan: Plan) -> Solution | None:
    """None if the plan goes on to the sums."""
    if plan.of_rows is None:
        return None
    # Whitening must find the same directions to be noise as it would from the sums.
    noise = arithmetic_noise(rows.data.dtype, precision) if plan.of_sums else None
    found = plan.of_rows.solve(rows, options, noise)
    if found is None and not plan.of_sums:
        raise RuntimeError(
            f"the top {options.count:,} components did not converge in {planning.MOST_PASSES:,} "
            "passes over the rows; check that they are the same on each pass, or try another "
            "number of components"
        )
    return found


@forks.held_off()
def solve_sums(gathered: Accumulator, options: Options, plan: Plan | None = None) -> Solution:
    gathered.divisor(options.ddof)  # which raises if there are too few rows
    assert gathered.columns is not None
    if plan is None:
        plan = _planned(Job(None, gathered.columns.width, gathered.backend is not CPU), options)
    return next(filter(None, (solver.solve(gathered, options) for solver in plan.of_sums)))


def _planned(job: Job, options: Options) -> Plan:
    plan = plan_for(job, options)
    _log.info("solving %d columns by %s", job.d, plan)
    return plan


def _shape(rows: Any, peek: bool) -> tuple[int | None, int, Matrix | None]:
    """The rows if known; the columns, or 0 if not; and a batch, if one is at hand."""
    if isinstance(rows, Matrix):
        return rows.shape[0], rows.shape[1], rows
    if isinstance(rows, Source):
        return *rows.shape, None
    if inputs.is_dask(rows):
        n, d = inputs.whole_rows(rows).shape
        return None if math.isnan(n) else n, d, None
    first = next(inputs.batches(rows), None) if peek or isinstance(rows, list | tuple) else None
    return None, first.shape[1] if first else 0, first


def _count_up_to(rows: Any, enough: int) -> int:
    count = 0
    for batch in inputs.batches(rows):
        count += batch.shape[0]
        if count >= enough:
            break
    return count
