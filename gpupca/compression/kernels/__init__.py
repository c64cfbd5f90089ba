"""The codec's arithmetic, by the quickest means that each device has."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.protocol import Backend, Step
from gpupca.base.dtypes import Array, DType, HostArray
from gpupca.base.memo import remembered
from gpupca.compression.kernels import cuda, portable
from gpupca.compression.kernels.tables import Head, HeadCoder, Packing, Unpacking
from gpupca.native.kernels import extension, is_compiled

HOST_COSTS = 1 << 23


def encoder(
    backend: Backend, packing: Packing, head_coder: Callable[[], HeadCoder], dtype: DType
) -> Step:
    """A step from rows to uint8 codes, which works in `dtype`."""
    if isinstance(backend, CudaBackend):
        return cuda.Encoder(backend.card, packing, dtype)
    project, head_of = backend.projector(packing.grid, dtype), head_coder()
    pack = packer(backend, packing, dtype)

    def encode(block: Array, into: Array) -> Array:
        block = block if block.dtype == dtype else backend.widen(block, dtype)
        cells = project(block, backend.xp.empty((len(block), len(packing.bits)), dtype))
        head = head_of(block, cells)
        pack(cells, head, into)
        return head.finite_if_good

    return encode


def packer(backend: Backend, packing: Packing, dtype: DType) -> portable.Packer:
    if backend is CPU and is_compiled() and dtype == np.float32:
        return partial(_pack_by_c, packing)
    return remembered(packing, backend, lambda: portable.packer(backend, packing))


def unpacker(backend: Backend, unpacking: Unpacking, dtype: DType) -> Callable[[Array], Array]:
    """A function from a block of codes to their coordinates."""
    if isinstance(backend, CudaBackend):
        return cuda.unpacker(backend.card, unpacking, dtype)
    build = partial(portable.unpacker, backend, unpacking, dtype)
    return remembered(unpacking, (backend, dtype), build)


def lowest(backend: Backend, costs: Array, k: int) -> tuple[Array, Array]:
    """The k lowest of each row, and their places. Of equal costs, the first are kept."""
    if isinstance(backend, CudaBackend):
        return cuda.lowest(backend.card, costs, k)
    return portable.lowest(backend.xp, costs, k)


def costs_at_once(backend: Backend) -> int:
    """How many a search should work out at a time."""
    if isinstance(backend, CudaBackend):
        return min(backend.card.tuning.scan_values, backend.card.memory // 64)
    return HOST_COSTS


def _pack_by_c(packing: Packing, cells: HostArray, head: Head, into: HostArray) -> None:
    factors = np.ones(len(cells), np.float32) if head.factors is None else head.factors
    fields = np.ascontiguousarray(np.transpose(head.fields), np.int32), len(head.fields)
    extension.pack(cells, factors, *fields, packing.bits, packing.nearest, into, packing.size)
