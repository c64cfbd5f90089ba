"""Recognise an array's kind, without importing a library that the caller has not."""

import statistics
import sys
from collections.abc import Mapping, Sequence, Sized, ValuesView
from typing import Any

import numpy as np

from gpupca.base.dtypes import DType, is_float, is_real
from gpupca.inputs.cupy_matrix import (
    CupyMatrix,
    CupySparseMatrix,
    from_cudf,
    from_dlpack,
    is_cupy,
    is_cupy_sparse,
)
from gpupca.inputs.matrix import ALL, FrameMatrix, Matrix, SparseMatrix, unmasked

_DLPACK_CUDA = (2, 13)  # device memory, managed memory


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_scipy_sparse(value: object) -> bool:
    return any(is_instance(value, "scipy.sparse", name) for name in ("sparray", "spmatrix"))


def is_array(value: object) -> bool:
    return (
        hasattr(value, "__array__")
        or hasattr(value, "__dlpack__")
        or is_cupy(value)
        or is_anndata(value)
        or is_scipy_sparse(value)
        or is_cupy_sparse(value)
    )


def is_collection(value: object) -> bool:
    """Items that can be counted and gone through again: a list, a deque, a data set's column."""
    if is_array(value) or hasattr(value, "shape") or isinstance(value, str | bytes | Mapping):
        return False
    return isinstance(value, Sized) and (
        hasattr(value, "__getitem__") or isinstance(value, ValuesView)
    )


def adapt(data: Any) -> Matrix:
    """Wrap `data`, of any number of dimensions, without copying it where that can be avoided."""
    matrix = Matrix(data) if type(data) is np.ndarray else _wrap(data)
    if matrix.dtype.kind == "O":
        matrix = _unboxed(matrix)
    if matrix.dtype.kind == "c":
        raise ValueError("Complex data not supported; pass real and imaginary parts as columns")
    if not is_real(matrix.dtype):
        raise ValueError(f"expected real numbers, not values of dtype {matrix.dtype}")
    return matrix


def is_anndata(value: object) -> bool:
    return is_instance(value, "anndata", "AnnData")


def _of_anndata(data: Any) -> Matrix:
    if (X := data.X) is None:
        raise ValueError("this AnnData has no X; pass one of its layers or of its obsm instead")
    matrix = adapt(X)
    matrix.names = tuple(map(str, data.var_names))
    return matrix


def _wrap(data: Any) -> Matrix:
    if not is_tensor(data) and is_collection(data):
        data = _of_items(data if isinstance(data, list | tuple) else list(data))
    if is_tensor(data):
        from gpupca.inputs.tensor import TensorMatrix

        return TensorMatrix(data)
    if is_anndata(data):
        return _of_anndata(data)
    if is_cupy(data):
        return CupyMatrix(data)
    if is_cupy_sparse(data):
        return CupySparseMatrix(data)
    if is_instance(data, "cudf", "Series"):
        _check_kinds([data.name], [data.dtype.kind], "biuf")
        return from_cudf(data)
    if is_scipy_sparse(data):
        return SparseMatrix(data)
    if is_instance(data, "polars", "LazyFrame"):
        raise TypeError("a LazyFrame has no rows yet; pass frame.collect()")
    if hasattr(data, "columns"):
        return _frame(data)
    if hasattr(data, "__dlpack_device__") and not isinstance(data, np.ndarray):
        return _foreign(data)
    if isinstance(getattr(data, "dtype", None), np.dtype) and not isinstance(data, np.ndarray):
        return Matrix(data if len(data.shape) == 2 else unmasked(data))
    return Matrix(unmasked(data))


def _of_items(items: Sequence[Any]) -> Any:
    """Rows as one array; or plain numbers, as weights are."""
    if any(is_array(item) and _length(item) for item in items[:1]):
        return _stacked(items)
    try:
        array = np.asarray(items)
    except ValueError:
        return _stacked(items)
    return _stacked(items) if any(isinstance(item, np.ma.MaskedArray) for item in items) else array


