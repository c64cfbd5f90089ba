"""The cells of a CSV file whose dialect is known, as Arrow batches of text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupca.base.extras import arrow_csv, pa, pc
from gpupca.io.paths import Location, local
from gpupca.io.readers import cells, text, totals
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import BadFile

MOST_ARROW_COLUMNS = 4096  # its reader takes 10 kB for each
WIDE_CELLS = 1 << 21  # in a batch of more columns than that


class Dialect(NamedTuple):
    path: Location
    request: Request
    separator: str
    is_padded: bool  # with runs of spaces, which Arrow would take for empty cells
    skip: int  # lines above the data
    kinds: list[cells.Kind]
    names: list[str]  # none without a header
    labelled: set[int]  # the columns in which a pass has met a label like that of a total

    @property
    def fields(self) -> list[str]:
        return list(map(str, range(len(self.kinds))))

    def batches(self) -> Iterator[Any]:
        """A row of empty cells is a row, as pandas writes one of NaN. Only after all the data is
        it what a spreadsheet leaves."""
        texts = [j for j, kind in enumerate(self.kinds) if kind not in ("number", "vector")]
        count, last, labels = 0, 0, {}
        may_add_up = "vector" not in self.kinds and "number" in self.kinds
        held: list[Any] = []
        for batch in self._rows():
            self._check_no_header(batch, count)
            for j in texts:
                spans_lines = pc.match_substring_regex(batch[j], r"[\r\n]")
                for row in pc.indices_nonzero(spans_lines).to_pylist():
                    if self.holds_rows(batch[j][row].as_py()):
                        raise self.stray_quote(f"row {count + row:,}")
                if may_add_up and totals.are_labelled(batch[j]).any():
                    self.labelled.add(j)
            if end := _filled_length(batch):
                yield from (*held, batch[:end])
                held, last = [], count + end - 1
                labels = {j: batch[j][:end] for j in (0, -1, *texts)}
            held.append(batch[end:])
            count += len(batch)
        for j, column in labels.items() if may_add_up else ():
            if totals.check_last(self.path, last, column):
                self.labelled.add(j)
        if any(held) and not (self.request.is_last or self.request.bad_as_nan):
            raise BadFile(
                f"{self.path} ends in rows of empty cells, which may count among the rows; delete "
                "them, or pass --skip-bad-rows (skip_bad_rows=)"
            )

    def holds_rows(self, cell: str) -> bool:
        """A stray quote mark opens a cell that swallows rows, up to the next such mark."""
        lines = re.split(r"\r\n?|\n", cell)
        if len(lines) == 1 or cell.count(self.separator) < len(self.kinds) - 1:
            return False
        wanted = Counter(kind for kind in self.kinds if kind in ("number", "vector"))
        pieces = (piece.strip(' "') for line in lines for piece in line.split(self.separator))
        values = sum(cells.kind_of(piece) in wanted for piece in pieces)
        return values >= wanted.total() * max(1, len(lines) / 3) > 0

    def stray_quote(self, where: str) -> BadFile:
        return BadFile(
            f"{where} of {self.path} has a quote mark that opens a cell over the rows below it; "
            'remove the mark, or write it as """"'
        )

    def _rows(self) -> Iterator[Any]:
        by_csv = self._by_arrow if len(self.kinds) <= MOST_ARROW_COLUMNS else self._by_python
        for batch in self._by_spaces() if self.is_padded else by_csv():
            if self.kinds[0] == "number" and pc.starts_with(batch[0], "#").true_count:
                batch = batch.filter(pc.invert(pc.match_substring_regex(batch[0], "^#( |$)")))
            yield batch

    def _check_no_header(self, batch: Any, first: int) -> None:
        """Files that were joined repeat it, and one of numbers would pass for a row."""
        if len(self.names) > 1 and cells.is_number(self.names[-1]):
            for at in pc.indices_nonzero(pc.equal(batch[-1], self.names[-1])).to_pylist():
                if [column[at].as_py().strip() for column in batch.itercolumns()] == self.names:
                    raise BadFile(
                        f"row {first + at:,} of {self.path} repeats its header; delete it"
                    )

    def _check_no_row(self, row: int, count: int, line: str) -> None:
        """Of a line with another number of cells."""
        is_comment = self.kinds[0] == "number" and line.startswith("# ")
        if not is_comment and line.strip(f' \t"{self.separator}'):
            raise BadFile(
                f"row {row:,} of {self.path} has {count} cells, not {len(self.kinds)}: "
                f"{line[:40]!r}; cells were parted at {self.separator!r}, which --delimiter "
                "(delimiter=) can change"
            )

    def _by_arrow(self) -> Iterator[Any]:
        path, encoding, faults = self.path, self.request.encoding, []

        def on_uneven_row(row: Any) -> str:
            try:
                self._check_no_row(row.number - self.skip - 1, row.actual_columns, row.text)
            except BadFile as fault:
                faults.append(fault)
            return "error" if faults else "skip"

        reading = {"skip_rows": self.skip, "column_names": self.fields, "encoding": encoding}
        options = (
            arrow_csv.ReadOptions(use_threads=False, block_size=text.BLOCK_BYTES, **reading),
            arrow_csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_uneven_row
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(self.fields, pa.string()), check_utf8=False
            ),
        )
        name = str(local(path))
        with (
            text.decoding(path, encoding),
            pa.input_stream(name, "gzip" if text.is_gzipped(path) else None) as source,
        ):
            try:
                with arrow_csv.open_csv(source, *options) as batches:
                    yield from map(_validated, batches)
            except pa.ArrowInvalid as error:
                if "Invalid UTF8" in str(error):
                    raise UnicodeError from None
                other = text.too_long(path) if "straddl" in str(error) else error
                raise faults[0] if faults else other from None

    def _by_spaces(self) -> Iterator[Any]:
        width, first = len(self.kinds), 0
        for block in text.blocks(self.path, self.request.encoding, self.skip):
            rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(pa.array(block)))
            lengths = pc.list_value_length(rows).to_numpy()
            for at in np.flatnonzero(lengths != width).tolist():
                self._check_no_row(first + at, lengths[at], block[at])
            rows, first = rows.filter(lengths == width), first + len(block)
            yield pa.record_batch([pc.list_element(rows, j) for j in range(width)], self.fields)

    def _by_python(self) -> Iterator[Any]:
        def rows() -> Iterator[list[str]]:
            lines = text.lines(self.path, self.request.encoding, self.skip)
            for at, row in enumerate(filter(None, csv.reader(lines, delimiter=self.separator))):
                if len(row) == width:
                    yield row
                else:
                    self._check_no_row(at, len(row), self.separator.join(row))

        width, found = len(self.kinds), rows()
        while block := list(itertools.islice(found, max(1, WIDE_CELLS // width))):
            flat = pa.array(itertools.chain.from_iterable(zip(*block, strict=True)), pa.string())
            columns = [flat.slice(j * len(block), len(block)) for j in range(width)]
            yield pa.record_batch(columns, self.fields)


def _validated(batch: Any) -> Any:
    """Arrow's own check goes cell by cell, which columns of ASCII can do without."""
    for column in batch.itercolumns():
        if np.frombuffer(column.buffers()[2] or b"", np.uint8).max(initial=0) > 127:
            column.validate(full=True)
    return batch


def _filled_length(batch: Any) -> int:
    """Up to the last row that has something in a cell."""
    end = 0
    for column in batch.itercolumns():
        lengths = pc.binary_length(pc.ascii_trim_whitespace(column[end:])).to_numpy()
        if (end := end + int(np.flatnonzero(lengths).max(initial=-1)) + 1) == len(batch):
            break
    return end
