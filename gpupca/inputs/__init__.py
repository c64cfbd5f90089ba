"""Any array, frame or stream as batches of rows; and the words for a bad row."""

from gpupca.inputs.columns import Columns
from gpupca.inputs.faults import explain_sums, find_fault, name_row
from gpupca.inputs.kinds import adapt, result_like, writable
from gpupca.inputs.matrix import ALL, Matrix
from gpupca.inputs.streams import (
    Source,
    as_matrix,
    as_rows,
    batches,
    is_dask,
    is_stream,
    known_rows,
    row_chunks,
    weighted_batches,
    whole_rows,
)

__all__ = [
    "ALL",
    "Columns",
    "Matrix",
    "Source",
    "adapt",
    "as_matrix",
    "as_rows",
    "batches",
    "explain_sums",
    "find_fault",
    "is_dask",
    "is_stream",
    "known_rows",
    "name_row",
    "result_like",
    "row_chunks",
    "weighted_batches",
    "whole_rows",
    "writable",
]
