"""A Parquet column of vectors by Polars, which decodes one in half of pyarrow's time."""

import functools
import re
from pathlib import Path
from typing import Any

from gpupca.backends.cpu import limits, threads
from gpupca.base import forks
from gpupca.base.extras import pa, pl
from gpupca.io.readers.arrow_types import is_list

# Polars reads the footer on each call, and holds whole row groups.
LEAST_BYTES, LEAST_FOOTERS, MOST_BYTES = 4 << 20, 16, 256 << 20
OLDEST = (1, 35)  # as in pyproject.toml; 1.20 can give another column than was asked for
# A page's header starts with three integers in Thrift's compact form. A fourth is its checksum.
_WITHOUT_CHECKSUMS = re.compile(rb"PAR1(\x15[\x80-\xff]*[\x00-\x7f]){3}[^\x15]")


def value_bytes(path: Path, kind: Any) -> int:
    """In a column of this Arrow type; or 0 if Polars must not read it."""
    if not (is_list(kind) and kind.value_type in (pa.float32(), pa.float64())):
        return 0
    if forks.is_child() or _version() < OLDEST:  # it hangs after a fork
        return 0
    with path.open("rb") as file:
        if not _WITHOUT_CHECKSUMS.match(file.read(32)):  # it would ignore them
            return 0
    return int(kind.value_type.byte_width)


def suits(size: int, footer_bytes: int) -> bool:
    is_in_range = max(LEAST_BYTES, LEAST_FOOTERS * footer_bytes) <= size <= MOST_BYTES
    return is_in_range and size <= limits.memory() / (8 * threads.available())


def read(path: Path, column: int, rows: range) -> Any:
    """An Arrow batch; or None if Polars cannot read it, so that pyarrow may say why."""
    with path.open("rb") as file:  # a name might be taken for a glob or a URL
        try:
            wanted = pl.scan_parquet(file, parallel="none").select(pl.nth(column))
            found = wanted.slice(rows.start, len(rows)).collect().to_series()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            return None
    is_whole = len(found) == len(rows)
    return pa.record_batch([found.to_arrow()], [""]) if is_whole else None


@functools.cache
def _version() -> tuple[int, ...]:
    with forks.held_off():
        from importlib import metadata  # only now, since it slows every start
    found = next(iter(metadata.distributions(name="polars")), None)
    return tuple(map(int, found.version.split(".")[:2])) if found else ()
