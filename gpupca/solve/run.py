"""Describing a job to the plan, and carrying the plan out."""

import logging
import math

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.base import forks
from gpupca.base.dtypes import Precision, working_dtype
from gpupca.gather.accumulate import Accumulator
from gpupca.inputs import Matrix, Rows
from gpupca.native import kernels
from gpupca.solve import plan as planning
from gpupca.solve.assemble import Solution
from gpupca.solve.options import Options
from gpupca.solve.plan import Job, Plan, plan_for

_log = logging.getLogger("gpupca")


def plan_of_rows(
    rows: Matrix | Rows, device: str, options: Options, precision: Precision, keeps_moments: bool
) -> Plan | None:
    """None for a stream whose width is not known until it has been gathered."""
    stream, first = inputs.as_rows(rows), rows if isinstance(rows, Matrix) else None
    if stream.is_once and not keeps_moments:
        raise TypeError(
            "moments=False may read the rows many times, but an iterator can be read only once; "
            "pass an array, a list of batches or gpupca.open(...), or keep the moments"
        )
    n, d = stream.shape
    if not d and (stream.is_steady or not keeps_moments):
        d = first.shape[1] if (first := next(stream.batches(), None)) else 0
    if not d:
        return None
    memory = dispatch.for_fitting(device, first, 0).memory()
    is_gpu = dispatch.would_use_gpu(device, first, (n or 0) * d * d)
    # Other rows give up their covariance only if they must, and are counted only then.
    is_whole = n is not None and not stream.on_workers
    can_reread = is_whole or not (keeps_moments and planning.has_room(d, memory))
    if n is None and can_reread and d >= planning.WIDE_COLUMNS:
        n = _count_up_to(stream, d)
    is_sparse, copy_bytes = stream.is_sparse or bool(first and first.is_sparse), None
    may_copy = not is_gpu and kernels.has_covariance()
    if may_copy and isinstance(rows, Matrix) and rows.is_dense and not rows.weights:
        copy_bytes = math.prod(rows.shape) * working_dtype(rows.dtype, precision).itemsize
    job = Job(n, d, is_gpu, memory, can_reread, is_sparse, keeps_moments, copy_bytes)
    return _planned(job, options)


@forks.held_off()
def solve_rows(
    rows: Matrix | Rows, device: str, options: Options, precision: Precision, plan: Plan
) -> Solution | None:
    """None if the plan goes on to the sums."""
    # In the place of a covariance of float32 products, these may be float32 too.
    may_narrow = bool(plan.of_sums) and isinstance(rows, Matrix) and precision != "double"
    tries = (solver.solve(rows, device, options, may_narrow) for solver in plan.of_rows)
    found = next(filter(None, tries), None)
    if found is None and not plan.of_sums:
        raise RuntimeError(
            f"the top {options.count:,} components did not converge in {planning.MOST_PASSES:,} "
            "passes over the rows, or the last are too small beside the first; check that the rows "
            "are the same on each pass, keep fewer components, or standardize"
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


def _count_up_to(rows: Rows, enough: int) -> int:
    count = 0
    for batch in rows.batches():
        count += batch.shape[0]
        if count >= enough:
            break
    return count
