"""Matrix products by cuBLAS. CuPy's own have no int8 form, and obey CUPY_TF32."""

from typing import Any

import numpy as np

from gpupca.backends.cuda.errors import memory_errors
from gpupca.base.dtypes import Array
from gpupca.base.ranges import slices

_DATA_TYPES = {"float32": 0, "float64": 1, "int8": 3, "int32": 10}  # cudaDataType_t
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72}  # cublasComputeType_t
_DEFAULT_ALGORITHM = -1
_NOT_SUPPORTED = 15  # cublasStatus_t


@memory_errors()
def multiply(
    cupy: Any, a: Array, b: Array, out: Array, *, flip_a: bool = False, flip_b: bool = False
) -> None:
    """`out[t] = a[t] @ b[t]`, each operand transposed if flipped. All are 3-D with rows contiguous.

    This is the only use of CuPy's undocumented cuBLAS binding. cuBLAS is column-major, and
    so is asked for outᵀ = bᵀaᵀ.
    """
    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    one, zero = np.ones(1, out.dtype), np.zeros(1, out.dtype)  # read by address during the call
    alpha, beta, (tiles, rows, columns) = one.ctypes.data, zero.ctypes.data, out.shape
    head = handle, int(flip_b), int(flip_a), columns, rows, a.shape[1 if flip_a else 2], alpha
    tail = _COMPUTE_TYPES[out.dtype.name], _DEFAULT_ALGORITHM
    try:
        cublas.gemmStridedBatchedEx(
            *head, *_operand(b), *_operand(a), beta, *_operand(out), tiles, *tail
        )
    except cublas.CUBLASError as error:
        if error.status != _NOT_SUPPORTED:
            raise
        # CUDA 13.0's cuBLAS may refuse int8 products in a batch, and yet take each by itself.
        for tile in range(tiles):
            left, right, result = (_operand(array[tile:])[:3] for array in (b, a, out))
            cublas.gemmEx(*head, *left, *right, beta, *result, *tail)


def lower_products(cupy: Any, tiles: Array, out: Array, panel: int, *, by_column: bool) -> None:
    """Each tile's columns times each other, skipping the panels above the diagonal.

    `tiles` is (tile, row, column), or (tile, column, row) if `by_column`: the layout that int8
    tensor cores need.
    """
    for part in slices(out.shape[1], panel):
        upto = slice(0, part.stop)
        if by_column:
            multiply(cupy, tiles[:, part], tiles[:, upto], out[:, part, upto], flip_b=True)
        else:
            multiply(cupy, tiles[:, :, part], tiles[:, :, upto], out[:, part, upto], flip_a=True)


def _operand(array: Array) -> tuple[int, int, int, int]:
    """Address, type, leading dimension and batch stride."""
    size = array.dtype.itemsize
    # The stride of an axis of length 1 can be anything, but cuBLAS checks it.
    leading = max(array.strides[1] // size, array.shape[2])
    stride = array.strides[0] // size or leading * array.shape[1]
    return array.data.ptr, _DATA_TYPES[array.dtype.name], leading, stride
