"""Any array, frame or stream as batches of rows; and the words for a bad row."""

from gpupca.inputs.chunks import is_dask
from gpupca.inputs.columns import Columns
from gpupca.inputs.faults import explain_sums, find_fault, name_row
from gpupca.inputs.kinds import adapt, result_like, writable
from gpupca.inputs.matrix import ALL, Matrix
from gpupca.inputs.rows import Kept, Needs, Rows
from gpupca.inputs.streams import as_input, as_matrix, as_rows, is_stream

__all__ = [
    "ALL",
    "Columns",
    "Kept",
    "Matrix",
    "Needs",
    "Rows",
    "adapt",
    "as_input",
    "as_matrix",
    "as_rows",
    "explain_sums",
    "find_fault",
    "is_dask",
    "is_stream",
    "name_row",
    "result_like",
    "writable",
]
