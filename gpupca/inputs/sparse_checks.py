"""SciPy and cupyx trust a sparse matrix's indices, and would go out of bounds. They are checked
first, where they are."""

from typing import Any

import numpy as np

from gpupca.base.dtypes import Array


def checked_csr(matrix: Any) -> Any:
    if matrix.ndim == 2 and matrix.format == "coo":
        _check_coordinates(matrix)
    elif matrix.ndim == 2 and matrix.format in ("csc", "bsr"):
        _check_compressed(matrix)
    elif matrix.format == "lil" and list(map(len, matrix.rows)) != list(map(len, matrix.data)):
        raise _damaged("its rows have not as many indices as values")
    elif matrix.format == "dia" and len(matrix.offsets) != len(matrix.data):
        raise _damaged("it has not as many offsets as diagonals")
    rows = matrix.tocsr()
    if rows.ndim == 2:
        _check_compressed(rows)
    return rows


def _check_compressed(matrix: Any) -> None:
    by_column, starts, indices = matrix.format == "csc", matrix.indptr, matrix.indices
    lines, width = np.floor_divide(matrix.shape, getattr(matrix, "blocksize", 1))[
        :: 1 - 2 * by_column
    ]
    are_lists = all(a.ndim == 1 and a.dtype.kind == "i" for a in (starts, indices))
    if not are_lists or len(starts) != lines + 1 or starts[0] or (starts[1:] < starts[:-1]).any():
        raise _damaged("its indptr does not rise from 0 and match its shape")
    if not (entries := int(starts[-1])) <= len(indices) == len(matrix.data):
        raise _damaged("its indptr, indices and data differ in their number of entries")
    if (at := _first_beyond(indices[:entries], width)) is not None:
        line, index = int((starts <= at).sum()) - 1, int(indices[at])
        kind = "column" if by_column else "row"
        raise _damaged(f"{kind} {line:,} has the index {index:,}, outside 0 to {width - 1:,}")


def _check_coordinates(matrix: Any) -> None:
    height, width = matrix.shape
    for kind, indices, size in ("row", matrix.row, height), ("column", matrix.col, width):
        if indices.shape != matrix.data.shape or indices.dtype.kind != "i":
            raise _damaged("it has not one whole-numbered place for each value")
        if (at := _first_beyond(indices, size)) is not None:
            index = int(indices[at])
            raise _damaged(f"entry {at:,} is in {kind} {index:,}, outside 0 to {size - 1:,}")


def _first_beyond(indices: Array, size: int) -> int | None:
    """As unsigned, a negative index is a huge one, so one pass finds both."""
    unsigned = indices.view(indices.dtype.str.replace("i", "u"))
    size = min(int(size), np.iinfo(indices.dtype).max + 1)
    if not len(indices) or int(unsigned.max()) < size:
        return None
    return int((unsigned >= unsigned.dtype.type(size)).argmax())


def _damaged(reason: str) -> ValueError:
    return ValueError(f"the sparse matrix is damaged: {reason}")
