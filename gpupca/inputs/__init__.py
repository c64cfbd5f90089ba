"""Any array, frame or stream as batches of rows; and the words for a bad row."""

from gpupca.inputs.chunks import is_dask, reduce_chunks, whole_rows
from gpupca.inputs.columns import Columns
from gpupca.inputs.faults import explain_sums, find_fault, name_row
from gpupca.inputs.kinds import adapt, result_like, writable
from gpupca.inputs.matrix import ALL, Matrix
from gpupca.inputs.streams import (
    Source,
    as_matrix,
    as_rows,
    batches,
    dense_batches,
    is_source,
    is_stream,
    known_rows,
    picked_from,
    picked_rows,
    rows_in,
    weighted_batches,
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
    "dense_batches",
    "explain_sums",
    "find_fault",
    "is_dask",
    "is_source",
    "is_stream",
    "known_rows",
    "name_row",
    "picked_from",
    "picked_rows",
    "reduce_chunks",
    "result_like",
    "rows_in",
    "weighted_batches",
    "whole_rows",
    "writable",
]
