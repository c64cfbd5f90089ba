"""One GPU: its compiled kernels, its settings, and the reading of rows that its kernels share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from gpupca.dtypes import FLOAT64, Array, DType, result_dtype
from gpupca.ranges import ceil_div

THREADS = 256
KERNEL_DTYPES = ("float64", "float32", "float16", "bfloat16", "int8", "uint8")
COMPILE_OPTIONS = ("--std=c++17",)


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


def kernel_source(file: str, defines: tuple[str, ...]) -> str:
    folder = resources.files(__package__)
    texts = [(folder / name).read_text("utf-8") for name in ("common.cuh", file)]
    return "\n".join([*(f"#define {define}" for define in defines), *texts])


class Rows:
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
        self.tuning = Tuning()
        # The benchmark puts a timer here.
        self.stage: Callable[[str], AbstractContextManager[object]] = nullcontext
        self._modules: dict[tuple[str, tuple[str, ...]], Any] = {}

    def kernel(self, file: str, name: str, defines: tuple[str, ...]) -> Any:
        if (file, defines) not in self._modules:
            code = kernel_source(file, defines)
            self._modules[file, defines] = self.xp.RawModule(code=code, options=COMPILE_OPTIONS)
        return self._modules[file, defines].get_function(name)

    def centre(
        self, rows: Rows, anchor: Array, offset: Array, root_weights: Array | None, padded_n: int
    ) -> Array:
        """√w · ((x − anchor) − offset) in the dtype of `anchor`, with rows of zeros below."""
        out = self.xp.empty((padded_n, rows.d), anchor.dtype)
        defines = (*rows.defines, *(["OUTPUT_FLOAT64"] if anchor.dtype == FLOAT64 else []))
        block, groups = rows.thread_layout()
        self.kernel("centre.cu", "centre", defines)(
            (ceil_div(padded_n, 16 * block[1]), groups),
            block,
            (*rows.arguments, padded_n, anchor, offset, root_weights, out),
        )
        return out


def square_grid(d: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and block that give each entry of a d × d matrix a thread."""
    return (ceil_div(d, 32), ceil_div(d, 8)), (32, 8)
