"""Columns that travel with their rows, such as ids, as Arrow tables. They are never features."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import require
from gpupca.io.readers import parquet
from gpupca.io.readers.columnar import KEPT_ROWS
from gpupca.io.readers.shard import BadFile, Kept, pick


@dataclass(frozen=True)
class Stored:
    """Columns in a Parquet file of their own."""

    path: Path
    schema: Any
    rows: int
    whole: Kept

    @classmethod
    def open(cls, path: Path, names: Sequence[str] | None) -> "Stored":
        """All of its columns, unless `names` picks some."""
        try:
            file = parquet.columns_of(path)
        except ValueError as error:
            raise BadFile(f"{path} is truncated or damaged: {error}") from None
        held = file.schema.names
        kept = file.kept([pick(path, held, name, "column") for name in names or held])
        return cls(path, kept.schema, file.rows or 0, kept)

    def take(self, rows: HostArray) -> Any:
        """Rows that are in order, each once."""
        parts = parquet.picked(self.path, self.schema.names, KEPT_ROWS, rows)
        return require("pyarrow", "formats").Table.from_batches(parts, self.schema)


def check_alike(schemas: Sequence[tuple[Path, Any]]) -> None:
    def described(schema: Any) -> str:
        return ", ".join(f"{field.name} as {field.type}" for field in schema or ()) or "none"

    for path, schema in schemas[1:]:
        if described(schema) != described(schemas[0][1]):
            raise ValueError(
                f"the kept columns differ: {schemas[0][0]} has {described(schemas[0][1])}, but "
                f"{path} has {described(schema)}"
            )


def check_names(schema: Any, taken: Sequence[str]) -> None:
    for name in schema.names:
        if name in taken:
            raise ValueError(f"the output has its own column {name!r}, so that one cannot be kept")


def in_step(kept: Kept) -> Callable[[int], Any]:
    """A function that gives the next so many rows."""
    pa, batches = require("pyarrow", "formats"), kept.read()
    waiting = kept.schema.empty_table()

    def take(count: int) -> Any:
        nonlocal waiting
        while len(waiting) < count:
            if (batch := next(batches, None)) is None:
                raise ValueError("the kept columns have fewer rows than the vectors")
            more = pa.Table.from_arrays(batch.columns, schema=kept.schema)
            waiting = pa.concat_tables([waiting, more])
        taken, waiting = waiting.slice(0, count), waiting.slice(count)
        return taken

    return take


def of_rows(stores: Sequence[Stored], rows: HostArray) -> Any:
    """The columns of any rows, numbered through all of `stores`."""
    wanted, places = np.unique(rows, return_inverse=True)

    def parts() -> Iterator[Any]:
        first = 0
        for store in stores:
            own = wanted[(wanted >= first) & (wanted < first + store.rows)] - first
            yield store.take(own)
            first += store.rows

    joined = require("pyarrow", "formats").concat_tables(parts(), promote_options="default")
    return parquet.taken(joined, places)
