"""Steps that are one product and one kernel, which also checks their result."""

from abc import ABC, abstractmethod

import numpy as np

from gpupca.backends.cuda.blas import multiply
from gpupca.backends.cuda.card import THREADS, Block, Card, output_defines
from gpupca.backends.protocol import Affine
from gpupca.base.dtypes import Array, DType
from gpupca.base.ranges import ceil_div

MAX_BLOCKS = 4096


class CheckedStep(ABC):
    @abstractmethod
    def run(self, block: Array, into: Array, good: Array) -> None:
        """Fill `into`, and clear the flag `good`, if there is one, on meeting a bad value."""

    def __call__(self, block: Array, into: Array) -> Array:
        self.run(block, into, None)
        return into


class Projector(CheckedStep):
    def __init__(self, card: Card, affine: Affine, dtype: DType) -> None:
        def tables() -> tuple[Array, ...]:
            bias = affine.folded_bias() if affine.foldable else affine.after
            parts = (*affine.split_shift(dtype), affine.matrix.T, bias)
            return tuple(p if p is None else np.ascontiguousarray(p, dtype) for p in parts)

        self._card, self._dtype, self._folds = card, dtype, affine.foldable
        self._anchor, self._offset, self._matrix, self._bias = card.tables(affine, dtype, tables)

    def reads_in_place(self, block: Array) -> bool:
        """Whether cuBLAS can take these rows as they are, and leave the mean to the bias."""
        row_stride, size = block.strides[0], block.dtype.itemsize
        apart = row_stride % size == 0 and block.shape[1] <= row_stride // size < 2**31
        return self._folds and block.dtype == self._dtype and Block.reads_in_place(block) and apart

    def run(self, block: Array, into: Array, good: Array) -> None:
        self.multiply(block, into)
        if self._bias is not None or good is not None:
            finish(self._card, into, self._bias, good)

    def multiply(self, block: Array, into: Array) -> Array:
        """All but the bias, which it returns."""
        xp = self._card.xp
        if not self._matrix.size:
            into[...] = 0
            return self._bias
        if not self.reads_in_place(block):
            shift = (None, None) if self._folds else (self._anchor, self._offset)
            block = self._card.centre(Block(xp, block), self._dtype, *shift)
        multiply(xp, block[None], self._matrix[None], into[None], flip_b=True)
        return self._bias


def finish(card: Card, values: Array, bias: Array, good: Array) -> None:
    """Add `bias` to C-ordered rows, and clear `good` if a value is not finite. Each may be None."""
    if values.size:
        card.kernel("finish.cu", "finish", output_defines(values.dtype))(
            (min(ceil_div(values.size, 4 * THREADS), MAX_BLOCKS),),
            (THREADS,),
            (values, int(values.size), values.shape[-1], bias, good),
        )
