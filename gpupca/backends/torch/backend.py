"""The backend protocol in plain PyTorch."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpupca.backends import recovery
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Affine, Result, Step
from gpupca.backends.torch import products
from gpupca.backends.torch.arrays import Arrays, torch_dtype
from gpupca.base.dtypes import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Floats,
    Precision,
    is_float,
    result_dtype,
    working_dtype,
)
from gpupca.base.memo import remembered
from gpupca.base.ranges import slices
from gpupca.inputs import ALL, Matrix
from gpupca.inputs.tensor import TensorMatrix, as_memory_error, as_numpy
from gpupca.sums import ARRAYS, Sums, add, with_arrays

BLOCK_VALUES = 1 << 24  # 128 MiB as float64
TILE_ROWS = 4096  # a longer float64 sum of repeated values drifts past 1e-12
MOST_TILES = 64


class TorchBackend:
    squares_held = 6  # counting the eigensolver's

    def __init__(self, device: torch.device) -> None:
        self.name, self._device = str(device), device
        self.xp: Any = Arrays(device)

    @contextmanager
    def scope(self, rows: Matrix | None = None) -> Iterator[None]:
        # Tensors made in inference mode could not be changed after it.
        with self._on_stream_of(rows), torch.inference_mode(False), as_memory_error():
            yield

    @contextmanager
    def handover(self, previous: Matrix | None, rows: Matrix) -> Iterator[None]:
        old, new = self._stream_of(previous), self._stream_of(rows)
        if old == new:
            yield
            return
        new.wait_stream(old)
        try:
            yield
        finally:  # the old sums go back to the old stream's pool, while the new may read them
            old.wait_stream(new)

    def shrinking(self, attempt: Callable[[int], Result]) -> Result:
        return recovery.shrinking(self.name, as_memory_error()(attempt))

    def memory(self) -> float:
        if self._device.type != "cuda":
            return CPU.memory()
        return float(torch.cuda.get_device_properties(self._device).total_memory)

    def to_device(self, array: Array) -> Tensor:
        values = torch.from_numpy(np.array(array, order="C"))
        return values.to(self._device, torch_dtype(array.dtype))

    def to_host(self, array: Tensor) -> Array:
        return as_numpy(array.cpu())

    def fetch(self, matrix: Matrix, rows: slice, columns: slice = ALL) -> Tensor:
        if self._holds(matrix):
            part: Tensor = matrix.data[rows] if columns == ALL else matrix.data[rows, columns]
            return part
        block = matrix.host(rows, columns)
        return self.to_device(
            block if block.itemsize == 1 else block.astype(result_dtype(block.dtype))
        )

    def sums(
        self,
        rows: Matrix,
        weights: Matrix | None,
        precision: Precision,
        before: Sums | None,
        expected_rows: int,
    ) -> Sums:
        def attempt(shrink: int) -> Sums:
            n, d = rows.shape
            total, is_narrow = None, self._takes_float32(working_dtype(rows.dtype, precision))
            most = BLOCK_VALUES if self._device.type != "cpu" else BLOCK_VALUES // 5
            for span in slices(n, min(most // d, MOST_TILES * TILE_ROWS) // shrink):
                own = None if weights is None else self.fetch(weights, span).double()
                part = _sums(self.widen(self.fetch(rows, span), FLOAT64), own, is_narrow)
                total = add(total, part, self.xp, overwrite=True)
            assert total is not None
            return total

        return self.shrinking(attempt)

    def add_if_finite(self, before: Sums | None, part: Sums) -> tuple[Sums, Array]:
        total = add(before, part, self.xp, overwrite=True)
        good = total.finite(self.xp)
        arrays = (
            torch.where(good, getattr(total, name), 0 if before is None else getattr(before, name))
            for name in ARRAYS
        )
        return with_arrays(before, part, *arrays), good

    def widen(self, block: Tensor, dtype: DType) -> Tensor:
        return block.to(torch_dtype(dtype), copy=True, memory_format=torch.contiguous_format)

    def squared_lengths(self, block: Tensor) -> Tensor:
        return (block * block).sum(dim=1)

    def inner(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype == b.dtype == torch.float32 and self._takes_float32(FLOAT32):
            return products.matmul(a, b.T)
        return (a.double() @ b.double().T).to(a.dtype)

    def is_definite(self, matrix: Tensor, least: float) -> bool:
        matrix.diagonal().sub_(least)
        return not torch.linalg.cholesky_ex(matrix).info

    def eigh(self, matrix: Tensor, k: int, *, overwrite: bool = False) -> tuple[Floats, Floats]:
        def attempt() -> tuple[Floats, Floats]:
            values, vectors = torch.linalg.eigh(matrix)
            top = slice(max(len(values) - k, 0), None)
            return self.to_host(values[top].flip(0)), self.to_host(vectors.T[top].flip(0))

        return recovery.solved("PyTorch's eigh", attempt, lambda: self.to_host(matrix), k)

    def projector(self, affine: Affine, dtype: DType) -> Step:
        dtype = FLOAT32 if self._takes_float32(affine.safe_dtype(dtype)) else FLOAT64

        def upload() -> list[Tensor]:
            shift, remainder = affine.split_shift(dtype)
            tables = shift, affine.matrix, affine.bias_for(remainder)
            return [self.to_device(table.astype(dtype)) for table in tables]

        shift, matrix, bias = remembered(affine, (self, dtype), upload)
        multiply = products.matmul if dtype == FLOAT32 else torch.matmul

        def project(block: Tensor, into: Tensor) -> Tensor:
            return into.copy_(multiply(self.widen(block, dtype).sub_(shift), matrix).add_(bias))

        return project

    def map(self, step: Step, rows: Matrix, out: Matrix, dtype: DType, takes_sparse: bool) -> bool:
        def attempt(shrink: int) -> bool:
            (n, d), width = rows.shape, out.shape[1]
            good = ~self.xp.zeros((), np.bool_)
            for span in slices(n, BLOCK_VALUES // (shrink * (d + width))):
                result = self.xp.empty((span.stop - span.start, width), dtype)
                good &= step(self.fetch(rows, span), result).isfinite().all()
                if out.dtype != dtype and is_float(out.dtype):
                    result = result.to(
                        torch_dtype(out.dtype if out.dtype.itemsize < 8 else FLOAT64)
                    )
                    good &= result.isfinite().all()
                self._store(result, out, span)
            return bool(good)

        return self.shrinking(attempt)

    def _takes_float32(self, dtype: DType) -> bool:
        return dtype == FLOAT32 and products.prefers_float32(self._device)

    def _store(self, result: Tensor, out: Matrix, span: slice) -> None:
        if not self._holds(out):
            out.write(span, self.to_host(result))
            return
        with torch.inference_mode():  # which the caller's `out` may have been made in
            out.data[span] = result

    def _holds(self, matrix: Matrix | None) -> bool:
        return isinstance(matrix, TensorMatrix) and matrix.data.device == self._device

    def _stream_of(self, rows: Matrix | None) -> Any:
        if self._device.type != "cuda":
            return None
        own = rows.stream if isinstance(rows, TensorMatrix) and self._holds(rows) else None
        return torch.cuda.current_stream(self._device) if own is None else own

    def _on_stream_of(self, rows: Matrix | None) -> AbstractContextManager[object]:
        stream = self._stream_of(rows)
        return nullcontext() if stream is None else torch.cuda.stream(stream)


@functools.cache
def on_device(device: torch.device) -> TorchBackend:
    return TorchBackend(device)


def _sums(block: Tensor, weights: Tensor | None, is_narrow: bool) -> Sums:
    """Of a float64 block, which is written over. A negative weight gives NaN."""
    if weights is None:
        weight, anchor = block.new_full((), len(block)), block[0].clone()
        offset = block.sub_(anchor).mean(dim=0)
        block.sub_(offset)
    else:
        # A row with no weight may lie anywhere. Plain indexing by a tensor would wait for it.
        weight, anchor = weights.sum(), block.index_select(0, weights.argmax()[None])[0]
        offset = (block.sub_(anchor) * weights[:, None]).sum(dim=0) / (weight + (weight == 0))
        block.sub_(offset).mul_(weights.sqrt()[:, None])
    scatter = products.lower_scatter(block) if is_narrow else _double_scatter(block)
    # A general product may round the two triangles differently.
    return Sums(len(block), weight, anchor, offset, scatter.tril() + scatter.tril(-1).T)


def _double_scatter(centred: Tensor) -> Tensor:
    """The whole tiles in one product, and the rows that are left in another."""
    if len(centred) <= TILE_ROWS:
        return centred.T @ centred
    end = len(centred) // TILE_ROWS * TILE_ROWS
    tiles, rest = centred[:end].unflatten(0, (-1, TILE_ROWS)), centred[end:]
    scatter: Tensor = (tiles.mT @ tiles).sum(dim=0)
    return scatter.add_(rest.T @ rest) if len(rest) else scatter
