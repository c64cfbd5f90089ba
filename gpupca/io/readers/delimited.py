"""CSV and TSV. Arrow reads the rows; a sample says where the numbers are.

A general sniffer looks for the separator that gives even rows, and so splits `0,5;0,25` at its
commas and reads a file with one ragged row as a single column. Here the right separator is the
one that gives the most numbers.
"""

import csv
import io
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpupca.base.dtypes import FLOAT64
from gpupca.base.extras import pa
from gpupca.inputs import Kept
from gpupca.io.paths import Location
from gpupca.io.readers import cells, header, quotes, text, text_cells
from gpupca.io.readers.choice import Choice, Request
from gpupca.io.readers.header import Record
from gpupca.io.readers.shard import EMPTY, BadFile, Shard, check_array
from gpupca.io.readers.table import Batches, Table
from gpupca.io.readers.text_cells import Dialect

HEADER_OPTION = "--header-lines (header_lines=)"
SAMPLE_CHARACTERS = 1 << 20
TOTALS = {b"total", b"totals", b"grand total", b"sum", b"average", b"mean"}


def read(path: Location, key: str | None, request: Request) -> Shard:
    lines = _sample(path, request.header_lines or 0)
    separator, records = _best_split(path, lines, request)
    numeric = [r for r in records if r.line >= (request.header_lines or 0) and _digits([r])]
    if key and not numeric:  # which may name base64
        numeric = [record for record in records if "opaque" in _kinds([record.cells])]
    if not numeric:
        if _is_only_a_heading(lines, records):
            return EMPTY
        raise BadFile(
            f"{path} has no numbers that can be read in its first {len(lines)} lines; say what "
            "it is with --delimiter or --format (delimiter=, format=)"
        )
    width = statistics.mode(len(record.cells) for record in numeric)
    whole = [record.cells for record in numeric if len(record.cells) == width]
    if request.header_lines is None:
        given, body = header.split_header(records, _kinds(whole[-max(1, len(whole) - 1) :]))
    else:
        given, body = header.split_at(records, request.header_lines, width)
    sample = [record.cells for record in body if len(record.cells) == width]
    if not sample:
        raise BadFile(f"{path} has no rows of numbers below its header; see {HEADER_OPTION}")
    kinds = cells.with_stuck_values(sample, _kinds(sample))
    kinds = cells.with_index(given, kinds) if given else kinds

    names = [name or f"column {j + 1}" for j, name in enumerate(given or [""] * width)]
    choice = Choice.of(path, names, kinds, key, request)
    mark = request.decimal or cells.decimal_mark(row[j] for row in sample for j in choice.used)
    table = Table(choice, request, mark)
    _, d = check_array(
        path, (1, table.width(pa.array(row[choice.used[0]] for row in sample))), FLOAT64
    )
    labels = (
        []
        if key or choice.is_vector
        else [j for j in range(width) if kinds[j] in ("text", "opaque")]
    )
    guard = quotes.Guard(path, separator, width, choice.used)
    guard.check_heading(lines[: body[0].line], {record.line for record in records})

    def batches() -> Batches:
        dialect = Dialect(path, separator, body[0].line, width, kinds[0] == "number")
        return _without_totals(path, guard.checked(text_cells.batches(dialect)), labels)

    def kept_rows() -> Iterator[Any]:
        """As text, since 007 may not be the number 7."""
        for batch in batches():
            columns = [batch[names.index(name)] for name in choice.kept]
            yield text.checked_utf8(path, pa.record_batch(columns, choice.kept))

    found = table.shard((None, d), FLOAT64, lambda: [batches()], header.values(body, choice.used))
    notes = found.notes
    is_guess = request.header_lines is None
    if is_guess and given and sum(map(cells.is_number, choice.used_names)) > 1:
        notes += (
            f"its first row of numbers was taken as names; if it is data, set {HEADER_OPTION} to 0",
        )
    if is_guess and not given and width > 2 and sample[0][-3:] == list(map(str, range(d)[-3:])):
        notes += (
            f"its first row counts up as pandas' names do, but was taken as data; "
            f"see {HEADER_OPTION}",
        )
    kept = Kept(pa.schema([(name, pa.string()) for name in choice.kept]), kept_rows)
    return replace(
        found, names=found.names if given else None, notes=notes, kept=kept if choice.kept else None
    )


