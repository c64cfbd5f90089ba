"""cuBLAS's plain and strided batched products, by its column-major pointer rules."""

import ctypes

import numpy as np

from tests.support.simulator.machine import state

HANDLE = 0xB1A5
ALLOC_FAILED, INVALID_VALUE, NOT_SUPPORTED = 3, 7, 15
TYPES = {0: np.float32, 1: np.float64, 3: np.int8, 10: np.int32}
SUPPORTED = {(0, 0, 0, 68), (1, 1, 1, 70), (3, 3, 10, 72)}  # A, B, C, compute


class CUBLASError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cuBLAS status {status}")
        self.status = status


def _require(condition, status):
    if not condition:
        raise CUBLASError(status)


def _matrices(address, kind, rows, columns, ld, stride, count):
    _require(ld >= max(rows, 1), INVALID_VALUE)
    _require(kind != 3 or not (ld % 4 or address % 4 or stride % 4), NOT_SUPPORTED)
    size = np.dtype(TYPES[kind]).itemsize
    for block in list(state.allocations):
        offset = address - block.bytes.ctypes.data
        if 0 <= offset < block.bytes.size:
            block.use()
            strides = (stride * size, size, ld * size)
            # NumPy refuses a view that runs past the end of the allocation.
            return np.ndarray((count, rows, columns), TYPES[kind], block.bytes, offset, strides)
    raise AssertionError("not an address on the device")


def _scalar(address, kind):
    return np.frombuffer(ctypes.string_at(address, np.dtype(TYPES[kind]).itemsize), TYPES[kind])[0]


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    state.launched.append("gemm")
    assert (handle, algo) == (HANDLE, -1)
    assert all(0 < size < 2**31 for size in (m, n, k, lda, ldb, ldc, batchCount))
    assert (_scalar(alpha, Ctype), _scalar(beta, Ctype)) == (1, 0)
    _require((Atype, Btype, Ctype, computeType) in SUPPORTED, NOT_SUPPORTED)
    _require(Atype != 3 or (transa, transb) == (1, 0), NOT_SUPPORTED)
    a = _matrices(A, Atype, *((k, m) if transa else (m, k)), lda, strideA, batchCount)
    b = _matrices(B, Btype, *((n, k) if transb else (k, n)), ldb, strideB, batchCount)
    c = _matrices(C, Ctype, m, n, ldc, strideC, batchCount)
    if Atype == 3:
        a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        product = (a.mT if transa else a) @ (b.mT if transb else b)
    c[...] = product.astype(np.int64) if Atype == 3 else product  # int32 wraps, as on a card


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    gemmStridedBatchedEx(
        handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta,
        C, Ctype, ldc, 0, 1, computeType, algo,
    )  # fmt: skip
