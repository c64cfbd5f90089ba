"""An .npy file written a batch at a time."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from gpupca.base.dtypes import DType, HostArray
from gpupca.inputs import Kept


def write(
    file: BinaryIO, batches: Iterable[HostArray], width: int, dtype: DType, kept: Kept | None
) -> int:
    """Returns the number of rows. Plain writes, since a full disk kills a process that maps it."""
    if kept:
        raise ValueError(".npy has no place for kept columns; name an output that ends in .parquet")

    def write_header(rows: int) -> None:  # NumPy pads it so that the row count can grow in place
        header = {"descr": dtype.str, "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)

    write_header(0)
    rows = 0
    for batch in batches:
        file.write(np.ascontiguousarray(batch, dtype).reshape(-1).data)
        rows += len(batch)
    file.seek(0)
    write_header(rows)
    return rows