def _sample(path: Location, header_lines: int) -> list[str]:
    """The lines of the first rows. A quoted cell may span many, as NumPy's printed vectors do."""
    lines: list[str] = []
    rows, size, marks = -header_lines, 0, 0
    with text.opened(path) as raw, io.TextIOWrapper(raw, "utf-8-sig", "replace") as file:
        while size < 2 * text.BLOCK_BYTES and (line := file.readline(text.BLOCK_BYTES)):
            text.check_plain(path, "\0" in line, len(line))
            lines.append(line)
            size, marks = size + len(line), marks + line.count('"')
            if marks % 2 == 0:
                rows += 1
                if rows >= text.SAMPLE_ROWS or (rows >= 8 and size >= SAMPLE_CHARACTERS):
                    break
    return lines


def _is_only_a_heading(lines: list[str], records: list[Record]) -> bool:
    """Whether a file is an empty shard, and not one whose rows were not understood."""
    if not records:
        return not "".join(lines).strip(' \t\n",;|')
    *titles, last = (record.cells for record in records)
    names_only = all(cells.kind_of(cell) == "text" for cell in last if cell)
    return names_only and len(titles) < 4 and all(len(title) < len(last) for title in titles)


def _best_split(path: Location, lines: list[str], request: Request) -> tuple[str, list[Record]]:
    def quality(split: tuple[str, list[Record]]) -> tuple[int, int]:
        return _digits(split[1]), sum(len(record.cells) for record in split[1])

    is_ruled_out = request.decimal == "," and not any('"' in line for line in lines)
    marks = request.delimiter or ",;\t|"[is_ruled_out:]
    best = max(((mark, _records(lines, mark)) for mark in marks), key=quality)
    if not (_digits(best[1]) or request.delimiter):  # spaces come last, since text is full of them
        best = (" ", spaced) if _digits(spaced := _records(lines, " ")) else best
    limit = csv.field_size_limit()
    if (
        not (best[1] and _records(lines, ","))
        and not _digits(best[1])
        and sum(map(len, lines)) > limit
    ):
        raise BadFile(
            f"{path} has a cell of over {limit:,} characters in its first rows, which is the limit"
        )
    return best


def _records(lines: list[str], separator: str) -> list[Record]:
    reader, records, start = csv.reader(lines, delimiter=separator), [], 0
    try:
        for row in reader:
            if any(row := [cell.strip() for cell in row]):
                records.append(Record(start, row))
            start = reader.line_num
    except csv.Error:  # a cell beyond the module's limit, as a wrong separator makes of wide rows
        return []
    return records


def _digits(records: list[Record]) -> int:
    """How many digits lie in cells that are numbers or vectors."""
    found = "".join(
        cell
        for record in records
        for cell in record.cells
        if cells.is_number(cell) or cells.VECTOR.fullmatch(cell)
    )
    return sum(map(found.count, "0123456789"))


def _kinds(rows: list[list[str]]) -> list[cells.Kind]:
    return [cells.kind_of_column(column) for column in zip(*rows, strict=True)]


def _without_totals(path: Location, batches: Batches, labels: list[int]) -> Batches:
    """Refuse a spreadsheet's last row of totals, which would pass for one huge outlier."""
    count, last = 0, set()
    for batch in batches:
        yield batch
        if len(batch[0]):
            count += len(batch[0])
            last = {batch[j][-1].as_buffer().to_pybytes().strip(b" :") for j in labels}
    if b"All" in last or TOTALS & set(map(bytes.lower, last)):  # the first is pandas' margins
        raise BadFile(
            f"row {count - 1:,} of {path} is labelled as a total; delete it, or if it is data, "
            "name the columns with --key a,b,…"
        )
