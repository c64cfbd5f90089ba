"""What an index knows of its rows besides their codes: ids, kept columns, and which are left."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pa, pc
from gpupca.compression.index.ids import Ids
from gpupca.inputs import Kept
from gpupca.io import kept
from gpupca.io.readers.arrow_types import taken
from gpupca.io.readers.shard import listed

ID = "id"  # the kept column of this name, in any letter case, holds the ids


@dataclass(frozen=True, eq=False)
class Catalogue:
    """It never changes. A row keeps its number, even once it is removed, until `compacted`."""

    live: HostArray  # bool, for each row
    ids: Ids | None = None  # if None, a row's id is its number
    stores: tuple[kept.ColumnFile, ...] = ()  # none, or all the rows' columns, with their ids
    lineage: object = field(default_factory=object)  # shared by those that only add and remove

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.live))

    @property
    def schema(self) -> Any:
        return self.stores[0].schema if self.stores else None

    def with_stored_ids(self) -> "Catalogue":
        """A column that has gaps, or is not of whole numbers or text, gives none."""
        if (name := id_column(self.schema)) is None:
            return self
        return replace(self, ids=ids_in(self.stores, name))

    def ids_at(self, rows: HostArray) -> HostArray:
        return rows if self.ids is None else np.asarray(self.ids.values[rows])

    def holding(self, given: Any, name: str = "ids") -> HostArray:
        """A mask of the live rows that have these ids."""
        own, wanted = self._own_ids(), given if isinstance(given, Ids) else Ids.of(given, name)
        own.check_kind(wanted, name)
        return np.asarray(own.among(wanted) & self.live)

    def where(self, conditions: Sequence[tuple[str, str]]) -> HostArray:
        """A mask of the live rows in which each named column has one of the values given for it."""
        mask = self.live.copy()
        names = self.schema.names if self.stores else []
        spelled = {name.casefold(): name for name in names} | {name: name for name in names}
        wanted: dict[str, list[str]] = {}
        for name, text in conditions:
            if (own := spelled.get(name, spelled.get(name.casefold()))) is None:
                raise ValueError(
                    f"there is no kept column {name!r}, only {listed(names) or 'codes'}"
                )
            wanted.setdefault(own, []).append(text)
        for name, texts in wanted.items():
            kind = self.schema.field(name).type
            kind = kind.value_type if pa.types.is_dictionary(kind) else kind
            kind = pa.large_string() if pa.types.is_string_view(kind) else kind
            try:
                values = pa.array(texts).cast(kind)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise ValueError(f"column {name!r} holds {kind}, so not {listed(texts)}") from None
            batches = (batch for store in self.stores for batch in store.batches([name]))
            found = (pc.is_in(batch[name].cast(kind), values) for batch in batches)
            mask &= pa.chunked_array(found, pa.bool_()).to_numpy()
        return mask

    def without(self, mask: HostArray) -> "Catalogue":
        return replace(self, live=self.live & ~mask)

    def added(self, n: int, ids: Ids | None, columns: Any) -> "Catalogue":
        """With n more rows. Those that had the same ids are removed."""
        if ids is None and self.ids is not None and n:
            raise ValueError("this index has ids of its own, so give one for each new row")
        if ids is not None and len(ids.keys) != n:
            raise ValueError(f"there are {n:,} rows, but {len(ids.keys):,} ids")
        if not n:
            return self
        old = self if ids is None else self._with_own_ids()
        store = old.store_for(n, ids, columns)
        return old.extended(n, ids, store)

    def extended(self, n: int, ids: Ids | None, store: kept.ColumnFile | None) -> "Catalogue":
        live, all_ids = self.live, None
        if ids is not None:
            ids.check_distinct()
            live, all_ids = live & ~self.holding(ids), self._own_ids().plus(ids)
        stores = (*self.stores, store) if store else self.stores
        return Catalogue(np.r_[live, np.ones(n, bool)], all_ids, stores, self.lineage)

    def compacted(self) -> "Catalogue":
        """Without the removed rows. Ids that were the rows' numbers become ids of their own."""
        old = self._with_own_ids()
        stores = (kept.ColumnFile.of(old.table(np.flatnonzero(old.live))),) if old.stores else ()
        return Catalogue(np.ones(old.count, bool), Ids.of(old.ids_at(old.live)), stores)

    def table(self, rows: HostArray) -> Any:
        if self.stores:
            return kept.of_rows(self.stores, rows)
        return pa.table({ID: _as_arrow(self.ids_at(rows))})

    def columns_from(self, first: int, *, only_live: bool = False) -> Kept | None:
        """Of the rows from the start of some addition, if there are any to store."""
        if not self.stores:
            table = None if self.ids is None else self.table(np.arange(len(self.live)))[first:]
            return None if table is None else Kept(table.schema, lambda: iter([table]))

        def read() -> Iterator[Any]:
            row = 0
            for store in self.stores:
                if row < first:
                    row += store.rows
                    continue
                for batch in store.batches():
                    live, row = self.live[row : row + len(batch)], row + len(batch)
                    yield taken(batch, np.flatnonzero(live)) if only_live else batch

        return Kept(self.schema, read)

    def _own_ids(self) -> Ids:
        return self.ids or Ids.of(np.arange(len(self.live)))

    def _with_own_ids(self) -> "Catalogue":
        if self.ids is not None:
            return self
        if id_column(self.schema):
            raise ValueError(
                f"this index's kept column {ID!r} has gaps, or is of a type that ids are not"
            )
        rows, stores = np.arange(len(self.live)), self.stores
        if stores:
            stores = (kept.ColumnFile.of(self.table(rows).add_column(0, ID, [rows])),)
        return Catalogue(self.live, Ids.of(rows), stores)

    def store_for(self, n: int, ids: Ids | None, columns: Any) -> kept.ColumnFile | None:
        """Columns that are not given are null."""
        if columns is None and not self.stores:
            return None
        table = pa.table({} if columns is None else columns)
        given, id_name = (
            dict(zip(table.column_names, table.columns, strict=True)),
            id_column(self.schema),
        )
        if given and len(table) != n:
            raise ValueError(f"there are {n:,} rows, but columns has {len(table):,}")
        if id_column(table.schema):
            raise ValueError(f"pass the column {ID!r} as ids, not among the columns")
        if ids is not None:
            given = {id_name or ID: _as_arrow(ids.values)} | given
        if not len(self.live) and not self.stores:
            return kept.ColumnFile.of(pa.table(given)) if given else None
        if unknown := [name for name in given if not self.stores or name not in self.schema.names]:
            if not table.column_names:
                return None
            raise ValueError(f"this index has no kept column {unknown[-1]!r}")
        arrays = [
            kept.converted(given[own.name], own) if own.name in given else pa.nulls(n, own.type)
            for own in self.schema
        ]
        return kept.ColumnFile.of(pa.table(arrays, self.schema.names))


def id_column(schema: Any) -> str | None:
    names: list[str] = schema.names if schema else []
    return ID if ID in names else next((name for name in names if name.casefold() == ID), None)


def ids_in(stores: Sequence[kept.ColumnFile], name: str) -> Ids | None:
    parts = [batch[name] for store in stores for batch in store.batches([name])]
    column = pa.chunked_array(parts, stores[0].schema.field(name).type)
    try:
        return None if column.null_count else Ids.of(column.to_numpy())
    except ValueError:
        return None


def _as_arrow(values: HostArray) -> Any:
    if values.dtype != object:
        return pa.array(values)
    return pa.array(
        values,
        pa.uint64() if values[:1].size and not isinstance(values[0], str) else pa.large_string(),
    )
