"""The module that c/module.c defines. c/kernels.h says what the arguments mean."""

from gpupca.dtypes import Array, Floats

def kernels() -> list[str]:
    """Those that this processor can run, the fastest first."""

def sizes(kernel: str, d: int, /) -> tuple[int, int]:
    """The doubles in a triangle, and the bytes of scratch."""

def add_rows(
    kernel: str,
    rows: Array,
    format: int,
    count: int,
    columns: Floats,  # (3, d): anchor, offset and squares
    triangle: Floats,  # empty to measure only
    least_squares: Floats,  # empty to round nothing
    first_row: int,
    part: int,
    parts: int,
    scratch: Array,
    /,
) -> int:
    """Returns the number of rows that were rounded."""

def unfold(kernel: str, d: int, triangle: Floats, gaps: Floats, scatter: Floats, /) -> None: ...
def sparse_scatter(*arguments: Array | int) -> None:
    """The three arrays of CSR, and of CSC; the first column and the step to the next; a line of
    scratch; and the scatter, whose lower triangle is added to."""

def sparse_product(*arguments: Array) -> None:
    """The three arrays of CSR; weights, vectors and centre; and `out` and `total`, to add to."""

def scan(kernel: str, *arguments: object) -> None:
    """A `Layout` and then a `Search` of c/kernels.h, as compiled_scan.py gives them."""
