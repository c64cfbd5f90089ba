"""What each input dtype means for the arithmetic and for the result."""

import importlib
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # NumPy's, CuPy's or PyTorch's, whichever the backend at hand uses
HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Floats: TypeAlias = NDArray[np.float64]
Precision: TypeAlias = Literal["auto", "double", "fast"]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
EPSILON = float(np.finfo(np.float64).eps)
# τ, of float32 products; of float64 ones, before and after a look for faint variances; of a root.
NARROW_NOISE, UNPROBED_NOISE, DOUBLE_NOISE, ROOT_NOISE = 4e-6, 1e-13, 1e-14, 1e-26


def check_precision(precision: object) -> None:
    if precision not in get_args(Precision):
        raise ValueError(f"precision must be 'auto', 'double' or 'fast', not {precision!r}")


def named(name: str) -> DType:
    """As `np.dtype`, and also bfloat16, whose library is slow to import."""
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
    return np.dtype(name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_real(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


def result_dtype(dtype: DType) -> DType:
    """float32 where that holds every value of `dtype`, else float64."""
    return FLOAT32 if dtype.itemsize <= (4 if is_float(dtype) else 2) else FLOAT64


def working_dtype(dtype: DType, precision: Precision) -> DType:
    return FLOAT64 if precision == "double" else result_dtype(dtype)


def roundoff(dtype: DType) -> float:
    """The largest relative error of storing a number in `dtype`; integers are exact."""
    if is_bfloat16(dtype):
        return 2.0**-8
    return float(np.finfo(dtype).eps) / 2 if is_float(dtype) else 0.0


def is_narrow(roundoff: float) -> bool:
    """Whether it is that of float32, or of a narrower float."""
    return roundoff > 1e-10


def arithmetic_noise(dtype: DType, precision: Precision) -> float:
    """τ of docs/precision.md: the relative size of what rounded products add to a variance."""
    return DOUBLE_NOISE if working_dtype(dtype, precision) == FLOAT64 else NARROW_NOISE
