"""Lines of a text file, which may be gzipped."""

import codecs
import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from gpupca.base.extras import pa
from gpupca.io.paths import Location
from gpupca.io.readers.shard import BadFile

BLOCK_BYTES = 1 << 22  # also the longest line
SAMPLE_ROWS = 200


def is_gzipped(path: Location) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def opened(path: Location) -> Iterator[IO[Any]]:
    with path.open("rb") as file, gzip.open(file) if is_gzipped(path) else file as plain:
        yield cast(IO[Any], plain)


def check_plain(path: Location, has_nul: bool, line_length: int) -> None:
    if has_nul:
        raise BadFile(
            f"{path} is not UTF-8 text: it holds NUL bytes, as UTF-16 and binary files do"
        )
    if line_length >= BLOCK_BYTES:
        raise too_long(path)


def too_long(path: Location) -> BadFile:
    return BadFile(f"{path} has a line of over {BLOCK_BYTES >> 20} MB, which is the limit")


def blocks(path: Location) -> Iterator[list[bytes]]:
    """The lines that are not blank, some at a time."""
    with opened(path) as file:
        rest = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while (more := file.read(BLOCK_BYTES)) or rest:
            lines = (rest + more).splitlines(keepends=True)
            rest = lines.pop() if len(more) == BLOCK_BYTES else b""
            check_plain(path, b"\0" in more[:64], len(rest))
            if lines := [line for line in lines if not line.isspace()]:
                yield lines


def sample(path: Location) -> list[bytes]:
    """The first of those lines."""
    lines: list[bytes] = []
    for count, block in enumerate(blocks(path), 1):
        lines += block
        if len(lines) >= SAMPLE_ROWS or count == 3:
            break
    return lines[:SAMPLE_ROWS]


def checked_utf8(path: Location, kept: Any) -> Any:
    """Kept columns are written out as text. Elsewhere, other bytes do no harm."""
    try:
        kept.validate(full=True)
    except pa.ArrowInvalid:
        raise BadFile(f"a kept column of {path} is not UTF-8; save it as such") from None
    return kept
