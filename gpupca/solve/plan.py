"""Which solver runs. This is the only place that chooses; docs/method.md has it as a table."""

from dataclasses import dataclass

from gpupca.solve import gram, krylov
from gpupca.solve.dense import Dense
from gpupca.solve.from_rows import FromRows
from gpupca.solve.gram import Gram
from gpupca.solve.lanczos import Lanczos
from gpupca.solve.options import Options

WIDE_COLUMNS = 4097  # below this a covariance is always small enough
# From these widths, passes over the rows are quicker than a covariance that is not wanted.
MIN_SPARSE_COLUMNS, MIN_DENSE_COLUMNS = 4097, 8193
MOST_SPARSE_GRAM_ROWS = 2048  # beyond this, passes are quicker than the Gram matrix
ROOMY = 48  # bytes for each entry of d × d, with which a covariance leaves room for all else
MOST_PASSES = 2000
MIN_FEW_ROWS_COLUMNS, MIN_GRAM_COLUMNS = 1536, 512
# The least width for Lanczos on a covariance, and the columns that there must then be for each
# pair. cuSOLVER is kept below 2,049, until a card says otherwise.
LANCZOS_COLUMNS = {"cpu": [(1536, 20), (512, 128)], "gpu": [(2049, 20)]}


@dataclass(frozen=True)
class Job:
    """All that the choice depends on, beside the options."""

    n: int | None  # None if the rows cannot be read again, or are not known to be few
    d: int
    is_gpu: bool = False
    memory: float = 0  # of that device
    can_reread: bool = False
    is_sparse: bool = False
    keeps_moments: bool = True
    # Of a copy of the rows, if they are one array on the host that a kernel can pass over.
    copy_bytes: int | None = None


@dataclass(frozen=True)
class Plan:
    """Solvers to try in turn. Lanczos and passes may give up."""

    of_rows: tuple[Gram | FromRows, ...] = ()
    of_sums: tuple[Lanczos | Dense, ...] = ()  # with none, there will be no covariance

    def __str__(self) -> str:
        return "; failing that, ".join(map(str, self.of_rows + self.of_sums))


def plan_for(job: Job, options: Options) -> Plan:
    n, d, k = job.n, job.d, options.count or 0
    can_pass = job.can_reread and k > 0 and 2 * krylov.basis_size(k, max(k, 32)) <= d

    if job.can_reread and d >= WIDE_COLUMNS:
        # A wider block takes fewer passes but more arithmetic, which is all that sparse rows cost.
        block = 8 if job.is_sparse else 32
        passes = Plan((FromRows(block, MOST_PASSES * block),))
        if n and n < d:
            is_slow = job.is_sparse and n > MOST_SPARSE_GRAM_ROWS
            avoids_gram = is_slow or gram.bytes_needed(n, d, options) > job.memory
            return passes if can_pass and avoids_gram else Plan((Gram(),))
        least = MIN_SPARSE_COLUMNS if job.is_sparse else MIN_DENSE_COLUMNS
        if can_pass and (not has_room(d, job.memory) or (d >= least and not job.keeps_moments)):
            return passes

    of_sums: tuple[Lanczos | Dense, ...] = (Dense(),)
    widths = LANCZOS_COLUMNS["gpu" if job.is_gpu else "cpu"]
    if k and any(d >= max(least, each * k) for least, each in widths):
        # Reading the matrix costs as much as multiplying it by 8 more vectors. This many take
        # about a third of the dense solver's time.
        block = 8 if k <= 64 else 16
        of_sums = Lanczos(block, d * block // (3 * (block + 8))), Dense()

    # Rows that are no larger than their covariance can stand in for it until it is wanted. It
    # costs as much as products with d/8 vectors, and a few pairs take some 96 + 10k of those.
    are_few = job.copy_bytes is not None and job.copy_bytes <= 8 * d * d
    is_wide = are_few and d >= max(MIN_GRAM_COLUMNS, 4 * (n or d))
    of_rows: tuple[Gram | FromRows, ...] = (Gram(),) if is_wide else ()
    if are_few and can_pass and d >= max(MIN_FEW_ROWS_COLUMNS, 8 * (96 + 10 * k)):
        of_rows = FromRows(8, d // 6, job.keeps_moments), *of_rows
    return Plan(of_rows, of_sums)


def has_room(d: int, memory: float) -> bool:
    return ROOMY * d * d <= memory
