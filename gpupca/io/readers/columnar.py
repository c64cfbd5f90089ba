"""Any file that gives Arrow batches of the columns asked for, as a shard."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpupca.base.dtypes import FLOAT32, FLOAT64, HostArray
from gpupca.base.extras import pa
from gpupca.inputs import Kept
from gpupca.io.paths import Location
from gpupca.io.readers import arrow_types, nested, totals
from gpupca.io.readers.cells import Kind, kind_of_column, with_index
from gpupca.io.readers.choice import Choice, Request
from gpupca.io.readers.shard import DECODED_VALUES, BadFile, Shard, check_array
from gpupca.io.readers.table import Table

SAMPLE_ROWS = 100
KEPT_ROWS = 8192


class Columnar(NamedTuple):
    schema: Any
    rows: int | None
    # As `Shard.parts`: of these columns, in batches of at most so many rows, and none empty.
    parts: Callable[[Sequence[str], int], Iterable[Iterator[Any]]]
    # The batches of the rows of some rising numbers, if that takes less than reading them all.
    picked: Callable[[Sequence[str], int, HostArray], Iterator[Any]] | None = None
    # As `parts`, for one column of vectors of some width, if those can be read more quickly.
    vectors: Callable[[Sequence[str], int, int], Iterable[Iterator[Any]]] | None = None
    labelled: set[int] | None = None  # as `Dialect.labelled`, if a pass reads all its text anyway

    def batches(self, names: Sequence[str], size: int) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.parts(names, size))

    def kept(self, names: Sequence[str]) -> Kept:
        def read() -> Iterator[Any]:
            return (batch.select(names) for batch in self.batches(names, KEPT_ROWS))

        return Kept(fields_of(self.schema, names), read)

    def of_rows(self, live: HostArray) -> "Columnar":
        """Without the rows that a mask, which may stop short of the end, leaves out."""
        live = np.r_[live, np.ones((self.rows or 0) - len(live), bool)]

        def part(names: Sequence[str], size: int) -> Iterator[Any]:
            rest = live
            for batch in self.batches(names, size):
                own, rest = np.split(rest, [len(batch)])
                if own.any():
                    yield arrow_types.taken(batch, np.flatnonzero(own))

        return Columnar(self.schema, int(live.sum()), lambda *given: [part(*given)])

    def with_nested(self, paths: dict[str, list[str]]) -> "Columnar":
        """With a column for each of these, as `nested.paths_in` gives them."""
        schema = self.schema
        for name, steps in paths.items():
            found = nested.of_column(pa.nulls(0, schema.field(steps[0]).type), steps)
            schema = schema.append(pa.field(name, found.type))

        def tops(names: Sequence[str]) -> list[str]:
            return list(dict.fromkeys(paths.get(name, [name])[0] for name in names))

        def flat(batches: Iterator[Any], names: Sequence[str]) -> Iterator[Any]:
            steps = [paths.get(name, [name]) for name in names]
            for batch in batches:
                yield pa.record_batch([nested.of_column(batch[s[0]], s) for s in steps], names)

        def parts(names: Sequence[str], size: int) -> Iterator[Iterator[Any]]:
            return (flat(part, names) for part in self.parts(tops(names), size))

        return Columnar(schema, self.rows, parts)


def shard(
    path: Location,
    file: Columnar,
    key: str | None,
    request: Request,
    kinds: Sequence[Kind] | None = None,
    head: Any = None,
    names: Sequence[str] | None = None,
) -> Shard:
    """The `kinds` and `names` of its columns are by default those of its schema. `head` is its
    first batch, if that has been read."""
    if kinds is None and (paths := nested.paths_in(request.named(key), file.schema.names)):
        try:
            file, head = file.with_nested(paths), None
        except LookupError as error:
            raise BadFile(f"in {path}, {error}") from None
    fields, types = file.schema.names, list(map(arrow_types.plain_type, file.schema.types))
    names = names or fields

    def fields_at(columns: Sequence[int]) -> list[str]:
        return [fields[j] for j in columns]

    def numbered(batches: Iterator[Any], wanted: Sequence[int]) -> Iterator[dict[int, Any]]:
        return ({j: arrow_types.plain(batch[fields[j]]) for j in wanted} for batch in batches)

    def first_rows(wanted: Sequence[int]) -> dict[int, Any]:
        batches = [head] if head else file.batches(fields_at(wanted), SAMPLE_ROWS)
        return next(numbered(split_batches(batches, SAMPLE_ROWS), wanted))

    def is_empty(j: int) -> bool:
        columns = (batch[0] for batch in file.batches([fields[j]], KEPT_ROWS))
        return not any(column.is_null(nan_is_null=True).false_count for column in columns)

    if len(set(fields)) < len(fields):
        twice = next(name for name in fields if fields.count(name) > 1)
        raise BadFile(f"{path} has more than one column named {twice[:60]!r}")
    if kinds is None:
        texts = [j for j, kind in enumerate(types) if arrow_types.is_text(kind)]
        kinds = _kinds(file.schema, types, first_rows(texts) if texts else {})
    choice = Choice.of(path, names, with_index(names, kinds), key, request)
    for j in choice.used:
        if kinds[j] in ("text", "opaque") and not arrow_types.is_text(types[j]):
            raise BadFile(f"column {names[j]!r} of {path} holds {types[j]}, not numbers")
    if not (choice.is_vector or choice.by_key):
        lenient = Table(replace(choice, unseen=()), request._replace(bad_as_nan=True, fills=False))
        sample = next(lenient.rows([first_rows(choice.used)], len(choice.used), FLOAT64))
        blank = np.compress(np.isnan(sample).all(axis=0), choice.used).tolist()
        empty = [j for j in blank if not arrow_types.is_text(types[j]) and is_empty(j)]
        choice = choice.of_features(sample, request.partitions, empty)
    table, wanted, d = (
        Table(choice, request),
        sorted({*choice.used, *choice.unseen}),
        len(choice.used),
    )
    if choice.is_vector:
        fixed = getattr(types[j := choice.used[0]], "list_size", 0)
        d = fixed if fixed > 1 else table.width(first_rows([j])[j])
    dtype = np.result_type(
        *map(arrow_types.dtype_of, {str(types[j]): types[j] for j in choice.used}.values())
    )
    dtype = FLOAT32 if choice.is_base64 else dtype
    size = max(1, DECODED_VALUES // check_array(path, (1, d), dtype)[1])

    def pick(numbers: HostArray) -> Iterator[HostArray]:
        assert file.picked is not None
        return table.rows(numbered(file.picked(fields_at(wanted), size, numbers), wanted), d, dtype)

    def labelled(labels: Sequence[int]) -> Iterator[tuple[HostArray, list[Any]]]:
        used = choice.used[-totals.CHECKED_COLUMNS :]
        few, own = Table(replace(choice, used=used, unseen=()), request), [*used, *labels]
        for columns in numbered(file.batches(fields_at(own), KEPT_ROWS), own):
            yield next(few.rows([columns], len(used), dtype)), [columns[j] for j in labels]

    def check_totals(is_anywhere: bool) -> None:
        texts = [j for j, kind in enumerate(kinds) if kind in ("text", "mark", "index") or not j]
        labels = [j for j in texts if arrow_types.is_text(types[j]) and j not in choice.used]
        totals.check(path, labelled(labels), is_anywhere)

    def is_due(rows: int) -> bool:
        is_small = request.is_last and rows * len(fields) <= totals.SMALL_VALUES
        return is_small if file.labelled is None else bool(file.labelled)

    def parts() -> Iterable[Iterator[HostArray]]:
        own, quicker = fields_at(wanted), choice.is_vector and file.vectors
        runs = quicker(own, size, d) if quicker else file.parts(own, size)
        found = (table.rows(numbered(run, wanted), d, dtype) for run in runs)
        return found if choice.is_vector else totals.watched(list(found), check_totals, is_due)

    kept = pa.schema(file.schema.field(j).with_name(names[j]) for j in choice.kept)
    taken = {*choice.used_names, *kept.names, *request.ignore}
    return Shard(
        file.rows,
        d,
        dtype,
        parts,
        None if choice.is_vector else choice.used_names,
        () if choice.by_key else tuple(name for name in names if name not in taken),
        kept=Kept(kept, file.kept(fields_at(choice.kept)).read) if choice.kept else None,
        pick=pick if file.picked else None,
        chosen=choice.described(),
    )


def fields_of(schema: Any, names: Sequence[str]) -> Any:
    return pa.schema([schema.field(name) for name in names])


def split_batches(batches: Iterable[Any], size: int) -> Iterator[Any]:
    return (batch.slice(at, size) for batch in batches for at in range(0, len(batch), size))


def _kinds(schema: Any, types: Sequence[Any], texts: dict[int, Any]) -> list[Kind]:
    index = (schema.pandas_metadata or {}).get("index_columns", [])

    def kind(j: int) -> Kind:
        if j in texts:
            return kind_of_column([(cell or "").strip() for cell in texts[j].to_pylist()])
        return arrow_types.kind_of(types[j])

    return ["index" if name in index else kind(j) for j, name in enumerate(schema.names)]
