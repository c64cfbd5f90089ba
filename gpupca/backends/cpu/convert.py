"""Blocks of any real dtype, converted and shifted into a working buffer."""

import functools

import numpy as np

from gpupca.base.dtypes import FLOAT32, DType, HostArray, is_float
from gpupca.base.ranges import slices
from gpupca.native import kernels

CACHED_VALUES = 1 << 16
LARGEST = 1e140  # no sum of the squares of smaller values overflows float64


def subtract_into(out: HostArray, block: HostArray, shift: HostArray | None) -> HostArray:
    """`out[...] = block − shift`, in the dtype of `out`, which is C-ordered."""
    if shift is not None and block.dtype == out.dtype:
        return np.subtract(block, shift, out=out)
    if block.dtype == np.float16 and out.dtype == FLOAT32 and keeps_subnormals():
        for part in slices(len(block), CACHED_VALUES // block.shape[1]):
            _widen_halves(out[part], block[part])
    else:
        np.copyto(out, block, casting="unsafe")
    if shift is not None:
        out -= shift
    return out


def copy_if_moderate(out: HostArray, block: HostArray) -> bool:
    """`out[...] = block`, and whether all are finite and under `LARGEST`."""
    is_plain = block.dtype == out.dtype and block.flags.c_contiguous
    if is_plain and kernels.extension and (words := _limit_words(out.dtype)):
        return kernels.extension.copy_below(block, out, *words)
    with np.errstate(all="ignore"):
        np.copyto(out, block, casting="unsafe")
        if out.itemsize < 8 or not is_float(out.dtype):
            return bool(np.isfinite(out).all())
        return bool(max(out.max(), -out.min()) < LARGEST)  # NaN is in both


@functools.cache
def _limit_words(dtype: DType) -> tuple[int, ...]:
    values = (-0.0, LARGEST if dtype.itemsize == 8 else np.inf) if is_float(dtype) else ()
    return tuple(np.full(8 // dtype.itemsize, v, dtype).view(np.uint64).item() for v in values)


def _widen_halves(out: HostArray, halves: HostArray) -> None:
    """float16 to float32 by integer operations, which NumPy vectorises, unlike its own cast."""
    signed = halves.view(np.int16)
    if signed.max() >= 0x7C00 or halves.view(np.uint16).max() >= 0xFC00:  # infinity or NaN
        np.copyto(out, halves)
        return
    bits = out.view(np.int32)
    np.copyto(bits, signed)
    bits <<= 13
    bits &= np.int32(~0x70000000)  # the copies of the sign that landed in the exponent
    out *= np.float32(2.0**112)  # the difference between the two exponent biases


def keeps_subnormals() -> bool:
    """False after a library has set this thread to flush them, as torch.set_flush_denormal does."""
    return bool(np.int32(1).view(np.float32) * np.float32(2.0**112))
