"""One way to read and write blocks of every kind of array that users bring."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from gpupca.base.dtypes import FLOAT64, Array, DType, HostArray, is_float, result_dtype
from gpupca.inputs.sparse_checks import checked_csr

ALL = slice(None)
SPARSE_SHARE = 0.1  # with more entries than this, a dense product is quicker


def is_sparse(entries: int, shape: tuple[int, ...]) -> bool:
    return entries <= SPARSE_SHARE * math.prod(shape)


def unmasked(values: Any) -> HostArray:
    """As `np.asarray`, which would drop a mask and keep whatever lay under it."""
    array = np.asanyarray(values)
    if type(array) is not np.ndarray and np.any(getattr(array, "mask", False)):
        raise ValueError("the array has masked entries; drop or fill them")
    return np.asarray(array)


class Matrix:
    """A batch: an array that slices to NumPy's, as h5py's and Zarr's do too; or by subclass another
    kind. Weights are the one 1-D use."""

    gpu: int | None = None  # the CUDA device that holds the data
    stream_id: int | None = None  # of the stream that it is being used on there
    is_tensor = False
    is_thread_bound = False  # whether only the caller's thread may touch it, as on Apple's MPS
    is_dense = True  # if not, each part has to be built
    is_sparse = (
        False  # whether it is SciPy's CSR, with so few entries that only they should be read
    )
    names: tuple[str, ...] | None = None  # of the columns
    source: str | None = None  # for error messages: the file, and where in it this starts
    first_row: int = 0
    widened_from: DType | None = None
    weights: "Matrix | None" = None
    convert_result: Callable[[Array], Any] | None = None  # back to another DLPack library

    def __init__(self, data: Any, dtype: DType | None = None) -> None:
        self.data = data
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.dtype: DType = data.dtype if dtype is None else dtype

    @property
    def stored_dtype(self) -> DType:
        """The one whose rounding the values bear."""
        return self.dtype if self.widened_from is None else self.widened_from

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        """A part as a NumPy array: a view where that is possible."""
        part = self._part(rows, columns)
        return part if type(part) is np.ndarray else unmasked(part)

    def pick(self, numbers: Array) -> Array:
        """The rows of these rising numbers, as a NumPy array. No others are read."""
        return self.host(numbers)

    def section(self, rows: slice) -> Self:
        """Some of the rows, as a matrix that still knows where they came from."""
        section = copy.copy(self)
        section.data = self._part(rows, ALL)
        section.shape = tuple(section.data.shape)
        return section.labelled_as(self, rows)

    def labelled_as(self, other: "Matrix", rows: slice | None = None) -> Self:
        """This, made from `other` or some of its rows, with their names, place and weights."""
        self.names, self.source = other.names, other.source
        is_widened = is_float(other.dtype) and other.stored_dtype.itemsize < self.dtype.itemsize
        self.widened_from = other.stored_dtype if is_widened else None
        self.first_row = other.first_row + (rows.start if rows else 0)
        self.weights = other.weights.section(rows) if other.weights and rows else other.weights
        return self

    def weighted(self, weights: "Matrix") -> Self:
        twin = copy.copy(self)
        twin.weights = weights
        return twin

    def empty(self, shape: tuple[int, ...], dtype: DType) -> "Matrix":
        """Room for a result of this kind, on this device."""
        return Matrix(np.empty(shape, dtype))

    def window(self, rows: slice) -> Array | None:
        """A NumPy view to write into, if there is such a thing."""
        return self.data[rows] if isinstance(self.data, np.ndarray) else None

    def layout(self) -> tuple[int, tuple[int, ...]] | None:
        """For an array on a GPU: its address, and its strides in bytes."""
        return None

    def shares_memory(self, other: Self) -> bool:
        mine, theirs = self._outline(), other._outline()
        return mine is not None and theirs is not None and np.shares_memory(mine, theirs)

    def write(self, rows: slice, block: Array) -> None:
        """Store a NumPy block of this dtype."""
        self.data[rows] = block

    def assign(self, rows: slice, other: "Matrix") -> None:
        """Store a matrix of the same kind."""
        self.data[rows] = other.data

    def result(self) -> Any:
        """What the caller gets back."""
        return self.data if self.convert_result is None else self.convert_result(self.data)

    def on_own_stream(self, cupy: Any) -> AbstractContextManager[object]:
        """For data on a GPU: make CuPy use the stream and allocator of the library that owns it."""
        return nullcontext()

    def on_gpu(self, cupy: Any, rows: slice, columns: slice, dtype: DType) -> Array:
        """For data on a GPU: a part as a CuPy array. `dtype` is its own, if CuPy has that."""
        return self._part(rows, columns)

    def is_being_captured(self) -> bool:
        """Whether its stream is recording a CUDA graph."""
        return False

    def _outline(self) -> Array | None:
        """A NumPy array at the same addresses. If those are a GPU's, it must never be read."""
        layout = self.layout()
        if layout is None or not layout[0]:
            return self.window(ALL)
        interface = {"version": 3, "shape": self.shape, "typestr": f"|V{self.dtype.itemsize}"}
        interface |= {"data": (layout[0], True), "strides": layout[1]}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def _part(self, rows: slice, columns: slice) -> Any:
        return self.data[rows] if columns == ALL else self.data[rows, columns]


class ChangedWhenRead(Matrix):
    """Host rows. The thread that reads a block changes it, and so has it in cache to multiply."""

    def __init__(self, rows: Matrix, change: Callable[[HostArray], HostArray]) -> None:
        self._rows, self._change = rows, change
        self.shape, self.dtype = rows.shape, result_dtype(rows.dtype)
        self.is_dense, self.is_thread_bound = rows.is_dense, rows.is_thread_bound
        self.labelled_as(rows)

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        return self._change(self._rows.host(rows))[:, columns]

    def pick(self, numbers: Array) -> Array:
        return self._change(self._rows.pick(numbers))

    def section(self, rows: slice) -> Self:
        return type(self)(self._rows.section(rows), self._change).labelled_as(self, rows)


class SparseMatrix(Matrix):
    """SciPy's sparse formats, made dense a block at a time."""

    is_dense = False

    def __init__(self, data: Any) -> None:
        super().__init__(checked_csr(data))
        self.is_sparse = is_sparse(self.data.nnz, self.shape)

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        return np.asarray(self._part(rows, columns).toarray())


class FrameMatrix(Matrix):
    """A pandas frame of numbers, whose columns are joined a block at a time."""

    def __init__(self, frame: Any) -> None:
        dtypes = set(frame.dtypes)
        plain = dtypes and all(isinstance(dtype, np.dtype) for dtype in dtypes)
        super().__init__(frame, np.result_type(*dtypes) if plain else FLOAT64)
        self._missing = {} if plain else {"na_value": np.nan}

    def host(self, rows: slice, columns: slice = ALL) -> HostArray:
        return np.asarray(self._part(rows, columns).to_numpy(self.dtype, **self._missing))

    def _part(self, rows: slice, columns: slice) -> Any:
        return self.data.iloc[rows, columns]
