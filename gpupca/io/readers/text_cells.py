"""The cells of a CSV file whose dialect is known, as Arrow columns of text."""

import csv
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupca.base.extras import arrow_csv, pa, pc
from gpupca.io.paths import Location, local
from gpupca.io.readers import text
from gpupca.io.readers.shard import BadFile

MOST_ARROW_COLUMNS = 4096  # its reader takes 10 kB for each
WIDE_CELLS = 1 << 21  # in a batch of more columns than that


class Dialect(NamedTuple):
    path: Location
    separator: str
    skip: int  # lines above the data
    width: int
    has_comments: bool  # whether a line that starts with "# " cannot be a row

    def is_no_row(self, line: str) -> bool:
        is_comment = self.has_comments and line.startswith("# ")
        return is_comment or not line.strip(f' \t"{self.separator}')

    def ragged(self, row: int, cells: int, line: str) -> BadFile:
        return BadFile(
            f"row {row:,} of {self.path} has {cells} cells, not {self.width}: {line[:40]!r}; cells "
            f"were parted at {self.separator!r}, which --delimiter (delimiter=) can change"
        )


def batches(dialect: Dialect) -> Iterator[dict[int, Any]]:
    empty = 0
    for columns in (_by_arrow if dialect.width <= MOST_ARROW_COLUMNS else _by_python)(dialect):
        blank = np.ones(len(columns[0]), bool)
        for column in itertools.takewhile(lambda _: blank.any(), columns):  # noqa: B023
            blank &= pc.binary_length(pc.ascii_trim_whitespace(column)).to_numpy() == 0
        empty += int(blank.sum())
        if dialect.has_comments and dialect.separator == " ":  # one may have as many words as a row
            blank |= pc.equal(columns[0], "#").to_numpy(zero_copy_only=False)
        yield dict(enumerate([c.filter(~blank) for c in columns] if blank.any() else columns))
    if empty:  # pandas writes a row of NaN so
        warnings.warn(
            f"{dialect.path}: {empty:,} row(s) of empty cells were passed over", stacklevel=2
        )


def _by_arrow(dialect: Dialect) -> Iterator[list[Any]]:
    path, ragged, names = dialect.path, [], [str(j) for j in range(dialect.width)]

    def on_uneven_row(row: Any) -> str:
        if dialect.is_no_row(row.text):
            return "skip"
        ragged.append(row)
        return "error"

    options = (
        arrow_csv.ReadOptions(
            use_threads=False,
            block_size=text.BLOCK_BYTES,
            skip_rows=dialect.skip,
            column_names=names,
        ),
        arrow_csv.ParseOptions(
            delimiter=dialect.separator, newlines_in_values=True, invalid_row_handler=on_uneven_row
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    try:
        with (
            pa.input_stream(str(local(path)), "gzip" if text.is_gzipped(path) else None) as source,
            arrow_csv.open_csv(source, *options) as reader,
        ):
            yield from (batch.columns for batch in reader)
    except pa.ArrowInvalid as error:
        if not ragged:
            raise text.too_long(path) if "straddl" in str(error) else error from None
        row = ragged[0]
        raise dialect.ragged(row.number - dialect.skip - 1, row.actual_columns, row.text) from None


def _by_python(dialect: Dialect) -> Iterator[list[Any]]:
    def rows(lines: Iterator[str]) -> Iterator[list[str]]:
        for at, row in enumerate(csv.reader(lines, delimiter=dialect.separator)):
            if len(row) == dialect.width:
                yield row
            elif not dialect.is_no_row(line := dialect.separator.join(row)):
                raise dialect.ragged(at, len(row), line)

    with (
        text.opened(dialect.path) as raw,
        io.TextIOWrapper(raw, "utf-8-sig", "replace", "") as file,
    ):
        found = rows(itertools.islice(file, dialect.skip, None))
        while block := list(itertools.islice(found, max(1, WIDE_CELLS // dialect.width))):
            flat = pa.array(itertools.chain.from_iterable(zip(*block, strict=True)), pa.string())
            yield [flat.slice(j * len(block), len(block)) for j in range(dialect.width)]