def _frame(frame: Any) -> Matrix:
    matrix: Matrix
    names = tuple(getattr(frame, "column_names", frame.columns))
    if is_instance(frame, "pandas", "DataFrame"):
        kinds = [dtype.kind for dtype in frame.dtypes]
        _check_kinds(names, kinds)
        matrix = Matrix(frame.to_numpy(na_value=np.nan)) if "O" in kinds else FrameMatrix(frame)
    elif is_instance(frame, "cudf", "DataFrame"):
        _check_kinds(names, [dtype.kind for dtype in frame.dtypes], "biuf")
        matrix = from_cudf(frame)
    elif is_instance(frame, "polars", "DataFrame") or is_instance(frame, "pyarrow", "Table"):
        # A column at a time: converted whole, their dates would pass for numbers.
        columns = [np.asarray(frame[name]) for name in names]
        _check_kinds(names, [column.dtype.kind for column in columns])
        if vectors := [j for j, column in enumerate(columns) if column.ndim > 1]:
            if len(names) > 1:
                raise _not_numbers(names[vectors[0]])
            return Matrix(columns[0])
        matrix = Matrix(np.stack(columns).T if columns else np.empty((0, 0)))
    else:
        matrix = Matrix(np.asarray(frame))
    if names and all(isinstance(name, str) for name in names):
        matrix.names = names
    return matrix


def _check_kinds(names: Sequence[object], kinds: Sequence[str], allowed: str = "biufO") -> None:
    for name, kind in zip(names, kinds, strict=True):
        if kind not in allowed:
            raise _not_numbers(name)


def _not_numbers(name: object) -> ValueError:
    return ValueError(
        f"column {name!r} does not hold real numbers; drop it, or pass a column of vectors alone"
    )


def _unboxed(matrix: Matrix) -> Matrix:
    """From an array of Python objects: numbers, or one column with a vector in each row."""
    cells = matrix.data
    if cells.shape[1:] in ((), (1,)) and any(map(_length, cells.flat)):
        return adapt(_stacked(cells.ravel()))
    numbers = Matrix(np.empty(cells.shape))
    numbers.names = matrix.names
    try:
        numbers.data[...] = cells
    except (ValueError, TypeError):
        for j, name in enumerate(matrix.names or ()):
            try:
                cells[:, j].astype(np.float64)
            except (ValueError, TypeError):
                raise _not_numbers(name) from None
        raise
    return numbers


def _stacked(vectors: Any) -> Any:
    lengths = [_length(vector) for vector in vectors]
    usual = statistics.mode(lengths)
    for row, length in enumerate(lengths):
        if length != usual:
            raise ValueError(f"row {row:,} has {length:,} values, but most rows have {usual:,}")
    if all(map(is_tensor, vectors)):
        return sys.modules["torch"].stack(list(vectors))
    for row, vector in enumerate(vectors):
        if isinstance(vector, np.ndarray) and np.any(getattr(vector, "mask", False)):
            raise ValueError(f"row {row:,} has masked entries; drop or fill them")
    try:
        return np.array(list(vectors))
    except ValueError:
        raise ValueError("the rows hold lists or arrays of their own; expected numbers") from None


def _length(cell: Any) -> int:
    """0 for anything but a vector."""
    is_vector = is_collection(cell) or len(getattr(cell, "shape", ())) > 0
    return len(cell) if is_vector else 0


def _foreign(data: Any) -> Matrix:
    if data.__dlpack_device__()[0] in _DLPACK_CUDA:
        matrix = from_dlpack(data)
    else:
        # NumPy's DLPack import lacks bfloat16, which a library's own conversion may have.
        matrix = Matrix(unmasked(data) if hasattr(data, "__array__") else np.from_dlpack(data))
    if hasattr(data, "__array_namespace__"):
        matrix.convert_result = data.__array_namespace__().from_dlpack
    return matrix


def result_like(matrix: Matrix, shape: tuple[int, ...], dtype: DType) -> Matrix:
    """Room for a result that goes back to the caller in the kind of `matrix`."""
    room = matrix.empty(shape, dtype)
    room.convert_result = matrix.convert_result
    return room


def writable(out: Any, width: int) -> Matrix:
    """What a caller gave to hold results."""
    if not (isinstance(out, np.ndarray) or is_cupy(out) or is_tensor(out)):
        raise TypeError(f"out must be a NumPy or CuPy array or a tensor, not {type(out).__name__}")
    matrix = adapt(out)
    if not is_float(matrix.dtype):
        raise ValueError(f"out must have a float dtype, not {out.dtype}")
    if matrix.shape[1:] != (width,):
        raise ValueError(f"out must have shape (rows, {width}), not {matrix.shape}")
    window = matrix.window(ALL)
    if window is not None and not window.flags.writeable:
        raise ValueError("out is read-only")
    return matrix
