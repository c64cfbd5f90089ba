"""Word vectors as text: a word and its values on each line, perhaps below a line of "n d".

A word may hold quotes and spaces, so nothing is quoted, and the values are counted from the right.
"""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from gpupca.base.extras import pa, pc
from gpupca.io.paths import Location
from gpupca.io.readers import columnar, delimited, header, text
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import EMPTY, BadFile, Shard

_NUMBER = re.compile(rb"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_ENDS_IN_A_VALUE = r"\S\s+[-+]?\d*\.\d+([eE][-+]?\d+)?$"


def read_any_text(path: Location, key: str | None, request: Request) -> Shard:
    """Word vectors if the first lines are, and else a table as a spreadsheet or NumPy saves it."""
    is_described = request.delimiter or request.decimal == "," or request.header_lines is not None
    lines = [] if is_described else next(text.blocks(path, request.encoding), [])
    n, d = _shape(lines, True)
    is_words = d and (n is not None or not header.may_name_columns([x.split()[-d:] for x in lines]))
    return (read if is_words else delimited.read)(path, key, request)


def read(path: Location, key: str | None, request: Request) -> Shard:
    skip = request.header_lines
    n, d = _shape(lines := next(text.blocks(path, request.encoding, skip or 0), []), skip is None)
    if not lines or n == 0:
        return EMPTY
    if not d:
        raise BadFile(
            f"{path} does not start with a word and then numbers, or with a line of 'n d'; say "
            "what it is with --format or --header-lines (format=, header_lines=)"
        )
    schema = pa.schema({"word": pa.string(), "vector": pa.list_(pa.float64())})

    def split(block: list[str], first: int) -> Any:
        rows = pc.ascii_rtrim_whitespace(pa.array(block, pa.string()))
        parts = pc.ascii_split_whitespace(rows, max_splits=d, reverse=True)
        words, values = pc.list_element(parts, 0), pc.list_slice(parts, 1)
        is_short = pc.less_equal(pc.list_value_length(parts), d)
        is_bad = pc.or_(is_short, pc.match_substring_regex(words, _ENDS_IN_A_VALUE))
        if (at := pc.index(is_bad, True).as_py()) >= 0 and not request.bad_as_nan:
            amount = "fewer" if is_short[at].as_py() else "more"
            raise BadFile(f"row {first + at:,} of {path} has {amount} than {d} values")
        values = pc.if_else(is_bad, None, values) if at >= 0 else values
        return pa.record_batch([words, values], schema.names)

    def batches(wanted: Sequence[str], size: int) -> Iterator[Any]:
        count = 0
        for at, block in enumerate(text.blocks(path, request.encoding, skip or 0)):
            rows = block[1:] if n and not at else block
            yield from columnar.split_batches([split(rows, count)], size)
            count += len(rows)
        if n not in (None, count):
            raise BadFile(
                f"{path} has {count:,} rows, but its first line says {n:,}; if it was cut on "
                "purpose, correct or delete that line"
            )

    file = columnar.Columnar(schema, None, lambda wanted, size: [batches(wanted, size)])
    return columnar.shard(path, file, key, request._replace(ignore=["word"]), ["text", "vector"])


def _shape(lines: list[str], may_count: bool) -> tuple[int | None, int]:
    """From a first line of "n d", or else from most lines. d is 0 if they are no word vectors."""
    rows = [line.encode().split() for line in lines[:50]] or [[]]  # at ASCII's spaces alone
    if may_count and re.fullmatch(rb"\d{1,18} \d{1,18}", b" ".join(rows[0])):
        n, d = map(int, rows[0])
        if (statistics.mode(map(len, rows[1:])) == d + 1 > 2) if rows[1:] else n == 0:
            return n, d
    values = [len(list(itertools.takewhile(_NUMBER.fullmatch, row[::-1]))) for row in rows]
    words, d = statistics.mode((len(row) - d, d) for row, d in zip(rows, values, strict=True))
    return None, d if words == 1 and values[0] >= d >= 2 and lines[0].count("\t") < 2 else 0
