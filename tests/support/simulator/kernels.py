"""`cupy.RawModule`, by compiling the source for the host."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

from tests.support import ROOT
from tests.support.simulator.arrays import ndarray
from tests.support.simulator.machine import state

HERE = Path(__file__).parent
CACHE = ROOT / ".pytest_cache/kernels"
ARGUMENTS = 18
POINTEES = {"double": "float64", "int": "int32", "long long": "int64", "bool": "bool"}
POINTEES |= {"signed char": "int8", "unsigned char": "uint8"}
SANITIZE = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@functools.cache
def _compiled(code):
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
    flags += SANITIZE if os.environ.get("GPUPCA_SANITIZE") else []
    command = [os.environ.get("CXX", "g++"), *flags, f"-I{HERE}", "-include", "host_cuda.h"]
    texts = [code, *command, *(header.read_text("utf-8") for header in sorted(HERE.glob("*.h")))]
    built = CACHE / f"{hashlib.sha256(str(texts).encode()).hexdigest()}.so"
    if not built.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        own = built.with_suffix(f".{os.getpid()}")  # another process may be building it too
        subprocess.run([*command, "-x", "c++", "-", "-o", own], input=code.encode(), check=True)
        own.replace(built)
    library = ctypes.CDLL(built)
    library.launch.restype = ctypes.c_bool
    return library


class RawModule:
    def __init__(self, code=None, *, options=()):
        self._code = code

    def get_function(self, name):
        return _kernel(self._code, name)


@functools.cache
def _kernel(code, name):
    library = _compiled(code)
    signature, body = re.search(rf"KERNEL {name}\((.*?)\) {{(.*?)\n}}", code, re.S).groups()
    parameters = re.sub(r"//.*", "", signature).split(",")
    pointees = POINTEES | {
        "Stored": [*re.findall(r"#define INPUT_(\w+)", code), "float32"][0].lower(),
        "INDEX": "int32" if "#define INDEX int" in code else "int64",
        "Real": "float64" if "#define OUTPUT_FLOAT64" in code else "float32",
    }

    def word(parameter, value):
        if "*" not in parameter:
            assert type(value) is int, f"{parameter} was given {value!r}"
            return value
        assert value is not None, "CuPy 13 takes None for a garbage pointer"
        if type(value) is int and value == 0:
            return 0
        pointee = re.match(r"\s*(?:const )?(.*?)\*", parameter)[1]
        assert isinstance(value, ndarray), f"{parameter} was given a {type(value)}"
        assert value.dtype.name == pointees[pointee], f"{parameter} was given {value.dtype}"
        assert pointee == "Stored" or value.flags.c_contiguous, f"{parameter} is strided"
        return value._use().ctypes.data

    def launch(grid, block, args):
        grid, block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        assert min(grid) > 0
        assert max(grid[1:]) <= 65535
        assert block[0] * block[1] * block[2] <= 256
        words = [word(*pair) for pair in zip(parameters, args, strict=True)]
        with state.lock:
            state.launched.append(name)
            converged = library.launch(
                getattr(library, name),
                (ctypes.c_uint * 6)(*grid, *block),
                (ctypes.c_longlong * ARGUMENTS)(*words),
                ctypes.c_bool("__syncthreads" in body or "row_total" in body),
            )
        assert converged, f"{name}: some threads skipped a barrier"

    return launch
