"""The module that c/module.c defines. Each feature's c/types.h says what the arguments mean."""

from gpupca.base.dtypes import Array, Floats

def kernels() -> dict[str, bool]:
    """Those that this processor can run, the fastest first; and whether each has a covariance."""

def sizes(kernel: str, d: int, /) -> tuple[int, int]:
    """The doubles in a triangle, and the bytes of scratch."""

def add_rows(
    kernel: str,
    rows: Array,
    format: int,
    count: int,
    columns: Floats,  # (3, d): anchor, offset and squares
    start: Floats,  # what the triangle is first set to; empty to leave it as it is
    triangle: Floats,  # empty to measure only
    scatter_floor: Floats,  # empty to round nothing
    first_row: int,
    part: int,
    parts: int,
    scratch: Array,
    /,
) -> int:
    """Returns the number of rows that were rounded."""

def unfold(kernel: str, d: int, triangle: Floats, gaps: Floats, scatter: Floats, /) -> None: ...
def copy_below(source: Array, out: Array, signs: int, limits: int, /) -> bool:
    """Copies floats, and says if all are smaller than a limit. The last two are the bits of a word
    that is filled with -0.0, and of one that is filled with that limit."""

def sparse_scatter(*arguments: Array | int) -> None:
    """The three arrays of CSR, and of CSC; the first column and the step to the next; a line of
    scratch; and the scatter, whose lower triangle is added to."""

def sparse_product(kernel: str, *arguments: Array) -> None:
    """The three arrays of CSR; weights, vectors and centre; and `out` and `total`, to add to."""

def dense_product(kernel: str, *arguments: Array | int) -> None:
    """C-ordered floats, their size and what to take from each; and then as `sparse_product`."""

def narrow_product(kernel: str, rows: Array, shift: Array, vectors: Array, out: Array, /) -> None:
    """All are C-ordered float32, and the last two are (8, d)."""

def pack(*arguments: Array | int) -> None:
    """float32 cells, and a factor for each row; int32 heads, and how many a row has; the fields'
    bits; the table of nearest levels; and the codes, with their size."""

def lanes(kernel: str, /) -> int: ...
def prepare(kernel: str, *arguments: object) -> None:
    """A codebook's arrays and a segment's; the codes; the blocks to fill, from and to; is_rough."""

def scan(kernel: str, *arguments: object) -> bool:
    """A codebook's arrays, and each segment's; float64 queries; a mask; k, probes and the
    margin; and the hits' costs and rows. False if a query cannot be scored."""
