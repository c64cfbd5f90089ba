"""The public wrapper of an index."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NoReturn, Self

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu import threads
from gpupca.base.dtypes import HostArray, result_dtype
from gpupca.base.extras import pa
from gpupca.base.locks import lock_of, locked
from gpupca.base.ranges import slices
from gpupca.compression import later_rows
from gpupca.compression.codec import Codec, check_k, encoding_of, layout_of, queries_for
from gpupca.compression.index import files, store
from gpupca.compression.index.columns import ID, spelled, with_ids
from gpupca.compression.index.ids import Lookup, as_ids
from gpupca.compression.index.part import CODES, RESIDUALS, Part
from gpupca.compression.index.snapshot import MOST_ROWS, Snapshot
from gpupca.compression.kernels.segment import Probes
from gpupca.compression.layouts import Metric
from gpupca.compression.refine import Kind, Refinement, check_kind
from gpupca.compression.sample import Sample
from gpupca.compression.search import narrowed, search
from gpupca.compression.training import ClusterCount
from gpupca.inputs import ALL, Kept, Matrix, Rows
from gpupca.inputs.spool import repeatable
from gpupca.io import kept
from gpupca.io.paths import Location, PathLike, located
from gpupca.solve.options import is_count

ENCODED_ROWS, REFINED_VALUES = 1 << 17, 1 << 19  # at a time


class Index:
    """Compressed rows with ids, to search, add to, remove from and save.

    It does the job of faiss's `IVF,PQ` inside an `IndexIDMap`. Any number of threads may search
    while one changes it: a search sees all of a change or none. Searches run on the CPU.

    Parameters
    ----------
    codec : Codec
        For an empty index. `Index.fit` makes both from rows.
    refine : "int8" or "float16", optional
        Also store what each code leaves of its row, and score every search's shortlist by that.

    Attributes
    ----------
    codec : Codec
    refine : str or None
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

    def __init__(self, codec: Codec, *, refine: Kind | None = None) -> None:
        if not isinstance(codec, Codec):
            raise TypeError(f"expected a Codec, not {type(codec).__name__}; see Index.fit")
        self._snapshot = Snapshot(codec, Refinement.of(layout_of(codec), refine))
        self._known: set[str] = set()  # its identity, and the revisions that it has read or saved

    @classmethod
    def fit(
        cls,
        X: Any,
        bytes_per_vector: int | None = None,
        metric: Metric = "cosine",
        *,
        ids: Any = None,
        columns: Any = None,
        refine: Kind | None = None,
        clusters: ClusterCount = "auto",
        device: str = "auto",
    ) -> Self:
        """Fit a codec to the rows as `Codec.fit` does, and add them.

        By default a code has 96 bytes, or one for each column if that is fewer.
        """
        check_kind(refine)
        with repeatable(inputs.as_input(X)) as rows:
            given = _columns_of(rows, ids, columns)
            codec = Codec.fit(rows, bytes_per_vector, metric, device=device, clusters=clusters)
            index = cls(codec, refine=refine)
            index._snapshot = index._snapshot.added(index._encoded(rows).with_columns(given))
        return index

    @property
    def codec(self) -> Codec:
        return self._snapshot.codec

    @property
    def refine(self) -> Kind | None:
        return self._snapshot.refine

    @property
    def ids(self) -> HostArray:
        snapshot = self._snapshot
        return snapshot.ids_at(np.flatnonzero(snapshot.live))

    def add(self, X: Any, ids: Any = None, *, columns: Any = None) -> Self:
        """Add rows, or one 1-D vector. If this raises, nothing changed.

        A row whose id is there already replaces the old one, and keeps the columns that are not
        given. Without ids, rows are numbered from 0 in the order that they were added. `columns`
        is a frame, an Arrow table or a dict of other things to keep with each row. A data set's
        kept columns take its place, and the one named "id" that of `ids`.
        """
        X, is_one = _as_rows(X)
        if is_one and isinstance(columns, Mapping):
            columns = {name: v if np.ndim(v) else [v] for name, v in columns.items()}
        given = _columns_of(rows := inputs.as_input(X), ids, columns)
        part = self._encoded(rows, sample := Sample(*later_rows.SAMPLE)).with_columns(given)
        later_rows.check_fit(layout_of(self.codec), sample.shuffled())
        with lock_of(self):
            self._become(self._snapshot.added(part))
        return self

    @locked
    def remove(self, ids: Any) -> int:
        """Returns the number of rows that were removed. Unknown ids are passed over."""
        (before := self._snapshot).check_ids()
        self._become(before.without(before.find(as_ids(ids))[1]))
        return before.count - len(self)

    @locked
    def compact(self) -> Self:
        """Free the space of removed and replaced rows. The next `save` writes the rest again."""
        self._become(self._snapshot.compacted())
        return self

    def search(
        self,
        queries: Any,
        k: int = 10,
        *,
        probes: int | None = None,
        allowed: Any = None,
        where: Any = None,
        threshold: float | None = None,
        columns: bool | Sequence[str] = False,
        rerank: Any = None,
    ) -> tuple[Any, ...]:
        """The `(scores, ids)` of each query's k nearest rows, nearest first; 1-D for one query.

        With fewer than k to choose from, all are given.

        Parameters
        ----------
        probes : int, optional
            The number of clusters to scan. By default each query probes as far as it needs to.
        allowed : ids, optional
            Find only these.
        where : pyarrow.compute.Expression, optional
            Find only rows whose kept columns match. The last few expressions' masks are kept.
        threshold : float, optional
            Give only hits that score at least this; for l2, at most. Several queries then get a
            list of arrays each for the scores and the ids.
        columns : bool, or names
            Also return an Arrow table of these kept columns, with a row for each hit in turn.
        rerank : array or data set, optional
            Every row added since the last `compact`, by which a longer list is scored exactly.
        """
        snapshot, (queries, is_one) = self._snapshot, _as_rows(queries)
        points = queries_for(snapshot.codec, queries)
        asked = checked(k, probes, threshold)
        permitted, rescoring = snapshot.allowed(where, allowed), snapshot.rescoring(rerank)
        found, rows = search(snapshot.held, points, int(k), permitted, asked, rescoring)
        scores, ids = narrowed(found, result_dtype(points.dtype)), snapshot.ids_at(rows)
        hits: list[Any] = [scores, ids]
        if threshold is not None:
            is_near = are_near(scores, threshold, snapshot.codec.metric)
            hits = [[own[near] for own, near in zip(a, is_near, strict=True)] for a in hits]
            rows = rows[is_near]
        if is_one:
            hits = [hits[0][0], hits[1][0]]
        if columns is not False and columns is not None:
            names = None if columns is True else [columns] if isinstance(columns, str) else columns
            hits.append(snapshot.table(rows.ravel(), names, is_held=True))
        return tuple(hits)

    def columns(self, ids: Any = None) -> Any:
        """The kept columns as an Arrow table: of these ids in turn, or of all the rows."""
        snapshot = self._snapshot
        rows = np.flatnonzero(snapshot.live) if ids is None else snapshot.rows_of(ids)
        return snapshot.table(rows, None, is_held=ids is not None)

    def vectors(self, ids: Any) -> HostArray:
        """The float32 rows of these ids, as nearly as they are stored; for cosine, of length 1."""
        snapshot = self._snapshot
        found = snapshot.vectors(snapshot.rows_of(ids))
        return found[0] if np.isscalar(ids) else found

    @locked
    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a folder, which `gpupca.load` and the command line open.

        To a folder that this index came from, only the changes are written. One that holds
        another index, or another writer's changes, is replaced only if `overwrite` is true.
        """
        self._known |= {self._snapshot.identity, self._snapshot.revision}
        store.save(self._snapshot, located(path), self._known, overwrite)

    def __len__(self) -> int:
        return self._snapshot.count

    def __contains__(self, id: object) -> bool:
        try:
            return len(self._snapshot.find(as_ids([id]))[1]) > 0
        except ValueError:  # it is no id of this index's kind
            return False

    def __repr__(self) -> str:
        layout = layout_of(self.codec)
        return f"<Index of {len(self):,} rows in {layout.size} bytes each, {layout.metric}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Index is not pickled or copied; use `save` and `gpupca.load`")

    def _become(self, snapshot: Snapshot) -> None:
        """Once it is being searched, the writer prepares each change, so that no search waits."""
        if "held" in vars(self._snapshot):
            _ = snapshot.held
        self._snapshot = snapshot

    def _encoded(self, X: Matrix | Rows, sample: Sample | None = None) -> Part:
        encoding, refinement = encoding_of(self.codec), self._snapshot.refinement
        rows = encoding.rows_of(X)

        def blocks() -> Iterator[list[HostArray]]:
            for batch in rows.batches():
                for piece in map(batch.section, slices(batch.shape[0] or 1, ENCODED_ROWS)):
                    codes = encoding.of_batch(piece, expected_rows=rows.shape[0] or 0).host(ALL)
                    yield from _refined(refinement, piece, codes) if refinement else [[codes]]
                if sample:
                    sample.add(batch)

        return Part(*files.of_arrays([CODES, RESIDUALS] if refinement else [CODES], blocks()))


def load(path: Location, device: str) -> Index:
    """With every file checked, and ready to search."""
    snapshot = store.read(path, device)
    for part in snapshot.parts:
        _ = [file.data for file in part.files.values()], snapshot.id_name and part.lookup
    _ = snapshot.held
    return _holding(snapshot)


@contextmanager
def changing(path: Location, device: str = "auto") -> Iterator[Index]:
    """A stored index, with other writers kept waiting. Only what a change needs is read."""
    store.read(path)  # so that no lock is left in a folder that is no index
    with store.locked(path) as folder:
        yield (index := _holding(before := store.read(folder, device)))
        store.commit(snapshot_of(index), folder, {before.revision})


def snapshot_of(index: Index) -> Snapshot:
    return index._snapshot  # noqa: SLF001


def remove_where(index: Index, where: Any) -> None:
    mask: Any = (before := snapshot_of(index)).allowed(where).mask
    index._become(before.without(np.flatnonzero(mask)))  # noqa: SLF001


def checked(k: object, probes: Any, threshold: object) -> Probes | None:
    check_k(k)
    if threshold is not None and not (isinstance(threshold, Real) and threshold == threshold):
        raise ValueError(f"threshold must be a number, not {threshold!r}")
    if probes is not None and not is_count(probes, 1):
        raise ValueError(f"probes must be a positive whole number, not {probes!r}")
    return probes and Probes(min(int(probes), MOST_ROWS))


def are_near(scores: HostArray, threshold: float | None, metric: Metric) -> HostArray:
    if threshold is None:
        return np.ones(scores.shape, bool)
    return scores <= np.float64(threshold) if metric == "l2" else scores >= np.float64(threshold)


def _holding(snapshot: Snapshot) -> Index:
    index = object.__new__(Index)
    vars(index).update(_snapshot=snapshot, _known={snapshot.identity, snapshot.revision})
    return index


def _refined(refinement: Refinement, rows: Matrix, codes: HostArray) -> Iterator[list[HostArray]]:
    spans = list(slices(len(codes), REFINED_VALUES // rows.shape[1]))
    return threads.ordered(
        lambda task: [task[1], refinement.encode(*task)],
        ((rows.host(span), codes[span]) for span in spans),
        min(threads.available(), len(spans)),
    )


def _columns_of(rows: Matrix | Rows, ids: Any, columns: Any) -> Kept | None:
    """The ids and columns given with these rows. A wrong count is refused before the work."""
    own = rows.kept if isinstance(rows, Rows) else None
    if own and (columns is not None or (ids is not None and spelled(ID, own.schema))):
        raise ValueError("this data set keeps its own columns; do not also pass them as arguments")
    if ids is None and columns is None:
        return own
    table = kept.whole(own) if own else pa.table({} if columns is None else columns)
    if spelled(ID, table.schema):
        raise ValueError(f"pass the column {ID!r} as ids, not among the columns")
    if ids is not None:
        Lookup(ids := as_ids(ids)).check_distinct()
        if isinstance(rows, Matrix) and len(ids) != rows.shape[0]:
            raise ValueError(f"there are {rows.shape[0]:,} rows, but {len(ids):,} ids")
        if table.num_columns and len(ids) != len(table):
            raise ValueError(f"there are {len(ids):,} ids, but columns has {len(table):,} rows")
        table = with_ids(ids, table if table.num_columns else None)
    return Kept(table.schema, lambda: iter([table])) if table.num_columns else None


def _as_rows(X: Any) -> tuple[Any, bool]:
    """And whether it was one vector, alone."""
    if type(X) is np.ndarray and X.ndim == 1 and X.dtype.kind == "f":  # at once, for a service
        return Matrix(X[None]), True
    if inputs.is_stream(X):
        return X, False
    if len((matrix := inputs.adapt(X)).shape) != 1:
        return matrix, False
    return Matrix(matrix.host(ALL)[None]), True
