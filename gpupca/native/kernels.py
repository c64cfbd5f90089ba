"""Which compiled kernel runs, if any."""

import functools
import os

try:
    from gpupca.native import extension
except ImportError:  # it was installed without a compiler
    extension = None  # type: ignore[assignment]

__all__ = ["NUMPY", "available", "chosen", "describe", "extension", "has_covariance", "is_compiled"]

VARIABLE = "GPUPCA_KERNEL"
NUMPY = "numpy"


def available() -> list[str]:
    """The kernels that this processor can run, the fastest first."""
    return [*_compiled(), NUMPY]


def chosen() -> str:
    order = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if order == "auto":
        return available()[0]
    if order not in available():
        raise ValueError(
            f"{VARIABLE} is {order!r}, but this installation can run only {', '.join(available())}"
        )
    return order


def is_compiled() -> bool:
    return chosen() != NUMPY


def has_covariance(kernel: str | None = None) -> bool:
    return _compiled().get(kernel or chosen(), False)


@functools.cache
def _compiled() -> dict[str, bool]:
    return extension.kernels() if extension else {}


def describe() -> str:
    kernel = chosen()
    if kernel != available()[0]:
        return f"{kernel}, as {VARIABLE} orders"
    if extension is None:
        return f"{NUMPY}, since the C extension was not built; install again with GCC or Clang"
    return kernel if has_covariance() else f"{kernel}, which leaves the covariance to BLAS"
