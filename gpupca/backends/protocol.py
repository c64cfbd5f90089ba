"""What a backend does: the few operations that differ by device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from gpupca.base.dtypes import FLOAT64, Array, DType, Floats, Precision
from gpupca.inputs import ALL, Matrix
from gpupca.sums import Sums

Result = TypeVar("Result")

# Fills its second argument from a block of rows. Returns an array that is finite if all is well.
Step: TypeAlias = Callable[[Array, Array], Array]


@dataclass(frozen=True, eq=False)
class Affine:
    """x ↦ (x − before) @ matrix + after."""

    before: Floats  # (d,)
    matrix: Floats  # (d, k)
    after: Floats | None = None  # (k,)
    foldable: bool = False  # whether `before` is small enough to be left to the bias
    cancels: bool = False  # whether some result is so small a difference that float32 would lose it

    def split_shift(self, dtype: DType) -> tuple[Array, Array]:
        """`before` rounded to `dtype`, and what the rounding left out."""
        rounded = self.before.astype(dtype)
        return rounded, self.before - rounded

    def folded_bias(self) -> Floats:
        """b, where the map is x @ matrix + b. That form loses digits unless `foldable`."""
        return self.bias_for(self.before)

    def bias_for(self, unshifted: Floats) -> Floats:
        """The bias that makes up for not subtracting this part of `before`."""
        # Not by BLAS, whose threads would then spin beside those that project.
        moved: Floats = np.einsum("j,jk->k", unshifted, self.matrix)
        return -moved if self.after is None else self.after - moved

    def safe_dtype(self, dtype: DType) -> DType:
        """`dtype`, unless it cancels, or its own numbers come near the ends of float32's range."""
        return FLOAT64 if self.cancels or self._is_extreme else dtype

    @cached_property
    def _is_extreme(self) -> bool:
        squares = np.einsum("jk,jk->k", self.matrix, self.matrix)
        extreme = (squares > 1e60) | ((squares > 0) & (squares < 1e-60))
        return bool(extreme.any() or np.abs(self.before).max(initial=0.0) > 1e37)


class Backend(Protocol):
    """All but `scope`, `handover` and `memory` belong inside `scope`."""

    name: str  # "cpu" or "cuda:N"
    xp: Any  # numpy, cupy, or the part of them that `torch/arrays.py` has
    squares_held: int  # the d × d float64 arrays that a fit has alive at once

    def scope(self, rows: Matrix | None = None) -> AbstractContextManager[object]:
        """Make current the device, and the stream that `rows` are being used on."""

    def handover(self, previous: Matrix | None, rows: Matrix) -> AbstractContextManager[object]:
        """Around a scope for `rows` that reads and frees arrays made in one for `previous`."""

    def shrinking(self, attempt: Callable[[int], Result]) -> Result:
        """`attempt(1)`; and while memory runs out, again with a larger divisor of its blocks."""

    def memory(self) -> float:
        """The device's size in bytes."""

    def to_device(self, array: Array) -> Array: ...

    def to_host(self, array: Array) -> Array: ...

    def fetch(self, matrix: Matrix, rows: slice, columns: slice = ALL) -> Array:
        """Part of `matrix` on this device, in its own dtype. Not to be written to."""

    def sums(
        self,
        rows: Matrix,
        weights: Matrix | None,
        precision: Precision,
        before: Sums | None,
        expected_rows: int,
    ) -> Sums:
        """The sums of one or more rows. Bad values are not reported: see `Sums.finite`.

        They will be added to `before`, in a job of at least `expected_rows`. The larger the
        whole, the more of their own rounding averages out.
        """

    def add_if_finite(self, before: Sums | None, part: Sums) -> tuple[Sums, Array]:
        """Their sum, and a flag that it is finite. If not, `part` adds no weight.

        This does not wait for the device, and may write over `part`.
        """

    def widen(self, block: Array, dtype: DType) -> Array:
        """A C-ordered copy in float32 or float64."""

    def squared_lengths(self, block: Array) -> Array: ...

    def inner(self, a: Array, b: Array) -> Array:
        """a @ bᵀ, at the full precision of their dtype whatever the environment says."""

    def is_definite(self, matrix: Array, least: float) -> bool:
        """Whether every eigenvalue is above `least`, by Cholesky's method. It may write over it."""

    def eigh(self, matrix: Array, k: int, *, overwrite: bool = False) -> tuple[Floats, Floats]:
        """The k largest eigenvalues, descending, and their vectors as rows, on the host.

        If `overwrite`, the matrix may be written over.
        """

    def projector(self, affine: Affine, dtype: DType) -> Step:
        """A step that applies `affine` in `dtype`, to fill C-ordered blocks of that dtype."""

    def map(self, step: Step, rows: Matrix, out: Matrix, dtype: DType, takes_sparse: bool) -> bool:
        """Fill `out` by blocks, which `step` writes as `dtype`. False if any was not finite.

        If `takes_sparse`, the step hands its block straight to this backend's `projector`.
        """


def astype(xp: Any, array: Array, dtype: Any) -> Array:
    """Tensors lack the method, and CuPy 13 the function."""
    return array.astype(dtype) if hasattr(array, "astype") else xp.astype(array, dtype)
