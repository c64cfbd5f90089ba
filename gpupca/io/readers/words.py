"""Word vectors as text: a word and its values on each line, perhaps below a line of "n d".

A word may hold quotes and spaces, so nothing is quoted, and the values are counted from the right.
"""

import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.base.extras import pa, pc
from gpupca.io.paths import Location
from gpupca.io.readers import columnar, delimited, text
from gpupca.io.readers.choice import Request, like_ids
from gpupca.io.readers.shard import EMPTY, BadFile, Shard

_NUMBER = re.compile(rb"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_ENDS_IN_A_VALUE = r"^\x01\s+\S|\S\s+[-+]?\d*\.\d+([eE][-+]?\d+)?$"  # \x01 stands in for no word


def read_any_text(path: Location, key: str | None, request: Request) -> Shard:
    """Word vectors if the first lines are, and else a table as a spreadsheet or NumPy saves it."""
    lines, skip = text.sample(path), request.header_lines or 0
    is_plain = request.delimiter in (None, " ") and request.decimal != ","
    if is_plain and (d := _aligned_width(lines[skip:])):
        return _noting_ids(_shard(path, key, request, None, d, _with_a_word, skip), lines[skip:])
    if not is_plain or request.delimiter or request.header_lines is not None:
        return delimited.read(path, key, request)
    is_words = bool(lines) and (_counts(lines) is not None or _width(lines) is not None)
    return (read if is_words else delimited.read)(path, key, request)


def read(path: Location, key: str | None, request: Request) -> Shard:
    lines = text.sample(path)
    skip = request.header_lines
    n, d = (skip != 0 and _counts(lines)) or (None, _width(lines[skip:]))
    if not lines or n == 0:
        return EMPTY
    if d is None:
        raise BadFile(
            f"{path} does not start with a word and then numbers, or with a line of 'n d'; say "
            "what it is with --format or --header-lines (format=, header_lines=)"
        )
    return _shard(path, key, request, n, d, list, skip or int(n is not None))


def _noting_ids(shard: Shard, lines: list[bytes]) -> Shard:
    rows = [line.split() for line in lines[:100] if not line.startswith(b"#")]
    whole = [row for row in rows if len(row) == shard.width and all(map(_NUMBER.fullmatch, row))]
    notes = (
        f"column {j + 1} looks like an id or a count, but is used as a feature"
        for j in sorted(like_ids(np.array(whole, np.float64)))[:3]
    )
    return replace(shard, notes=(*shard.notes, *notes))


def _shard(
    path: Location,
    key: str | None,
    request: Request,
    n: int | None,
    d: int,
    prepared: Callable[[list[bytes]], list[bytes]],
    skip: int,
) -> Shard:
    schema = pa.schema({"word": pa.string(), "vector": pa.list_(pa.float64())})

    def split(block: list[bytes], first: int) -> Any:
        rows = pc.ascii_rtrim_whitespace(pa.array(block, pa.binary()).view(pa.string()))
        parts = pc.ascii_split_whitespace(rows, max_splits=d, reverse=True)
        words = pc.list_element(parts, 0)
        is_short = pc.less_equal(pc.list_value_length(parts), d)
        is_bad = pc.or_(
            is_short, pc.match_substring_regex(words.view(pa.binary()), _ENDS_IN_A_VALUE)
        )
        if (at := pc.index(is_bad, True).as_py()) >= 0 and not request.bad_as_nan:
            amount = "fewer" if is_short[at].as_py() else "more"
            raise BadFile(f"row {first + at:,} of {path} has {amount} than {d} values")
        values = pc.list_slice(parts, 1)
        return pa.record_batch(
            [words, pc.if_else(is_bad, None, values) if at >= 0 else values], schema.names
        )

    def batches(wanted: Sequence[str], size: int) -> Iterator[Any]:
        count = 0
        for at, block in enumerate(text.blocks(path)):
            if rows := prepared(block[0 if at else skip :]):
                batch = split(rows, count).select(wanted)
                yield from columnar.split_batches(
                    [text.checked_utf8(path, batch) if "word" in wanted else batch], size
                )
                count += len(rows)
        if n not in (None, count):
            raise BadFile(
                f"{path} has {count:,} rows, but its first line says {n:,}; if it was cut on "
                "purpose, correct or delete that line"
            )

    file = columnar.Columnar(schema, None, lambda wanted, size: [batches(wanted, size)])
    request = request._replace(ignore=["word"])
    return columnar.shard(path, file, key, request, ["text", "vector"])


def _with_a_word(lines: list[bytes]) -> list[bytes]:
    return [b"\x01 " + line for line in lines if not line.startswith(b"#")]


def _aligned_width(lines: list[bytes]) -> int:
    """Of bare numbers that are padded with spaces, as `savetxt` and Fortran write them; else 0."""
    rows = [line.rstrip() for line in lines[:50] if not line.startswith(b"#")]
    is_padded = any(row.startswith(b" ") or b"  " in row for row in rows)
    is_padded |= 0 < len(rows) < len(lines[:50])  # or commented
    if is_padded and all(_NUMBER.fullmatch(piece) for row in rows for piece in row.split()):
        return statistics.mode(len(row.split()) for row in rows)
    return 0


def _counts(lines: list[bytes]) -> tuple[int, int] | None:
    """From a first line of "n d", if it is that and not a row of two values."""
    head = lines[0].split() if lines else []
    if len(head) != 2 or not all(word.isdigit() and len(word) < 19 for word in head):
        return None
    n, d = map(int, head)
    if len(lines) == 1:
        return (n, d) if n == 0 else None
    usual = statistics.mode(len(line.split()) for line in lines[1:])
    return (n, d) if usual == d + 1 and usual > 2 else None


def _width(lines: list[bytes]) -> int | None:
    """How many values follow each word, if most lines are one word and so many values."""

    def shape(line: bytes) -> tuple[int, int]:
        pieces = line.split()
        values = len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(pieces))))
        return len(pieces) - values, values

    shapes = list(map(shape, lines[:50]))
    words, d = statistics.mode(shapes) if shapes else (0, 0)
    return d if words == 1 and d >= 2 and shapes[0][1] >= d and lines[0].count(b"\t") < 2 else None
