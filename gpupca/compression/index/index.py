"""The public wrapper of an index."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from gpupca import inputs
from gpupca.base.dtypes import HostArray, result_dtype
from gpupca.base.locks import lock_of, locked
from gpupca.base.ranges import slices
from gpupca.compression import later_rows
from gpupca.compression import rerank as reranking
from gpupca.compression.codec import Codec, check_k, check_queries, encoding_of, layout_of
from gpupca.compression.index import stored
from gpupca.compression.index.catalogue import Catalogue, id_column
from gpupca.compression.index.folder import Folder, written_here
from gpupca.compression.index.ids import Ids
from gpupca.compression.index.segments import Segments
from gpupca.compression.layouts import Metric
from gpupca.compression.maps import BYTES
from gpupca.compression.search import narrowed, points_of
from gpupca.compression.training import ClusterCount
from gpupca.inputs import Matrix, Rows
from gpupca.inputs.spool import repeatable
from gpupca.io import kept
from gpupca.io.paths import PathLike, located
from gpupca.solve.options import is_count

LOAD_ATTEMPTS = 20


class _Saved(NamedTuple):
    """What a folder held when this index last read or wrote it."""

    version: object
    live: HostArray
    lineage: object


class Index:
    """Compressed rows with ids, to search, add to, remove from and save.

    It does the job of faiss's `IVF,PQ` inside an `IndexIDMap`. Any number of threads may search
    while one changes it: a search sees all of a change or none. Searches run on the CPU.

    Parameters
    ----------
    codec : Codec
        For an empty index. `Index.fit` makes both from rows.

    Attributes
    ----------
    codec : Codec
    ids : ndarray
        Of the rows that it holds, in the order that they were added.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((1000, 32))
    >>> index = gpupca.Index.fit(X, 16, ids=[f"doc{row}" for row in range(1000)])
    >>> index.remove(["doc3"])
    1
    >>> index.save("corpus.gpupca")
    >>> scores, ids = gpupca.load("corpus.gpupca").search(X[7], k=1)
    >>> ids.tolist()
    ['doc7']
    """

    def __init__(self, codec: Codec) -> None:
        if not isinstance(codec, Codec):
            raise TypeError(f"expected a Codec, not {type(codec).__name__}; see Index.fit")
        layout = layout_of(codec)
        self._codec = codec
        # One tuple, so that a search on another thread gets both halves of a change.
        self._state = Segments(layout, layout.codebook()), Catalogue(np.empty(0, bool))
        self._saved: dict[Path, _Saved] = {}

    @classmethod
    def fit(
        cls,
        X: Any,
        bytes_per_vector: int | None = None,
        metric: Metric = "cosine",
        *,
        ids: Any = None,
        columns: Any = None,
        clusters: ClusterCount = "auto",
        device: str = "auto",
    ) -> Self:
        """Fit a codec to the rows as `Codec.fit` does, and add them.

        By default a code has 96 bytes, or one for each column if that is fewer.
        """
        ids = _checked(ids)
        with repeatable(inputs.as_input(X)) as rows:
            _check_given_once(rows, ids, columns)
            if isinstance(rows, Matrix):  # so that a wrong count is refused before the work
                Catalogue(np.empty(0, bool)).added(rows.shape[0], ids, None)
            index = cls(Codec.fit(rows, bytes_per_vector, metric, device=device, clusters=clusters))
            index._add(rows, encoding_of(index.codec).of_batches(rows), ids, columns)
        return index

    @property
    def codec(self) -> Codec:
        return self._codec

    @property
    def ids(self) -> HostArray:
        catalogue = self._state[1]
        return catalogue.ids_at(np.flatnonzero(catalogue.live))

    def add(self, X: Any, ids: Any = None, *, columns: Any = None) -> Self:
        """A row whose id is there already replaces the old one. If this raises, nothing changed.

        Without ids, rows are numbered from 0 in the order that they were added. `columns` is a
        frame, an Arrow table or a dict of other things to keep with each row. A data set's
        kept columns take its place, and the one named "id" that of `ids`.
        """
        _check_given_once(rows := inputs.as_input(X), ids, columns)
        self._add(rows, later_rows.encoded(self._codec, rows), _checked(ids), columns)
        return self

    @locked
    def remove(self, ids: Any) -> int:
        """Returns the number of rows that were removed. Unknown ids are passed over."""
        segments, before = self._state
        self._state = segments, (after := before.without(before.holding(ids)))
        return before.count - after.count

    @locked
    def compact(self) -> Self:
        """Free the space of removed and replaced rows. The next `save` writes everything again."""
        segments, before = self._state
        if before.count < len(before.live):
            codes = segments.codes_at(np.flatnonzero(before.live))
            self._state = Segments(segments.layout, segments.book).plus(codes), before.compacted()
        self._saved = {path: old._replace(lineage=None) for path, old in self._saved.items()}
        return self

    def search(
        self,
        queries: Any,
        k: int = 10,
        *,
        probes: int | None = None,
        allowed: Any = None,
        rerank: Any = None,
    ) -> tuple[HostArray, HostArray]:
        """The `(scores, ids)` of each query's k nearest rows, nearest first; 1-D for one query.

        `probes` is the number of clusters to scan; the default loses under a point of recall.
        `allowed` is the ids that may be found. `rerank` is every row that was added, in order, by
        which a longer list is scored exactly. With fewer than k to choose from, all are given.
        """
        check_k(k)
        if probes is not None and not is_count(probes, 1):
            raise ValueError(f"probes must be a positive whole number, not {probes!r}")
        segments, catalogue = self._state
        points, is_one = _as_queries(queries)
        check_queries(self._codec, points)
        available, n = catalogue.count, len(catalogue.live)
        mask = None if available == n else catalogue.live
        if allowed is not None:
            available = int(np.count_nonzero(mask := catalogue.holding(allowed, "allowed")))
        k = wanted = min(int(k), available)
        if rerank is not None:
            rerank = reranking.checked(rerank, segments.layout, n)
            wanted = min(reranking.shortlist_size(k), available)
        shape = points.shape[0], k
        scores, rows = np.empty(shape), np.empty(shape, np.int64)
        for span in slices(shape[0] if k else 0, reranking.QUERY_ROWS):
            part = points if span.stop - span.start == shape[0] else points.section(span)
            found = segments.nearest(part, mask, k, wanted, probes)
            if rerank is not None:
                asked = segments.layout, points_of(segments.layout, part)
                found = reranking.reranked(rerank, *asked, *found, k, segments.codes_at)
            scores[span], rows[span] = found
        scores, ids = narrowed(scores, result_dtype(points.dtype)), catalogue.ids_at(rows)
        return (scores[0], ids[0]) if is_one else (scores, ids)

    def columns(self, ids: Any = None) -> Any:
        """The kept columns as an Arrow table: of these ids in turn, or of all the rows."""
        catalogue = self._state[1]
        if ids is None:
            return catalogue.table(np.flatnonzero(catalogue.live))
        wanted = Ids.of(ids.ravel() if isinstance(ids, np.ndarray) else ids)
        rows = np.flatnonzero(catalogue.holding(wanted))
        row_of = dict(zip(catalogue.ids_at(rows).tolist(), rows.tolist(), strict=True))
        if unknown := [id for id in wanted.values.tolist() if id not in row_of]:
            raise ValueError(f"this index has no id {unknown[0]!r}")
        return catalogue.table(np.array([row_of[id] for id in wanted.values.tolist()], np.int64))

    @locked
    def save(self, path: PathLike) -> None:
        """Write a folder, which `gpupca.load` and the command line open.

        To a folder that this index came from, only the changes are written. If another writer has
        changed that folder since, this is refused.
        """
        with written_here(located(path)) as local:
            self._save(local)

    def _save(self, path: Path) -> None:
        folder, (segments, catalogue) = Folder(path.resolve()), self._state
        # A new folder needs no lock: it appears whole, and only if no other has meanwhile.
        with folder.locked() if (exists := bool(folder.files())) else nullcontext():
            saved = self._saved.get(folder.path) if exists else None
            if saved and saved.version != folder.version():
                raise FileExistsError(
                    f"{path} has been changed by another writer since this index was loaded or "
                    "saved; load it again and repeat the changes, or save to another folder"
                )
            is_update = saved is not None and saved.lineage is catalogue.lineage
            before = saved.live if saved and is_update else np.empty(0, bool)
            if is_update and np.array_equal(before, catalogue.live):
                return
            with folder.new_part() if is_update else folder.replacement(exists) as part:
                if not is_update:
                    self._codec.save(part.codec)
                if not is_update or len(before) < len(catalogue.live):
                    codes = Matrix(segments.codes_from(len(before)))
                    stored.write_codes(part, [codes], self._codec.bytes_per_vector)
                    stored.write_columns(part, catalogue.columns_from(len(before)))
                stored.write_removed(part, before, catalogue.live)
                first_version = Folder(part.path).version()
            version = folder.version() if exists else first_version
            self._saved[folder.path] = _Saved(version, catalogue.live, catalogue.lineage)

    def __len__(self) -> int:
        return self._state[1].count

    def __repr__(self) -> str:
        layout = layout_of(self._codec)
        return f"<Index of {len(self):,} rows in {layout.size} bytes each, {layout.metric}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Index is not pickled or copied; use `save` and `gpupca.load`")

    def _add(
        self, rows: Matrix | Rows, batches: Iterable[Matrix], ids: Ids | None, columns: Any
    ) -> None:
        blocks = [batch.host(inputs.ALL) for batch in batches]
        codes = np.concatenate([np.empty((0, self._codec.bytes_per_vector), BYTES), *blocks])
        del blocks
        if isinstance(rows, Rows) and rows.kept:  # only now, since the pass may have skipped some
            columns = kept.whole(rows.kept)
            if name := id_column(columns.schema):
                if columns[name].null_count:
                    raise ValueError(f"the kept column {name!r} has gaps, so cannot give the ids")
                ids, columns = _checked(columns[name].to_numpy()), columns.drop_columns(name)
        with lock_of(self):
            segments, before = self._state
            after = before.added(len(codes), ids, columns)
            self._state = segments.plus(codes), after


def load(path: Path, device: str) -> Index:
    """Readers take no lock. A folder that changes while it is read is read again."""
    folder = Folder(path)
    for _ in range(LOAD_ATTEMPTS):
        version = folder.version()
        try:
            codec, codes, catalogue = stored.read(path, None, device, is_held=True)
            index, blocks = Index(codec), [batch.data for batch in codes.batches()]
            segments = index._state[0]  # noqa: SLF001
            segments = segments.plus(np.concatenate(blocks)) if blocks else segments
            catalogue = catalogue.with_stored_ids()
        except (OSError, ValueError):
            if folder.version() == version:
                raise
        if folder.version() == version:
            saved = {path.resolve(): _Saved(version, catalogue.live, catalogue.lineage)}
            vars(index).update(_state=(segments, catalogue), _saved=saved)
            return index
    raise OSError(f"{path} kept changing while it was read; try again")


def _check_given_once(rows: Matrix | Rows, ids: Any, columns: Any) -> None:
    own = rows.kept if isinstance(rows, Rows) else None
    if own and (columns is not None or (ids is not None and id_column(own.schema))):
        raise ValueError("this data set keeps its own columns; do not also pass them as arguments")


def _checked(ids: Any) -> Ids | None:
    if ids is None:
        return None
    (found := Ids.of(ids)).check_distinct()
    return found


def _as_queries(queries: Any) -> tuple[Matrix, bool]:
    """And whether it was one query, alone."""
    matrix = inputs.adapt(queries)
    if len(matrix.shape) == 1:
        return Matrix(matrix.host(inputs.ALL)[None]), True
    return inputs.as_matrix(matrix), False
