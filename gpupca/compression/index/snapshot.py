"""One version of an index. It never changes, so a reader needs no lock."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.extras import pa, pc
from gpupca.base.ranges import first_true, slices
from gpupca.compression import rerank
from gpupca.compression.codec import Codec, decoding_of, device_of, layout_of, originals_for
from gpupca.compression.index import columns
from gpupca.compression.index.columns import ID, spelled
from gpupca.compression.index.files import GROUP_ROWS
from gpupca.compression.index.ids import as_ids
from gpupca.compression.index.part import CODES, RESIDUALS, Part, joined, new_name, recent
from gpupca.compression.kernels import segment
from gpupca.compression.refine import MARGIN_SHARE, SHORTLIST, Kind, Refinement
from gpupca.compression.search import Allowed, Corpus
from gpupca.inputs import Matrix, Rows

MOST_ROWS = 2**31 - 1
FEW_HITS = 64  # these are sliced out one by one, which is quicker than a `take`


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A row keeps its place among the parts, even once it is removed, until it is `compacted`."""

    codec: Codec
    refinement: Refinement | None
    parts: tuple[Part, ...] = ()  # each more than twice as long as the next
    live: HostArray = field(default_factory=lambda: np.empty(0, bool))  # for each row
    schema: Any = None  # of every part's columns
    id_name: str | None = None  # their column; without one, a row's id is its place
    next_row: int | None = 0  # the id of the next row that has none; None if each must have one
    identity: str = field(default_factory=new_name)  # which all of an index's versions share
    revision: str = field(default_factory=new_name)
    _masks: list[tuple[Any, Allowed]] = field(default_factory=list, init=False)

    @property
    def refine(self) -> Kind | None:
        return self.refinement.kind if self.refinement else None

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.live))

    @cached_property
    def starts(self) -> list[int]:
        """Of each part, and the end of the last."""
        return [0, *accumulate(part.rows for part in self.parts)]

    @cached_property
    def id_dtype(self) -> Any:
        if self.id_name is None:
            return np.dtype(np.int64)
        return self.schema.empty_table()[self.id_name].to_numpy().dtype

    # Changes

    def added(self, part: Part) -> "Snapshot":
        """A row whose id is there already replaces the old one, and keeps its other columns."""
        if not part.rows:
            return self
        if len(self.live) + part.rows > MOST_ROWS:
            raise ValueError(f"an index holds at most {MOST_ROWS:,} rows")
        before, given, others = self, part.schema, {}
        places = replaced = np.empty(0, np.intp)
        if own_ids := spelled(ID, given):
            part.lookup.check_distinct()
            before = self if self.next_row == 0 else self._with_id_column()
            places, replaced = before.find(part.lookup.ids)
            next_row = self.next_row if len(places) == part.rows else None
        elif self.next_row is None:
            raise ValueError("this index has ids of its own, so give one for each new row")
        else:
            next_row = self.next_row + part.rows
            if self.id_name:
                others[self.id_name] = pa.array(np.arange(self.next_row, next_row))
        schema = columns.widened(before.schema, given, may_grow=not self.count)
        if schema != before.schema:
            before = before.rewritten(schema, {})
        if schema != given:
            held = {spelled(name, schema) for name in (given.names if given else ())}
            if len(places) and (lacking := [name for name in schema.names if name not in held]):
                turns = np.full(part.rows, -1)
                turns[places] = np.arange(len(places))
                old = before.table(replaced, lacking).take(pa.array(turns, mask=turns < 0))
                others = dict(zip(lacking, old.columns, strict=True))
            part = joined([part], schema, others)
        parts, live = [*before.parts, part], np.concatenate([self.live, np.ones(part.rows, bool)])
        live[replaced] = False
        # Merging all that is not twice as long as what follows copies each row seldom.
        first = len(parts) - 1
        while first and parts[first - 1].rows <= 2 * (len(live) - before.starts[first]):
            first -= 1
        if first < len(parts) - 1:
            parts[first:] = [joined(parts[first:], schema, {})]
        id_name = before.id_name or (own_ids and spelled(ID, schema))
        return before.changed(parts=tuple(parts), live=live, id_name=id_name, next_row=next_row)

    def without(self, rows: HostArray) -> "Snapshot":
        live = self.live.copy()
        live[rows] = False
        return self.changed(live=live) if len(rows) else self

    def compacted(self) -> "Snapshot":
        """As one part. Where rows move, their old numbers become a column of ids."""
        if self.count == len(self.live):
            return self.rewritten(self.schema, {}) if len(self.parts) > 1 else self
        old = self._with_id_column()
        parts = (joined(old.parts, old.schema, {}, old.live),) if old.count else ()
        return old.changed(parts=parts, live=np.ones(old.count, bool))

    def _with_id_column(self) -> "Snapshot":
        if self.id_name:
            return self
        self.check_ids()
        numbers = columns.with_ids(np.arange(len(self.live)))
        schema = pa.schema([*numbers.schema, *(self.schema or ())])
        return self.rewritten(schema, {ID: numbers[ID]}).changed(id_name=ID)

    def rewritten(self, schema: Any, others: dict[str, Any]) -> "Snapshot":
        parts = (joined(self.parts, schema, others),) if self.parts else ()
        return self.changed(parts=parts, schema=schema)

    def changed(self, **changes: Any) -> "Snapshot":
        return replace(self, revision=new_name(), **changes)

    # Ids and columns

    def check_ids(self) -> None:
        if (name := spelled(ID, self.schema)) != self.id_name:
            raise ValueError(
                f"this index's kept column {name!r} has gaps, or is of a type that ids are not; "
                "remove rows with --where, or compress them again with a whole column of ids"
            )

    def find(self, wanted: HostArray, name: str = "ids") -> tuple[HostArray, HostArray]:
        """For each live row that has one of these ids: the place of that id, and of the row."""
        is_text = self.id_dtype.kind == "O"
        has_kind = self.schema.field(self.id_name).type != pa.null() if self.id_name else self.parts
        if len(wanted) and has_kind and is_text != (wanted.dtype == object):
            kind, shown = "text" if is_text else "whole numbers", wanted[:1].item()
            raise ValueError(f"this index's ids are {kind}, but {name} has {shown!r}")
        places = rows = np.empty(0, np.intp)
        if self.id_name is None and self.parts:
            places = np.flatnonzero((wanted >= 0) & (wanted < len(self.live)))
            rows = wanted[places].astype(np.intp)
        for part, first in zip(self.parts if self.id_name else (), self.starts, strict=False):
            own_places, own_rows = part.lookup.find(wanted)
            places, rows = np.append(places, own_places), np.append(rows, first + own_rows)
        is_live = self.live[rows]
        return places[is_live], rows[is_live]

    def rows_of(self, given: Any) -> HostArray:
        """The row of each of these ids, in turn."""
        wanted = as_ids(given.ravel() if isinstance(given, np.ndarray) else given)
        (places, found), rows = self.find(wanted), np.full(len(wanted), -1)
        rows[places] = found
        if (at := first_true(rows < 0)) is not None:
            raise ValueError(f"this index has no id {wanted.tolist()[at]!r}")
        return rows

    def ids_at(self, rows: HostArray) -> HostArray:
        if self.id_name is None or not rows.size:
            return rows if rows.size else rows.astype(self.id_dtype)
        return self._gathered(lambda part: part.lookup.ids, rows)

    def table(self, rows: HostArray, names: Sequence[str] | None, is_held: bool = False) -> Any:
        """The kept columns of these rows. If `is_held`, what is decoded for them is kept."""
        schema = self.schema or columns.with_ids(rows[:0]).schema
        names = tuple(schema.names if names is None else names)
        if unknown := set(names).difference(schema.names):
            raise ValueError(f"there is no kept column {min(unknown)!r}, only {schema.names}")
        if not (self.schema and len(rows)):
            return (schema.empty_table() if self.schema else columns.with_ids(rows)).select(names)

        def group_of(row: int) -> tuple[Any, int]:
            at = bisect_right(self.starts, row) - 1
            number, within = divmod(row - self.starts[at], GROUP_ROWS)
            return self.parts[at].group(number, names, is_held), within

        if is_held and len(rows) <= FEW_HITS:
            pieces = [group.slice(within, 1) for group, within in map(group_of, rows.tolist())]
            return pa.concat_tables(pieces).combine_chunks()
        (wanted, places), pieces = np.unique(rows, return_inverse=True), []
        while len(wanted):
            group, within = group_of(int(wanted[0]))
            first = wanted[0] - within
            own, wanted = np.split(wanted, [wanted.searchsorted(first + len(group))])
            pieces.append(group.take(own - first))
        joint = pa.concat_tables(pieces)
        return joint if (np.diff(rows) > 0).all() else joint.take(places)

    def allowed(self, where: Any = None, ids: Any = None) -> Allowed:
        """The live rows that match an expression and have one of these ids."""
        found = self._live_rows
        if where is not None:
            if not isinstance(where, pc.Expression):
                example = "pyarrow.compute.field('year') > 2020"
                raise TypeError(f"where takes an expression such as {example}, not {where!r}")
            found = recent(self._masks, where, partial(self._matching, where))
        if ids is None:
            return found
        mask = np.zeros(len(self.live), bool)
        mask[self.find(as_ids(ids, "allowed"), "allowed")[1]] = True
        return Allowed.of(mask if found.mask is None else mask & found.mask)

    @cached_property
    def _live_rows(self) -> Allowed:
        return Allowed(None if self.count == len(self.live) else self.live, self.count)

    def _matching(self, where: Any) -> Allowed:
        if self.parts and not self.schema:
            raise ValueError("this index has no kept columns, which where would choose by")
        masks = [self.live[:0], *(part.matching(where) for part in self.parts)]
        return Allowed.of(np.concatenate(masks) & self.live)

    # Vectors

    def vectors(self, rows: HostArray) -> HostArray:
        if not len(rows):
            return np.empty((0, decoding_of(self.codec).width), np.float32)
        found: HostArray = decoding_of(self.codec)(self._array_at(CODES, rows))
        if self.refinement:
            found += self.refinement.residuals(self._array_at(RESIDUALS, rows))
        return found

    @cached_property
    def streamed(self) -> Corpus:
        """For one search, in bounded memory."""
        parts, layout = self.parts, layout_of(self.codec)

        def batches() -> Iterator[Matrix]:
            return (Matrix(part.arrays[CODES]) for part in parts)

        return Corpus(layout, Rows(batches, (len(self.live), layout.size)), device_of(self.codec))

    @cached_property
    def held(self) -> Corpus:
        """For many searches."""
        corpus = self.streamed._replace(device="cpu")
        if not (book := corpus.layout.codebook()):
            return corpus
        segments = (
            part.prepared(book.kernel, partial(segment.prepare, book, first_row=first))
            for part, first in zip(self.parts, self.starts, strict=False)
        )
        return corpus._replace(prepared=(book, tuple(segments)))

    def rescoring(self, originals: Any) -> rerank.Rescoring | None:
        if originals is not None:
            rows = originals_for(self.codec, originals, len(self.live))
            return rerank.by_originals(rows, layout_of(self.codec), self.streamed.codes)
        return rerank.Rescoring(SHORTLIST, self._refined, MARGIN_SHARE) if self.refinement else None

    def _refined(self, queries: Floats, scores: Floats, rows: HostArray) -> Floats:
        assert self.refinement is not None
        for span in slices(
            len(rows), rerank.PAIR_VALUES // 8 // (rows.shape[1] * queries.shape[1])
        ):
            stored = self._array_at(RESIDUALS, rows[span])
            scores[span] += self.refinement.corrections(queries[span], stored)
        return scores

    def _array_at(self, name: str, rows: HostArray) -> HostArray:
        return self._gathered(lambda part: part.arrays[name], rows)

    def _gathered(self, array_of: Callable[[Part], HostArray], rows: HostArray) -> HostArray:
        found = array_of(self.parts[0]).take(rows, axis=0, mode="clip")
        for part, first in zip(self.parts[1:], self.starts[1:], strict=False):
            if not (is_later := rows >= first).any():
                break
            found[is_later] = array_of(part).take(rows[is_later] - first, axis=0, mode="clip")
        return found
