"""Any file that gives Arrow batches of the columns asked for, as a shard."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca.dtypes import Array
from gpupca.extras import require
from gpupca.io.readers import arrow_types
from gpupca.io.readers.cells import Kind, kind_of_column, with_index
from gpupca.io.readers.choice import Choice, Request
from gpupca.io.readers.shard import DECODED_VALUES, BadFile, Kept, Shard, check_array
from gpupca.io.readers.table import Batches, Table

SAMPLE_ROWS = 100
KEPT_ROWS = 8192


class Columnar(NamedTuple):
    schema: Any
    rows: int | None
    # Of these columns, in batches of at most so many rows, and none empty.
    batches: Callable[[Sequence[str], int], Iterator[Any]]
    # The same, of the rows of some rising numbers, if that takes less than reading them all.
    picked: Callable[[Sequence[str], int, Array], Iterator[Any]] | None = None

    def kept(self, names: Sequence[str]) -> Kept:
        def read() -> Iterator[Any]:
            return (batch.select(names) for batch in self.batches(names, KEPT_ROWS))

        return Kept(fields_of(self.schema, names), read)


def shard(
    path: Path,
    file: Columnar,
    key: str | None,
    request: Request,
    kinds: Sequence[Kind] | None = None,
) -> Shard:
    """The `kinds` of its columns are by default those of their types."""
    names, types = file.schema.names, list(map(arrow_types.plain_type, file.schema.types))

    def numbered(batches: Iterator[Any], wanted: Sequence[int]) -> Iterator[dict[int, Any]]:
        return ({j: arrow_types.plain(batch.column(names[j])) for j in wanted} for batch in batches)

    def read(wanted: Sequence[int], size: int) -> Iterator[dict[int, Any]]:
        return numbered(file.batches([names[j] for j in wanted], size), wanted)

    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise BadFile(f"{path} has more than one column named {twice[:60]!r}")
    if kinds is None:
        texts = [j for j, kind in enumerate(types) if arrow_types.is_text(kind)]
        kinds = _kinds(file.schema, types, next(read(texts, SAMPLE_ROWS)) if texts else {})
    choice = Choice.of(path, names, with_index(names, kinds), key, request)
    for j in choice.used:
        if kinds[j] in ("text", "opaque") and not arrow_types.is_text(types[j]):
            raise BadFile(f"column {names[j]!r} of {path} holds {types[j]}, not numbers")
    table, wanted = Table(choice, request.bad_as_nan), sorted({*choice.used, *choice.unseen})
    first = next(read(wanted, SAMPLE_ROWS))
    dtype = np.result_type(*{arrow_types.dtype_of(types[j]) for j in choice.used})
    _, d = check_array(path, (1, table.width(first[choice.used[0]])), dtype)
    size = max(1, DECODED_VALUES // d)
    sample = None if choice.is_vector else next(Table(choice, True).rows([first], d, dtype))

    def pick(numbers: Array) -> Iterator[Array]:
        assert file.picked is not None
        batches: Batches = numbered(file.picked([names[j] for j in wanted], size, numbers), wanted)
        return table.rows(batches, d, dtype)

    found = table.shard((file.rows, d), dtype, lambda: read(wanted, size), sample)
    kept = file.kept(choice.kept) if choice.kept else None
    return replace(found, kept=kept, pick=pick if file.picked else None)


def fields_of(schema: Any, names: Sequence[str]) -> Any:
    return require("pyarrow", "formats").schema([schema.field(name) for name in names])


def cut(batches: Iterable[Any], size: int) -> Iterator[Any]:
    return (batch.slice(at, size) for batch in batches for at in range(0, len(batch), size))


def _kinds(schema: Any, types: Sequence[Any], texts: dict[int, Any]) -> list[Kind]:
    index = (schema.pandas_metadata or {}).get("index_columns", [])

    def kind(j: int) -> Kind:
        if j in texts:
            return kind_of_column([(cell or "").strip() for cell in texts[j].to_pylist()])
        return arrow_types.kind_of(types[j])

    return ["index" if name in index else kind(j) for j, name in enumerate(schema.names)]
