"""What a GPU backend does when its memory runs out, or its eigensolver fails."""

import warnings
from collections.abc import Callable

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Result
from gpupca.base.dtypes import Floats

MAX_SHRINK = 1 << 12
SOLVER_FAULTS = (np.linalg.LinAlgError, RuntimeError, MemoryError, ImportError)


def shrinking(device: str, attempt: Callable[[int], Result]) -> Result:
    """As `Backend.shrinking`, for an attempt that raises MemoryError."""
    shrink = 1
    while True:
        try:
            return attempt(shrink)
        except MemoryError:
            if shrink >= MAX_SHRINK:
                raise
        if shrink == 1:
            message = f"{device} ran out of memory; going on with smaller blocks"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        shrink *= 4


def solved(
    solver: str, attempt: Callable[[], tuple[Floats, Floats]], on_host: Callable[[], Floats], k: int
) -> tuple[Floats, Floats]:
    """The eigenpairs that `attempt` gives; or if it fails, LAPACK's of the matrix `on_host`."""
    try:
        values, vectors = attempt()
        if np.isfinite(values).all() and np.isfinite(vectors).all():
            return values, vectors
        fault = "its result was not finite"
    except SOLVER_FAULTS as error:
        fault = str(error)
    warnings.warn(f"{solver} failed ({fault}); solving on the CPU", RuntimeWarning, stacklevel=2)
    return CPU.eigh(on_host(), k)
