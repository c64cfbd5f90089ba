"""What each size of code costs in search quality, measured on held-out rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.row_map import scale_to_length_one
from gpupca.base.dtypes import FLOAT64, Array, Floats
from gpupca.base.ranges import ceil_div, slices
from gpupca.compression import scan
from gpupca.compression.layouts import Metric, clustered
from gpupca.compression.maps import Decoding, Encoding
from gpupca.compression.rerank import SHORTLIST, exact_scores
from gpupca.compression.search import Allowed, Corpus, search
from gpupca.compression.training import ClusterCount, Training, check_options
from gpupca.gather.moments import Moments, accumulator_of
from gpupca.gather.preparation import for_metric
from gpupca.inputs import Columns, Matrix, Needs, Rows
from gpupca.inputs.spool import repeatable
from gpupca.model.fitted import Fitted
from gpupca.model.quantize import KINDS, Quantizer
from gpupca.solve.options import Options, is_count
from gpupca.solve.run import solve_sums

NEIGHBOURS = 10
MIN_ROWS = 20
MOST_QUERIES = 10_000
BITS = {"float32": 32, "float16": 16, "int8": 8, "bits": 1}  # of a plain vector's values
SIZES_A_PASS = 3  # while looking for the fewest bytes


@dataclass(frozen=True)
class Quality:
    bytes_per_vector: int
    total_bytes: int
    variance_kept: float
    recall: float
    reranked_recall: float
    clusters: int


@dataclass(frozen=True)
class Evaluation:
    metric: Metric
    rows: int
    columns: int
    queries: int
    searched_rows: int
    results: list[Quality]
    dims: list[Quality]  # of plain float32 vectors
    wanted_recall: float | None
    fewest_bytes: int | None  # that reach it
    is_reranked: bool  # whether the wanted recall is that after re-ranking
    dtypes: dict[str, list[Quality]]  # of plain vectors in narrower dtypes
    moments: Moments = field(repr=False, compare=False)  # for cosine, of the rows' directions


class Candidate(NamedTuple):
    """A way to store rows."""

    size: int
    add: Callable[[Array, int], None]  # a host block, and the number of its first row
    hits: Callable[[], Array]  # for each query: a search's ten, and then its shortlist
    restore: Callable[[Floats], Floats]
    clusters: int = 0


def evaluate(
    X: Any,
    bytes_per_vector: int | Sequence[int] | None = None,
    metric: Metric = "cosine",
    *,
    queries: Any = 1000,
    recall: float | None = None,
    reranked: bool = False,
    dims: Sequence[int] = (),
    dtypes: Sequence[str] = (),
    clusters: ClusterCount = "auto",
    max_rows: int = 1_000_000,
    device: str = "auto",
) -> Evaluation:
    """Measure what each size of code costs in recall@10, as `gpupca evaluate` does.

    Each of the result's `results`, `dims` and `dtypes[name]` has `bytes_per_vector`, `total_bytes`,
    `variance_kept`, `recall`, `reranked_recall` and `clusters`. pandas takes such a list.

    Parameters
    ----------
    X : array of shape (n, d), an iterable of batches, or `gpupca.open(...)`
    bytes_per_vector : int, or several
        The sizes to try; by default 32, 64 and 96, or fewer for narrow rows.
    metric, clusters, device
        As for `Index.fit`.
    queries : int, or rows
        How many rows to hold out, up to a tenth of them; or real queries.
    recall : float, optional
        Find the `fewest_bytes` that reach this; after re-ranking, if `reranked`.
    dims : several int
        Also try plain float32 scores of these widths.
    dtypes : some of "float16", "int8" and "bits"
        Also try plain scores of these.
    max_rows : int
        Search a random sample of at most so many rows.

    Examples
    --------
    >>> X = np.random.default_rng(0).standard_normal((1000, 32))
    >>> found = gpupca.evaluate(X, [8, 32]).results
    >>> [(size.bytes_per_vector, size.recall > 0.9) for size in found]
    [(8, False), (32, True)]
    """
    dtypes = [name for name in dtypes if name != "float32"]
    if unknown := [name for name in dtypes if name not in BITS]:
        raise ValueError(f"dtypes (--dtype) takes some of float16,int8,bits; not {unknown[0]!r}")
    if recall is not None and not 0 < recall <= 1:
        raise ValueError(f"recall (--recall) takes a share such as 0.95; not {recall!r}")
    if reranked and recall is None:
        raise ValueError("reranked (--reranked) says which recall is aimed at; give --recall too")
    if isinstance(queries, Integral) and not 1 <= int(queries) <= MOST_QUERIES:
        raise ValueError(f"queries (--queries) holds out 1 to {MOST_QUERIES:,} rows")
    if not is_count(max_rows, NEIGHBOURS):
        raise ValueError(f"max_rows must be a whole number from {NEIGHBOURS}, not {max_rows!r}")
    queries = int(queries) if isinstance(queries, Integral) else inputs.as_rows(queries)
    with repeatable(inputs.as_rows(X).suited(Needs(needs_length=metric == "cosine"))) as given:
        rows = inputs.as_rows(given).counted()
        d = rows.shape[1]
        sizes = [] if bytes_per_vector is None else np.unique(bytes_per_vector).tolist()
        if bytes_per_vector is None and not (len(dims) or (recall and not dtypes)):
            sizes = [32, 64, 96] if d >= 96 else sorted({max(1, d // part) for part in (4, 2, 1)})
        trial = Trial(rows, metric, device, queries, max_rows, sizes, list(dims), clusters)
        return trial.evaluate(recall, reranked, dtypes)


class Trial:
    """One pass fits on all but the queries. Each measurement takes two more."""

    def __init__(
        self,
        source: Rows,
        metric: Metric,
        device: str,
        queries: int | Rows,
        most_rows: int,
        sizes: Sequence[int],
        widths: Sequence[int],
        clusters: ClusterCount = None,
    ) -> None:
        """`source` has been counted. `queries` is how many rows to hold out, or real ones."""
        n, d = source.shape[0] or 0, source.shape[1]
        for size in sizes:
            check_options(size, metric, d or None, clusters)
        if d and not all(is_count(width, 1) and width <= d for width in widths):
            raise ValueError(f"dims (--dims) must be from 1 to the {d:,} columns, not {widths}")
        if n < MIN_ROWS:
            raise ValueError(f"measuring recall takes at least {MIN_ROWS} rows, not {n}")
        self._source, self._metric, self._device, self._n = source, metric, device, n
        self._sizes, self._widths = sizes, widths
        count = min(queries, n // 10) if isinstance(queries, int) else 0
        found = [] if isinstance(queries, int) else _given(queries, d, metric)
        drawn = np.random.default_rng(0).choice(n, min(n, count + most_rows), replace=False)
        held_out, self._searched = np.sort(drawn[:count]), np.sort(drawn[count:])

        def training_rows() -> Iterator[Matrix]:
            for batch, marked in _marked(source, held_out, metric):
                found.append(batch.data[marked])
                rest = Matrix(batch.data[~marked])
                rest.names = batch.names
                yield rest

        self._least_size = clustered.MIN_SIZE if isinstance(clusters, int) else 1
        self._training = Training(training_rows(), self._least_size, metric, clusters, device)
        self.moments = self._training.moments
        self.queries: Floats = np.concatenate(found).astype(np.float64)

    def evaluate(
        self, wanted: float | None, is_reranked: bool = False, dtypes: Sequence[str] = ()
    ) -> Evaluation:
        """With `wanted`, also narrow down the fewest bytes, taking recall to rise with them."""
        d = self.queries.shape[1]
        # Narrow dtypes are tried at the widths that were given, or else at the codes' sizes.
        widths = {"float32": self._widths} | {
            dtype: self._widths or sorted({min(d, 8 * s // BITS[dtype]) for s in self._sizes} - {0})
            for dtype in dtypes
        }
        plain = [self._plain(width, dtype) for dtype, own in widths.items() for width in own]
        found, fewest = iter(self._measure([*map(self._coded, self._sizes), *plain])), None
        results = list(islice(found, len(self._sizes)))
        others = {dtype: list(islice(found, len(own))) for dtype, own in widths.items()}
        while wanted is not None:
            enough = (
                r for r in results if (r.reranked_recall if is_reranked else r.recall) >= wanted
            )
            fewest = min((r.bytes_per_vector for r in enough), default=None)
            high = fewest or d + 1
            tried = (r.bytes_per_vector for r in results if r.bytes_per_vector < high)
            low = max(tried, default=self._least_size - 1)
            between = np.linspace(low, high, SIZES_A_PASS + 2).round().astype(int).tolist()
            if not (sizes := sorted(set(between) - {low, high})):
                break
            results += self._measure(list(map(self._coded, sizes)))
        results.sort(key=lambda result: result.bytes_per_vector)
        counts = self._n, d, len(self.queries), len(self._searched)
        dims = others.pop("float32")
        return Evaluation(
            self._metric, *counts, results, dims, wanted, fewest, is_reranked, others, self.moments
        )

    def _coded(self, size: int) -> Candidate:
        layout = self._training.design(size)
        encode = Encoding(layout, Columns(len(layout.origin)), self._device)
        codes: list[Array] = []

        def hits() -> Array:
            """As an `Index` searches, with the clusters that it would probe."""
            corpus = Corpus(layout, Matrix(np.concatenate(codes)), "cpu")
            asked, allowed = Matrix(self.queries), Allowed(None, len(self._searched))
            return np.hstack(
                [search(corpus, asked, k, allowed)[1] for k in (NEIGHBOURS, SHORTLIST)]
            )

        decode, centroids = Decoding(layout, self._device), layout.centroids
        return Candidate(
            size,
            lambda block, _: codes.append(encode(block)),
            hits,
            lambda rows: decode(encode(rows)),
            len(centroids.steps) if centroids else 0,
        )

    def _plain(self, width: int, dtype: str) -> Candidate:
        """Centring keeps distances and evens out bits, but changes cosines and inner products."""
        is_l2, gathered = self._metric == "l2", accumulator_of(self.moments)
        options = Options(width, center=is_l2 or dtype == "bits", ddof=0)
        basis, columns, _ = solve_sums(gathered, options)
        fitted = Fitted(columns, options, "cpu", None, basis)
        is_cosine = self._metric == "cosine"
        quantizer = (
            Quantizer(fitted, dtype, is_cosine, "cpu", "auto", reach=None)
            if dtype in KINDS
            else None
        )

        def project(rows: Array) -> Floats:
            if quantizer:
                [stored] = quantizer.of_batches(rows)
                is_bits = dtype == "bits"  # as ±1, whose product orders as Hamming distance does
                return 2.0 * np.unpackbits(stored, 1, width) - 1 if is_bits else 1.0 * stored
            scores: Floats = (rows - basis.mean) @ basis.components.T
            if self._metric == "cosine":
                scale_to_length_one(CPU, scores)
            return scores.astype(dtype).astype(np.float64)

        def restore(rows: Floats) -> Floats:
            return (rows - basis.mean) @ basis.components.T @ basis.components + basis.mean

        return Candidate(ceil_div(BITS[dtype] * width, 8), *self._scanned(project), restore)

    def _scanned(
        self, project: Callable[[Array], Floats]
    ) -> tuple[Callable[[Array, int], None], Callable[[], Array]]:
        """The `add` and `hits` of an exact search among projected rows."""
        points, is_l2 = project(self.queries), self._metric == "l2"
        backend = dispatch.for_applying(self._device, None, len(self._searched) * points.size)
        with backend.scope():
            costs, best = scan.Costs(backend, points, is_l2, FLOAT64), scan.Best(backend, SHORTLIST)

        def add(block: Array, first: int) -> None:
            with backend.scope():
                for rows in slices(len(block), scan.block_rows(backend, *self.queries.shape)):
                    best.add(costs(backend.to_device(project(block[rows]))), first + rows.start)

        def hits() -> Array:
            with backend.scope():
                found = best.in_order()[1]
            return np.c_[found[:, :NEIGHBOURS], found]

        return add, hits

    def _measure(self, candidates: list[Candidate]) -> list[Quality]:
        """A row counts as found if it is as near as the true tenth, so duplicates do no harm."""
        if not candidates:
            return []
        queries, centre = self.queries, self.moments.mean * (self._metric == "l2")
        (add_exactly, truth), first = self._scanned(lambda rows: rows - centre), 0
        for batch, marked in _marked(self._source, self._searched, self._metric):
            if len(block := batch.data[marked]):
                for add in (add_exactly, *(candidate.add for candidate in candidates)):
                    add(block, first)
            first += len(block)
        k = min(NEIGHBOURS, first)
        rows = self._searched[np.hstack([truth()[:, :k], *(own.hits() for own in candidates)])]
        costs = exact_scores(self._source.picked(np.unique(rows)), self._metric, queries, rows)
        costs *= 1 if self._metric == "l2" else -1
        bar = costs[:, :k].max(axis=1, keepdims=True)
        are_right = np.hsplit(costs[:, k:] <= bar + 1e-12 * np.abs(bar), len(candidates))
        return [
            Quality(
                candidate.size,
                candidate.size * self._n,
                _variance_kept(queries, candidate.restore(queries)),
                float(is_right[:, :k].mean()),
                float(is_right[:, k:].sum(axis=1).clip(0, k).mean() / k),
                candidate.clusters,
            )
            for candidate, is_right in zip(candidates, are_right, strict=True)
        ]


def _given(queries: Rows, d: int, metric: Metric) -> list[Array]:
    blocks, count = [], 0
    for batch, _ in _marked(queries, np.empty(0, int), metric):
        Columns(d).join(Columns(batch.shape[1]), "the input", batch.source)
        blocks.append(batch.data)
        count += batch.shape[0]
        if count > MOST_QUERIES:
            break
    if not 0 < count <= MOST_QUERIES:
        raise ValueError(f"the file of queries must hold 1 to {MOST_QUERIES:,} rows")
    return blocks


def _marked(source: Rows, chosen: Array, metric: Metric) -> Iterator[tuple[Matrix, Array]]:
    """Each block, with a mask of its rows that are in `chosen`."""
    first = 0
    for batch in inputs.as_rows(for_metric(metric).of_rows(source)).dense_batches():
        if metric != "cosine" and (fault := inputs.find_fault(batch)):  # while its file is known
            raise fault
        marked = np.zeros(batch.shape[0], bool)
        start, stop = np.searchsorted(chosen, [first, first + len(marked)])
        marked[chosen[start:stop] - first] = True
        first += len(marked)
        yield batch, marked


def _variance_kept(rows: Floats, restored: Floats) -> float:
    lost = ((restored - rows) ** 2).sum(axis=1).mean()
    total = rows.var(axis=0, ddof=len(rows) > 1).sum()
    return float(1 - lost / total) if total else 1.0
