"""A run of an index's rows that never changes: their codes, residuals and kept columns."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pa, require
from gpupca.base.memo import remembered
from gpupca.base.ranges import slices
from gpupca.compression.index import columns, files
from gpupca.compression.index.files import GROUP_ROWS, File
from gpupca.compression.index.ids import Lookup, as_ids
from gpupca.inputs import Kept

Value = TypeVar("Value")

CODES, RESIDUALS, COLUMNS = "codes", "residuals", "columns"
RECENT_FILTERS = 8


def new_name() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, eq=False)
class Part:
    """Its files are checked, and what is needed of them is worked out, when it is first used."""

    rows: int
    files: Mapping[str, File]
    name: str = field(default_factory=new_name)
    _groups: dict[object, Any] = field(default_factory=dict, init=False)
    _masks: list[tuple[Any, HostArray]] = field(default_factory=list, init=False)

    def with_columns(self, given: Kept | None) -> "Part":
        if given is None or not self.rows:
            return self
        schema = columns.storable(given.schema)
        tables = (
            pa.table(batch.columns, given.schema.names).cast(schema) for batch in given.read()
        )
        part = Part(self.rows, {**self.files, COLUMNS: files.of_tables(schema, tables)})
        if part.metadata.num_rows != self.rows:
            raise ValueError(
                f"there are {self.rows:,} rows, but columns has {part.metadata.num_rows:,}"
            )
        return part

    @cached_property
    def arrays(self) -> dict[str, HostArray]:
        return {name: file.array(self.rows) for name, file in self.files.items() if name != COLUMNS}

    @cached_property
    def metadata(self) -> Any:
        return self.files[COLUMNS].parquet().metadata

    @property
    def schema(self) -> Any:
        return self.metadata.schema.to_arrow_schema() if COLUMNS in self.files else None

    @cached_property
    def lookup(self) -> Lookup:
        name = columns.spelled(columns.ID, self.schema)
        ids = self.files[COLUMNS].parquet(self.metadata).read([name], use_threads=False)[name]
        return Lookup(as_ids(ids, f"the ids in the kept column {name!r}"))

    def group(self, number: int, names: tuple[str, ...], is_held: bool = False) -> Any:
        """A row group as a table. One that is held is decoded only once."""
        if (table := self._groups.get((number, names))) is None:
            file = self.files[COLUMNS].parquet(self.metadata)
            table = file.read_row_group(number, names, use_threads=False).select(names)
            if is_held:
                self._groups[number, names] = table
        return table

    def matching(self, where: Any) -> HostArray:
        """A mask of the rows for which an expression is true."""

        def evaluate() -> HostArray:
            parquet = require("pyarrow.dataset", "formats").ParquetFileFormat()
            fragment = parquet.make_fragment(pa.py_buffer(self.files[COLUMNS].data))
            try:
                [found] = fragment.to_table(columns={"found": where}, use_threads=False)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
                reason = " ".join(str(error).split("\n__")[0].split())
                raise ValueError(f"where does not suit the kept columns: {reason}") from None
            if found.type not in (pa.bool_(), pa.null()):
                raise ValueError(f"where must be true or false for each row, not {found.type}")
            return np.asarray(found.cast(pa.bool_()).fill_null(False).to_numpy())

        return recent(self._masks, where, evaluate)

    def prepared(self, key: object, build: Callable[[HostArray], Value]) -> Value:
        return remembered(self, key, lambda: build(self.arrays[CODES]))


def joined(
    parts: Sequence[Part], schema: Any, others: Mapping[str, Any], live: HostArray | None = None
) -> Part:
    """As one part of this schema, without the rows that are not `live`.

    `others` has, for all of the rows, columns that the parts lack.
    """
    blocks = (
        [array[span] if live is None else array[span][live[rows]] for array in part.arrays.values()]
        for part, span, rows in _groups_of(parts)
    )
    count, found = files.of_arrays(list(parts[0].arrays), blocks)
    if schema:
        found[COLUMNS] = files.of_tables(schema, tables_of(parts, schema, others, live))
    return Part(count, found)


def tables_of(
    parts: Sequence[Part], schema: Any, others: Mapping[str, Any], live: HostArray | None
) -> Iterator[Any]:
    """The columns of `joined`, a row group at a time."""
    for part, span, rows in _groups_of(parts):
        names = part.schema.names if part.schema else []
        if names := tuple(name for name in names if columns.spelled(name, schema)):
            table = part.group(span.start // GROUP_ROWS, names)
        table = columns.conformed(table if names else None, rows, schema, others)
        yield table if live is None else table.filter(live[rows])


def recent(seen: list[tuple[Any, Value]], where: Any, build: Callable[[], Value]) -> Value:
    """`build()`, kept for the last few expressions. Those have no hash."""
    for other, value in seen[:]:
        if other.equals(where):
            return value
    seen[:] = [(where, value := build()), *seen[: RECENT_FILTERS - 1]]
    return value


def _groups_of(parts: Sequence[Part]) -> Iterator[tuple[Part, slice, slice]]:
    """The span of each row group: in its part, and in all of them."""
    first = 0
    for part in parts:
        for span in slices(part.rows, GROUP_ROWS):
            yield part, span, slice(first + span.start, first + span.stop)
        first += part.rows
