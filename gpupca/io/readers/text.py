"""Lines of a text file, which may be gzipped."""

import gzip
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gpupca.io.paths import Location
from gpupca.io.readers.shard import BadFile

BLOCK_BYTES = 1 << 22  # also the longest line
SAMPLE_ROWS = 200


@contextmanager
def decoding(path: Location, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise BadFile(
            f"{path} has bytes that are not {encoding.upper()} text; name its encoding, such as "
            "cp1252 or utf-16, with --encoding (encoding=)"
        ) from None


def too_long(path: Location) -> BadFile:
    return BadFile(f"{path} has a line of over {BLOCK_BYTES >> 20} MB, which is the limit")


def is_gzipped(path: Location) -> bool:
    """Not by its name, which stays when a server or a browser unpacks it."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def lines(path: Location, encoding: str, skip: int = 0) -> Iterator[str]:
    """Those after the first so many."""
    with path.open("rb") as raw, decoding(path, encoding):
        unpacked = gzip.GzipFile(fileobj=raw) if is_gzipped(path) else raw
        with io.TextIOWrapper(unpacked, encoding) as file:
            for at, line in enumerate(iter(partial(file.readline, BLOCK_BYTES), "")):
                if len(line) == BLOCK_BYTES:
                    raise too_long(path)
                if not at and "\0" in line[:8]:  # as in UTF-16
                    raise UnicodeError
                if at >= skip:
                    yield line if at else line.removeprefix("\ufeff")


def blocks(path: Location, encoding: str, skip: int = 0) -> Iterator[list[str]]:
    """The lines that are not blank, some at a time. The first block serves as a sample."""
    block: list[str] = []
    size, most = 0, SAMPLE_ROWS
    for line in itertools.filterfalse(str.isspace, lines(path, encoding, skip)):
        block.append(line)
        if (size := size + len(line)) >= BLOCK_BYTES or len(block) == most:
            yield block
            block, size, most = [], 0, 0
    if any(block):
        yield block
