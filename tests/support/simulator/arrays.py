"""`cupy.ndarray`: it refuses to mix with host arrays, and counts every wait for the device."""

import os
import sys
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.support.simulator.machine import Allocation, Copy, Device, state


def allocate(shape, dtype, order="C"):
    dtype = np.dtype(dtype)
    assert dtype.isnative
    assert dtype.itemsize <= 8
    assert dtype.name != "bfloat16" or state.version >= "14", "CuPy 13 has no bfloat16"
    block = Allocation(int(np.prod(shape)) * dtype.itemsize)
    return ndarray(block.bytes.view(dtype).reshape(shape, order=order), block)


def store(values):
    values = np.asarray(values)
    order = "F" if values.flags.f_contiguous and not values.flags.c_contiguous else "C"
    array = allocate(values.shape, values.dtype, order)
    array._values[...] = values
    return array


def unwrap(value):
    if isinstance(value, ndarray):
        return value._use()
    if isinstance(value, tuple | list):
        return type(value)(map(unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value


def compute(function, *args, **kwargs):
    state.launched.append(function.__name__)
    with np.errstate(all="ignore"):
        return store(function(*unwrap(args), **kwargs))


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, values, block):
        self._values, self._block = values, block

    shape = property(lambda self: self._values.shape)
    strides = property(lambda self: self._values.strides)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    nbytes = property(lambda self: self._values.nbytes)
    flags = property(lambda self: self._values.flags)
    data = property(lambda self: SimpleNamespace(ptr=self._values.ctypes.data))
    device = property(lambda self: Device(self._block.device))
    T = property(lambda self: self._derived(self._values.T))

    def _use(self):
        self._block.use()
        return self._values

    def _derived(self, values):
        is_view = not values.size or np.may_share_memory(values, self._block.bytes)
        return ndarray(values, self._block) if is_view else store(values)

    def __len__(self):
        return len(self._values)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __reduce__(self):
        raise TypeError("a pickle of a device array would need CuPy to open")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        assert method == "__call__"
        caller = sys._getframe(1).f_globals["__name__"]  # for an operator, NumPy's mixin
        assert not caller.startswith("gpupca"), f"numpy.{ufunc.__name__} was given a device array"
        inputs = unwrap(inputs)
        state.launched.append(ufunc.__name__)
        if ufunc is np.matmul and os.environ.get("CUPY_TF32"):
            inputs = [_as_tf32(value) for value in inputs]
        with np.errstate(all="ignore"):
            result = ufunc(*inputs, out=unwrap(out))
        return out[0] if out else store(result)

    def __getitem__(self, index):
        parts = unwrap(index if isinstance(index, tuple) else (index,))
        if any(getattr(part, "dtype", None) == np.bool_ for part in parts):
            state.wait(state.stream)
        return self._derived(self._values[*parts, ...])

    def __setitem__(self, index, value):
        state.launched.append("copy")
        self._use()[unwrap(index)] = unwrap(value)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def get(self, stream=None, order="C", out=None, blocking=True):
        if not self.flags.c_contiguous:
            with stream or state.stream:  # CuPy makes a plain copy so
                pass
        if blocking:
            assert out is None
            state.wait(stream or state.stream)
            return np.array(self._values, order=order)
        assert (out.shape, out.dtype, out.flags.c_contiguous) == (self.shape, self.dtype, True)
        Copy(self._values, out, self._block, stream or state.stream, to_device=False)
        return out

    def set(self, arr, stream=None):
        assert (arr.shape, arr.dtype, self.flags.c_contiguous) == (self.shape, self.dtype, True)
        state.uploaded.append(arr.dtype)
        Copy(arr, self._values, self._block, stream or state.stream, to_device=True)

    def view(self, dtype=None):
        return self._derived(self._values.view(dtype))

    def reshape(self, *shape):
        return self._derived(self._values.reshape(*shape))

    def diagonal(self):
        return self._derived(self._values.diagonal())

    def copy(self, order="C"):
        return compute(np.array, self, order=order)

    def astype(self, dtype, order="K", copy=True):
        if not copy and dtype == self.dtype and order == "K":
            return self
        return compute(np.ndarray.astype, self, dtype, order=order)

    def sum(self, axis=None, dtype=None, out=None, keepdims=False):
        return compute(np.sum, self, axis=axis, dtype=dtype, keepdims=keepdims)

    def max(self, axis=None, out=None, keepdims=False):
        return compute(np.max, self, axis=axis, keepdims=keepdims)

    def argmax(self, axis=None):
        return compute(np.argmax, self, axis=axis)

    def argpartition(self, kth, axis=-1):
        state.wait(state.stream)  # it sorts by Thrust, which waits
        return compute(np.argpartition, self, kth, axis=axis)

    def take(self, indices, axis=None):
        return compute(np.take, self, indices, axis=axis)

    def any(self, axis=None):
        return compute(np.any, self, axis=axis)

    def all(self, axis=None):
        return compute(np.all, self, axis=axis)


def _as_tf32(values):
    if values.dtype != np.float32:
        return values
    return (values.copy().view(np.int32) & ~0x1FFF).view(np.float32)
