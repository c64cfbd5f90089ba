"""A CSV file written a table at a time, which a spreadsheet can open safely."""

from collections.abc import Iterable
from typing import Any, BinaryIO

from gpupca.base.extras import arrow_csv, pa, pc
from gpupca.io.readers.arrow_types import is_number

_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_SIGNED_NUMBER = r"^[-+][\d.]+([eE][-+]?\d+)?$"


def write_tables(
    file: BinaryIO, schema: Any, tables: Iterable[Any], kind: str | None = None
) -> int:
    names, rows = _as_text(pa.array(schema.names)).to_pylist(), 0

    def plain(table: Any) -> Any:
        return pa.table(list(map(_plain, table.columns, schema.names)), names)

    with arrow_csv.CSVWriter(file, plain(schema.empty_table()).schema) as writer:
        for table in tables:
            writer.write(plain(table))
            rows += len(table)
    return rows


def _plain(column: Any, name: str) -> Any:
    if is_number(column.type):
        return column.cast(pa.float32()) if column.type == pa.float16() else column
    try:
        return _as_text(column.cast(pa.large_string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise ValueError(
            f"CSV cannot hold column {name!r}, of {column.type}; write Parquet"
        ) from None


def _as_text(text: Any) -> Any:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = pc.and_not(
        *(pc.match_substring_regex(text, p) for p in (_FORMULA, _SIGNED_NUMBER))
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
