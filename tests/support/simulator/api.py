"""The part of CuPy that gpupca may use. test_cupy_api.py holds it against the real one."""

from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.support.simulator import cublas, machine
from tests.support.simulator.arrays import allocate, compute, ndarray, store
from tests.support.simulator.kernels import RawModule
from tests.support.simulator.machine import Allocation, UnownedMemory, state

UFUNCS = ("clip", "sqrt", "isfinite", "minimum", "maximum", "fmax", "fmin", "multiply", "where")


def empty(shape, dtype=float):
    return allocate(shape, dtype)


def zeros(shape, dtype=float):
    return compute(np.zeros, shape, dtype)


def full(shape, fill_value, dtype=None):
    return compute(np.full, shape, fill_value, dtype)


def arange(start, stop=None, step=1, dtype=None):
    return compute(np.arange, start, stop, step, dtype)


def asarray(a, *, blocking=False):
    if isinstance(a, ndarray):
        return a
    state.uploaded.append(np.asarray(a).dtype)
    state.waits += blocking
    return store(a)


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else a.copy()


def concatenate(tup, axis=0):
    return compute(np.concatenate, tup, axis=axis)


def take_along_axis(a, indices, axis):
    return compute(np.take_along_axis, a, indices, axis=axis)


def take(a, indices, axis=None):
    return a.take(indices, axis)


def argpartition(a, kth, axis=-1):
    return a.argpartition(kth, axis)


def copy(a):
    return a.copy()


def max(a, axis=None, keepdims=False):
    return a.max(axis=axis, keepdims=keepdims)


def searchsorted(a, v):
    return compute(np.searchsorted, a, v)


def from_dlpack(array):
    values = array.simulated_values()
    assert values.dtype.name != "bfloat16" or state.version >= "14", "CuPy 13 has no bfloat16"
    low, high = np.lib.array_utils.byte_bounds(values)
    return ndarray(values, Allocation(high - low, UnownedMemory(low, high - low, array)))


def eye(N):
    return compute(np.eye, N)


def cholesky(a):
    assert state.raise_linalg, "cuSOLVER's failures are ignored outside cupyx.errstate"
    return store(np.linalg.cholesky(a.get()))


def eigh(a):
    assert state.raise_linalg, "cuSOLVER's failures are ignored outside cupyx.errstate"
    values, vectors = np.linalg.eigh(a.get())
    return store(values), store(np.asfortranarray(vectors))


@contextmanager
def errstate(*, linalg=None):
    before, state.raise_linalg = state.raise_linalg, linalg == "raise"
    try:
        yield
    finally:
        state.raise_linalg = before


def empty_pinned(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.view(np.uint8)[...] = machine.POISON
    return array


def getDevice():
    return state.current.device


def getDeviceProperties(device):
    major, minor = state.capability
    return {"name": b"simulated card", "totalGlobalMem": 16 << 30, "major": major, "minor": minor}


def get_current_stream():
    return state.stream


def get_allocator():
    return state.current.allocator


def get_cublas_handle():
    return cublas.HANDLE


def get_elapsed_time(start_event, end_event):
    """Operations, not milliseconds."""
    return float(end_event._time - start_event._time)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def seed(seed=None):
    state.random = np.random.default_rng(seed)


def standard_normal(size=None, dtype=float):
    return store(state.random.standard_normal(size, dtype))


def _ufunc(name):
    def call(*args, out=None):
        function = getattr(np, name)
        return compute(function, *args) if out is None else function(*args, out=out)

    return call


def _module(name, *members, **named):
    module = ModuleType(name)
    vars(module).update({member.__name__: member for member in members}, **named)
    return module


def modules():
    cuda = _module(
        "cuda",
        *(machine.Device, machine.Stream, machine.Event, UnownedMemory, machine.MemoryPointer),
        *(machine.ExternalStream, get_allocator),
        *(machine.using_allocator, get_current_stream, get_cublas_handle, get_elapsed_time),
        runtime=_module("runtime", getDevice, getDeviceProperties),
        cublas=_module("cublas", cublas.gemmEx, cublas.gemmStridedBatchedEx, cublas.CUBLASError),
    )
    cupy = _module(
        "cupy",
        *(ndarray, RawModule, empty, zeros, full, arange, asarray, ascontiguousarray, from_dlpack),
        type("generic", (), {}),  # SciPy asks for it under SCIPY_ARRAY_API
        *(
            argpartition,
            copy,
            eye,
            max,
            concatenate,
            take,
            take_along_axis,
            searchsorted,
            get_default_memory_pool,
        ),
        random=_module("random", seed, standard_normal),
        **{name: _ufunc(name) for name in UFUNCS},
        cuda=cuda,
        linalg=_module("linalg", cholesky, eigh),
        __version__=state.version,
    )
    return cupy, _module("cupyx", errstate, empty_pinned)
