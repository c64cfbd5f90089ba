"""CSV and TSV. Arrow reads the rows; a sample says where the numbers are.

A general sniffer looks for the separator that gives even rows, and so splits `0,5;0,25` at its
commas and reads a file with one ragged row as a single column. Here the right separator is the
one that gives the most numbers.
"""

import csv
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from gpupca.base.extras import pa
from gpupca.io.paths import Location
from gpupca.io.readers import cells, columnar, header, text, text_cells
from gpupca.io.readers.choice import Request
from gpupca.io.readers.header import Record
from gpupca.io.readers.shard import EMPTY, BadFile, Shard

SAMPLE_CHARACTERS = 1 << 20
_PADDED = re.compile(r'(?= |.*  |.* $)[^"]*')
_NO_DIGITS = str.maketrans("", "", "0123456789")


def read(path: Location, key: str | None, request: Request) -> Shard:
    lines = _sample(path, request)
    separator, records = _best_split(lines, request)
    below = [r.cells for r in records if r.lines.start >= (request.header_lines or 0)]
    numeric = [row for row in below if any(map(_digits, row))]
    if key and not numeric:  # which may name base64
        numeric = [row for row in below if "opaque" in _kinds([row])]
    if not numeric:
        *titles, last = [r.cells for r in records] or [[]]
        is_named = last[1:] and all(cells.kind_of(cell) == "text" for cell in last if cell)
        if not "".join(lines).strip(' \t\n",;|') or (
            is_named and all(len(t) < len(last) for t in titles)
        ):
            return EMPTY
        raise BadFile(
            f"{path} has no numbers that can be read in its first {len(lines)} lines, or has a "
            f"cell of over {csv.field_size_limit():,} characters there; say what it is with "
            "--delimiter or --format (delimiter=, format=)"
        )
    width = statistics.mode(map(len, numeric))
    whole = [row for row in numeric if len(row) == width]
    given, skip = header.find(path, records, _kinds(whole[1:] or whole), request.header_lines)
    sample = [r.cells for r in records if r.lines.start >= skip and len(r.cells) == width]
    if not sample:
        raise BadFile(f"{path} has no rows of numbers below its header; see {header.OPTION}")
    kinds = cells.with_index(given, _kinds(sample)) if given else _kinds(sample)
    numbers = [[row[j] for row in sample] for j, kind in enumerate(kinds) if kind == "number"]
    request = request._replace(decimal=request.decimal or cells.decimal_mark(chain(*numbers)))
    for column in () if request.decimal else numbers:
        # Semicolons go with decimal commas; and 513 beside 1.234 would else have decimals too.
        either = next(filter(cells.EITHER.fullmatch, column), None)
        if either and (separator == ";" or any(map(cells.HUNDREDS.fullmatch, column))):
            raise BadFile(
                f"{either!r} in {path} may be a fraction or thousands; {cells.SAY_THE_MARK}"
            )
    is_padded = separator == " " and any(map(_PADDED.fullmatch, lines[skip:]))
    dialect = text_cells.Dialect(path, request, separator, is_padded, skip, kinds, given, set())
    for record in records:
        if record.lines.start < skip and any(map(dialect.holds_rows, record.cells)):
            raise dialect.stray_quote("the heading")

    def parts(wanted: Sequence[str], size: int) -> list[Iterator[Any]]:
        return [columnar.split_batches(dialect.batches(), size)]

    # All are text, since a kept 007 may not be the number 7. Names may repeat, so fields have none.
    head = pa.record_batch(list(map(pa.array, zip(*sample, strict=True))), dialect.fields)
    names = [name or f"column {j + 1}" for j, name in enumerate(given or [""] * width)]
    file = columnar.Columnar(head.schema, None, parts, labelled=dialect.labelled)
    found = columnar.shard(path, file, key, request, kinds, head, names)
    return found if given else replace(found, names=None)


def _sample(path: Location, request: Request) -> list[str]:
    """The lines of the first rows. A quoted cell may span many, as NumPy's printed vectors do."""
    lines: list[str] = []
    rows, size, marks = -(request.header_lines or 0), 0, 0
    for line in text.lines(path, request.encoding):
        lines.append(line)
        size, marks = size + len(line), marks + line.count('"')
        rows += marks % 2 == 0
        is_enough = rows >= text.SAMPLE_ROWS or (rows > header.MANY and size >= SAMPLE_CHARACTERS)
        if (is_enough and marks % 2 == 0) or size >= 2 * text.BLOCK_BYTES:
            break
    return lines


def _best_split(lines: list[str], request: Request) -> tuple[str, list[Record]]:
    def split(separator: str) -> tuple[int, int, str, list[Record]]:
        own = [f"{line.strip()}\n" for line in lines] if separator == " " else lines
        reader = csv.reader(own, delimiter=separator, skipinitialspace=separator == " ")
        records, start = [], 0
        try:
            for row in reader:
                if any(row := [cell.strip() for cell in row]) and (row[0], separator) != ("#", " "):
                    records.append(Record(range(start, reader.line_num), row))
                start = reader.line_num
        except csv.Error:  # a cell beyond its limit, as a wrong separator makes of wide rows
            records = []
        found = [cell for record in records for cell in record.cells]
        return sum(map(_digits, found)), len(found), separator, records

    is_ruled_out = request.decimal == "," and not any('"' in line for line in lines)
    best = max(map(split, request.delimiter or ",;\t|"[is_ruled_out:]), key=lambda s: s[:2])
    if not (best[0] or request.delimiter):  # spaces come last, since text is full of them
        best = max(best, split(" "), key=lambda s: s[0])
    return best[2:]


def _digits(cell: str) -> int:
    """If it is a number or a vector."""
    is_read = cells.is_number(cell) or cells.VECTOR.fullmatch(cell)
    return len(cell) - len(cell.translate(_NO_DIGITS)) if is_read else 0


def _kinds(rows: list[list[str]]) -> list[cells.Kind]:
    return [cells.kind_of_column(column) for column in zip(*rows, strict=True)]
