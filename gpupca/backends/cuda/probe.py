"""Find a GPU that works, or the reason that there is none."""

import ctypes
import functools
import importlib
import os
import sys
from contextlib import suppress

import numpy as np

from gpupca.backends.cuda import double
from gpupca.backends.cuda.backend import FORKED, CudaBackend
from gpupca.backends.cuda.card import Block, cupy_version
from gpupca.backends.cuda.errors import memory_errors
from gpupca.base.extras import install_command

OLDEST_CUPY = (13, 6)
NO_CUPY, NOT_CUDA = "CuPy cannot be imported", "PyTorch was built for ROCm"

_started_by: int | None = None  # the process in which CUDA was started


def is_forked() -> bool:
    return _started_by not in (None, os.getpid())


@functools.cache
def count_cards() -> int:
    """Ask the driver itself, so that a card is noticed even without CuPy."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if failed:
        return 0
    _note_start()
    return count.value


def _note_start() -> None:
    global _started_by
    _started_by = os.getpid()


def find(index: int | None) -> CudaBackend | str:
    """The backend of a card (by default the current one), or what is missing."""
    cards = count_cards()
    if not cards:
        return "no NVIDIA driver or card was found"
    if is_forked():
        return FORKED
    if index is not None and index >= cards:
        return f"there is no cuda:{index} among the {cards} found"
    if index is None:
        try:
            index = int(importlib.import_module("cupy").cuda.runtime.getDevice())
        except (ImportError, RuntimeError):
            index = 0  # opening it gives the reason
    with suppress(MemoryError):
        return _open(index)
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        with suppress(MemoryError):
            return _open(index)
    return f"cuda:{index} has no free memory"  # not remembered, since it may pass


def find_for_tensors(index: int) -> CudaBackend | str:
    """ROCm's devices are also called cuda:N, and an NVIDIA card may be present beside them."""
    return NOT_CUDA if sys.modules["torch"].version.hip else find(index)


def _advice() -> str:
    """CuPy built for another CUDA than PyTorch's finds PyTorch's libraries, and cannot use them."""
    version = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    if version:
        return f"run {install_command('cuda' + version.partition('.')[0])}, to match PyTorch"
    return f"run {install_command('cuda12')} (cuda13 for CUDA 13; beside PyTorch, match its CUDA)"


@functools.cache
def _open(index: int) -> CudaBackend | str:
    """Use NVRTC and cuBLAS once: CuPy imports and sees cards without either."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError:
        return f"{NO_CUPY}: {_advice()}"
    if cupy_version(cupy) < OLDEST_CUPY:  # before any launch: a bad one would end PyTorch's too
        oldest = ".".join(map(str, OLDEST_CUPY))
        return f"CuPy {cupy.__version__} is older than {oldest}: uninstall it, and {_advice()}"
    try:
        backend = CudaBackend(cupy, index)
        with memory_errors(), backend.scope():
            cupy.full((), True).get()  # CuPy 13 finds out only here that it lacks the headers
            rows = Block(cupy, cupy.asarray(np.array([[1.0, 2.0], [3.0, 6.0]])))
            scatter = double.chunk_sums(backend.card, rows, None).scatter.get()
    except MemoryError:
        raise
    except Exception as error:  # each CUDA library fails with a class of its own
        reason = str(error).strip().partition("\n")[0]
        return f"CuPy cannot use it ({type(error).__name__}: {reason}): {_advice()}"
    if scatter.tolist() != [[2, 4], [4, 8]]:
        return f"cuda:{index} gave a wrong answer to a test"
    return backend
