"""One GPU: its compiled kernels, its settings, and the reading of rows that its kernels share."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpupca.base.dtypes import FLOAT64, Array, DType, is_bfloat16, result_dtype
from gpupca.base.memo import remembered
from gpupca.base.ranges import ceil_div

THREADS = 256
KERNEL_DTYPES = ("float64", "float32", "float16", "bfloat16", "int8", "uint8")
COMPILE_OPTIONS = ("--std=c++17",)
SMALL_CHUNK_VALUES = 1 << 25

Launch: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], tuple[Any, ...]], None]


@dataclass(frozen=True)
class Tuning:
    """The sizes that `benchmarks/gpu.sh` sweeps."""

    scratch_bytes: int = 960 << 20  # for one chunk of rows, with the d × d arrays beside it
    sliced_tile_rows: int = 32768  # a multiple of 128; int32 sums are exact up to 65,536
    double_tile_rows: int = 4096  # a longer float64 sum of repeated values drifts past 1e-12
    panel_columns: int = 256  # a multiple of 16; narrower panels skip more of the symmetric half
    segment_rows: int = 512  # per thread block of the range pass
    transfer_bytes: int = 32 << 20  # each of the two pinned buffers
    map_bytes: int = 256 << 20
    scan_values: int = 1 << 27  # the costs of one block of codes


def output_defines(dtype: DType) -> tuple[str, ...]:
    return ("OUTPUT_FLOAT64",) if dtype == FLOAT64 else ()


def cupy_version(cupy: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", cupy.__version__)[:2]))


def kernel_source(file: str, defines: tuple[str, ...]) -> str:
    """`file` is one of this folder's, or a whole path."""
    texts = [(Path(__file__).parent / name).read_text("utf-8") for name in ("common.cuh", file)]
    return "\n".join([*(f"#define {define}" for define in defines), *texts])


class Block:
    """A block on the device, as the kernels read it: a dtype they know, and adjacent columns."""

    def __init__(self, xp: Any, block: Array) -> None:
        if block.dtype == np.bool_:
            block = block.view(np.uint8)
        if block.dtype.name not in KERNEL_DTYPES:
            block = block.astype(result_dtype(block.dtype), order="C")
        elif not self.reads_in_place(block):
            block = xp.ascontiguousarray(block)
        self.n, self.d = block.shape
        self.dtype: DType = block.dtype
        size = block.dtype.itemsize
        ld = block.strides[0] // size
        aligned = self.d % 4 == 0 and ld % 4 == 0 and block.data.ptr % min(16, 4 * size) == 0
        self.defines = (f"INPUT_{block.dtype.name.upper()}", *(["ALIGNED"] if aligned else []))
        self.arguments = (block, ld, self.n, self.d)

    @staticmethod
    def reads_in_place(block: Array) -> bool:
        adjacent = block.shape[1] == 1 or block.strides[1] == block.dtype.itemsize
        return bool(adjacent and (block.dtype.name in KERNEL_DTYPES or block.dtype == np.bool_))

    def thread_layout(self) -> tuple[tuple[int, int], int]:
        """A block shape that leaves few threads idle on narrow rows, and the column groups."""
        quads = ceil_div(self.d, 4)
        lanes = min(32, 1 << (quads - 1).bit_length())
        return (lanes, THREADS // lanes), ceil_div(quads, lanes)


class Card:
    def __init__(self, cupy: Any, index: int) -> None:
        self.xp = cupy
        self.index = index
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.model: str = properties["name"].decode()
        self.memory: int = properties["totalGlobalMem"]
        self.capability: tuple[int, int] = (properties["major"], properties["minor"])
        self.has_bfloat16 = cupy_version(cupy) >= (14,)
        self.tuning = Tuning()
        # The benchmark puts a timer here.
        self.stage: Callable[[str], AbstractContextManager[object]] = nullcontext
        self._modules: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._kernels: dict[tuple[str, str, tuple[str, ...]], Any] = {}

    def device_dtype(self, dtype: DType) -> DType:
        """The dtype itself, unless CuPy lacks it: a foreign byte order, or long double, say."""
        if dtype.itemsize > 8 or (is_bfloat16(dtype) and not self.has_bfloat16):
            return result_dtype(dtype)
        return dtype.newbyteorder("=")

    def kernel(self, file: str, name: str, defines: tuple[str, ...] = ()) -> Launch:
        """A function of the grid, the block and the arguments. None is a null pointer."""
        if (file, defines) not in self._modules:
            code = kernel_source(file, defines)
            self._modules[file, defines] = self.xp.RawModule(code=code, options=COMPILE_OPTIONS)
        if (file, name, defines) not in self._kernels:
            self._kernels[file, name, defines] = self._modules[file, defines].get_function(name)
        function = self._kernels[file, name, defines]
        # CuPy 13 would pass garbage for None. An int is 64 bits, as a pointer is.
        return lambda grid, block, arguments: function(
            grid, block, tuple(0 if argument is None else argument for argument in arguments)
        )

    def tables(
        self, owner: object, dtype: DType, build: Callable[[], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        """Host arrays that `owner` never changes, uploaded once and kept as long as it lives."""

        def upload() -> tuple[Array, ...]:  # blocking, since the next use may be on another stream
            return tuple(t if t is None else self.xp.asarray(t, blocking=True) for t in build())

        return remembered(owner, (self, dtype), upload)

    def panel_columns(self, width: int, values: int) -> int:
        """More panels skip more of a symmetric product, but each is a launch, and fills less."""
        most = 4 if values <= SMALL_CHUNK_VALUES else 8
        return max(self.tuning.panel_columns, 16 * ceil_div(width, 16 * most))

    def centre(
        self,
        rows: Block,
        dtype: DType,
        anchor: Array = None,
        offset: Array = None,
        root_weights: Array = None,
        padded_n: int = 0,
    ) -> Array:
        """√w · ((x − anchor) − offset) as `dtype`, with rows of zeros below, up to `padded_n`."""
        padded_n = max(padded_n, rows.n)
        out = self.xp.empty((padded_n, rows.d), dtype)
        defines = (*rows.defines, *output_defines(dtype))
        block, groups = rows.thread_layout()
        self.kernel("centre.cu", "centre", defines)(
            (ceil_div(padded_n, 16 * block[1]) * groups,),
            block,
            (*rows.arguments, padded_n, anchor, offset, root_weights, out),
        )
        return out


def square_grid(d: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block that give each entry of a d × d matrix a thread."""
    return (ceil_div(d, 32), ceil_div(d, 8)), (32, 8)
