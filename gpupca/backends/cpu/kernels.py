"""Which compiled kernel runs, if any."""

import os

try:
    from gpupca.backends.cpu import extension
except ImportError:  # it was installed without a compiler
    extension = None  # type: ignore[assignment]

__all__ = ["NUMPY", "available", "chosen", "describe", "extension"]

VARIABLE = "GPUPCA_KERNEL"
NUMPY = "numpy"


def available() -> list[str]:
    """The kernels that this processor can run, the fastest first."""
    return [*(extension.kernels() if extension else []), NUMPY]


def chosen() -> str:
    order = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if order == "auto":
        return available()[0]
    if order not in available():
        raise ValueError(
            f"{VARIABLE} is {order!r}, but this installation can run only {', '.join(available())}"
        )
    return order


def describe() -> str:
    kernel = chosen()
    if kernel != available()[0]:
        return f"{kernel}, as {VARIABLE} orders"
    if kernel != NUMPY:
        return kernel
    if extension is None:
        return f"{NUMPY}, since the C extension was not built; install again with GCC or Clang"
    return f"{NUMPY}, since the compiled kernels need an x86-64 processor with AVX2"
