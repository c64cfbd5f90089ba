"""Checks against real CuPy and NVRTC, which need no GPU."""

import functools
import importlib.util
import inspect
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from gpupca.backends.cuda import blas
from gpupca.backends.cuda.card import COMPILE_OPTIONS, KERNEL_DTYPES, kernel_source
from gpupca.base.dtypes import named
from gpupca.compression.kernels.cuda import CODES, LOWEST
from tests.support.simulator import api

needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


OUTPUTS = [(), ("OUTPUT_FLOAT64",)]


def variants():
    yield "merge.cu", ()
    for stored, index in itertools.product(["FLOAT32", "FLOAT64", "UINT8"], ["int", "long long"]):
        yield "densify.cu", (f"INPUT_{stored}", f"INDEX {index}")
    yield from itertools.product(["finish.cu", LOWEST], OUTPUTS)
    for dtype, aligned in itertools.product(map(named, KERNEL_DTYPES), ([], ["ALIGNED"])):
        defines = (f"INPUT_{dtype.name.upper()}", *aligned)
        yield "double.cu", defines
        if not aligned:
            yield from ((CODES, (*defines, *out)) for out in OUTPUTS)
        yield "centre.cu", defines
        yield "centre.cu", (*defines, "OUTPUT_FLOAT64")
        if dtype.itemsize == 1:
            yield "sliced.cu", (*defines, "PLANES 1", "EXACT")
        elif dtype.itemsize < 8:
            yield from (("sliced.cu", (*defines, f"PLANES {planes}")) for planes in (1, 2))


def compilations():
    """Each file once in the quick run, and every variant in the slow one."""
    seen = set()
    for (file, defines), arch in itertools.product(variants(), ["sm_90", "sm_80"]):
        yield pytest.param(file, defines, arch, marks=[pytest.mark.slow] if file in seen else [])
        seen.add(file)


@needs_cupy
@pytest.mark.parametrize(
    ("file", "defines", "arch"), list(compilations()), ids=lambda p: Path(str(p)).name
)
def test_kernels_compile_without_spills(file, defines, arch):
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(kernel_source(file, defines), file, [], [])
    options = [*COMPILE_OPTIONS, "-ftz=true", f"-arch={arch}", "--ptxas-options=-v"]
    try:
        nvrtc.compileProgram(program, [*options, f"-I{find_nvidia_header_directory('cudart')}"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    ptx = nvrtc.getPTX(program).decode()
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", nvrtc.getProgramLog(program))) == {"0"}
    assert not re.search(r"\.local|\b(atom|red)\.\S*f(32|64)|cvt\.ftz\.f64", ptx)
    if "ALIGNED" in defines and "INPUT_FLOAT32" in defines:
        assert re.search(r"ld\.global\S*\.v4\.", ptx)


def members(owner, path):
    for name, member in vars(owner).items():
        if not name.startswith("_"):
            yield (*path, name), member
            if isinstance(member, ModuleType | type):
                yield from members(member, (*path, name))


def parameters(function):
    """By `inspect`, or for compiled code from the signature that starts its docstring."""
    first_line = re.match(r"[\w.]+\((.*)\)", (function.__doc__ or "").lstrip())
    if first_line and not inspect.isfunction(function):
        declared = re.sub(r"\([^()]*\)", "", first_line[1]).split(",")
        return [part.split("=")[0].split(":")[0].split()[-1] for part in declared if part.strip()]
    return list(inspect.signature(function).parameters)


OFFERED = {
    ".".join(path): (path, member)
    for module in api.modules()
    for path, member in members(module, [module.__name__])
}


def test_the_whole_stand_in_is_checked():
    """With nothing to check, the test below would pass."""
    assert {"cupy.empty", "cupy.ndarray.get", "cupy.cuda.cublas.gemmStridedBatchedEx"} < {*OFFERED}
    assert "cupyx.empty_pinned" in OFFERED


@needs_cupy
@pytest.mark.parametrize(("path", "ours"), OFFERED.values(), ids=OFFERED)
def test_stand_in_offers_only_what_cupy_does(path, ours):
    real = functools.reduce(getattr, path[1:], importlib.import_module(path[0]))
    if path[-1] in (*api.UFUNCS, "ndarray", "CUBLASError") or not callable(ours):
        return  # they exist, and have no signature to compare
    ours = [name for name in inspect.signature(ours).parameters if name != "self"]
    theirs = [name.lstrip("*") for name in parameters(real)]
    assert ours == [name for name in theirs if name in ours]


@needs_cupy
def test_cublas_constants():
    from cupy.cuda import cublas, runtime

    assert (int(False), int(True)) == (cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T)
    assert cublas.CUBLAS_GEMM_DEFAULT == blas._DEFAULT_ALGORITHM
    for name, suffix in {"float32": "32F", "float64": "64F", "int8": "8I"}.items():
        assert blas._DATA_TYPES[name] == getattr(runtime, f"CUDA_R_{suffix}")
    for name, suffix in {"float32": "32F", "float64": "64F", "int32": "32I"}.items():
        assert blas._COMPUTE_TYPES[name] == getattr(cublas, f"CUBLAS_COMPUTE_{suffix}")


@pytest.mark.slow
def test_kernels_under_address_sanitizer():
    compiler = os.environ.get("CXX", "g++")
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no AddressSanitizer")
    tests = [os.path.join(os.path.dirname(__file__), "test_kernels.py"), "-q", "-m", "not cuda"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *tests, "-k", "not (f2 or float16)"],
        env=os.environ
        | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "GPUPCA_SANITIZE": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-2000:]
