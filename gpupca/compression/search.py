"""The one driver of every search: the nearest codes to each query, and then a second scoring."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import FLOAT32, FLOAT64, Array, DType, Floats, HostArray
from gpupca.base.ranges import slices
from gpupca.compression import rerank, scan
from gpupca.compression.kernels import segment
from gpupca.compression.kernels.codebook import Codebook
from gpupca.compression.kernels.segment import Probes, Segment
from gpupca.compression.layouts import Layout
from gpupca.compression.maps import check_bytes, decoded_exactly
from gpupca.compression.rerank import Rescoring
from gpupca.gather.preparation import COSINE
from gpupca.inputs import ALL, Matrix, Rows, adapt

EVERY_CLUSTER = Probes()
CALIBRATED_HITS = 10  # a margin is measured from this hit, or a later one
SPARE_HITS = 32  # rows whose scores float32 cannot tell apart
FEW_QUERIES = 16  # for these, a rough segment is enough
MANY_QUERIES = 128  # these repay the decoding of every code


class Corpus(NamedTuple):
    layout: Layout
    codes: Matrix | Rows
    device: str
    prepared: tuple[Codebook, tuple[Segment, ...]] | None = None  # else that is done as they pass


class Allowed(NamedTuple):
    """The rows that may be found."""

    mask: HostArray | None
    rows: int

    @classmethod
    def of(cls, mask: HostArray) -> "Allowed":
        return cls(mask, int(np.count_nonzero(mask)))

    @classmethod
    def checked(cls, given: Any, n: int) -> "Allowed":
        if given is None:
            return cls(None, n)
        if (mask := adapt(given)).dtype != np.bool_ or mask.shape != (n,):
            raise ValueError(
                f"allowed must hold True or False for each of the {n:,} codes, not {mask.dtype} of "
                f"shape {mask.shape}"
            )
        return cls.of(np.ascontiguousarray(mask.host(ALL)))


def search(
    corpus: Corpus,
    queries: Matrix,
    k: int,
    allowed: Allowed,
    probes: Probes | None = None,
    rescoring: Rescoring | None = None,
    accuracy: DType = FLOAT32,
) -> tuple[Floats, HostArray]:
    """Scores and rows, on the host. Without `probes`, those that the layout was calibrated for."""
    layout, count = corpus.layout, queries.shape[0]
    k = min(k, allowed.rows)
    if not (count and k):
        return np.empty((count, k)), np.empty((count, k), np.int64)
    if count > rerank.QUERY_ROWS:  # whose shortlists are read together
        sections = map(queries.section, slices(count, rerank.QUERY_ROWS))
        found = [search(corpus, own, k, allowed, probes, rescoring, accuracy) for own in sections]
        return _joined(found)
    wanted = k if probes else max(k, CALIBRATED_HITS)
    if rescoring:
        wanted, accuracy = max(rescoring.shortlist, 4 * k), FLOAT32
    wanted = min(wanted, allowed.rows)
    probes = probes or layout.default_probes(rescoring.share if rescoring else 1)
    if corpus.prepared and count == 1 and not rescoring:  # the scan checks and scales a query too
        point = np.ascontiguousarray(queries.host(ALL), np.float64)
        if one := _by_tables(corpus, point, wanted, allowed.mask, probes):
            return one if wanted == k else (one[0][:, :k], one[1][:, :k])
    points, asked = points_of(layout, queries), (wanted, allowed, probes, accuracy)
    if corpus.prepared:
        scores, rows = _nearest(corpus, CPU, points, *asked)
    else:
        codes = corpus.codes
        placed = codes if isinstance(codes, Matrix) and codes.gpu is not None else queries
        backend = dispatch.for_applying(corpus.device, placed, points.size * (codes.shape[0] or 0))
        with backend.scope(placed):
            spans = slices(count, scan.QUERY_ROWS)
            scores, rows = _joined(_nearest(corpus, backend, points[s], *asked) for s in spans)
    if rescoring:
        return _best_of(rescoring.scores(points, scores, rows), rows, layout, k)
    return scores[:, :k], rows[:, :k]


def narrowed(scores: Floats, dtype: DType) -> HostArray:
    if not np.vdot(scores, scores) < 1e76 and not np.abs(scores).max() <= np.finfo(dtype).max:
        raise ValueError(f"the scores overflow {dtype}; pass float64 queries")
    return scores.astype(dtype)


@np.errstate(all="ignore")
def points_of(layout: Layout, queries: Matrix) -> Floats:
    """In float64, and for cosine of length 1."""
    points: Floats = queries.host(ALL).astype(np.float64, order="C")
    squares = np.vecdot(points, points)
    if all(1e-28 < square < 1e36 for square in squares.tolist()):  # as nearly all are
        return points / np.sqrt(squares)[:, None] if layout.metric == "cosine" else points
    if layout.metric == "cosine":
        points = COSINE.of_batch(queries).host(ALL).astype(np.float64, order="C")
    if not np.isfinite(points).all():
        raise inputs.explain_sums(queries)
    return points


@np.errstate(all="ignore")
def _nearest(
    corpus: Corpus,
    backend: Backend,
    points: Floats,
    k: int,
    allowed: Allowed,
    probes: Probes,
    accuracy: DType,
) -> tuple[Floats, HostArray]:
    """There must be k rows to find. Only the compiled scan passes over any cluster."""
    layout = corpus.layout
    # A table has 16 entries, so it bounds a field of over 4 bits loosely. With many such fields,
    # each query would decode most of the rows for itself.
    suits_tables = (
        len(points) < MANY_QUERIES
        or probes != EVERY_CLUSTER
        or np.mean(layout.bits[layout.rest] > 4) < 1 / 4
    )
    if backend is CPU and suits_tables:
        wanted = k if accuracy == FLOAT32 else min(2 * k + SPARE_HITS, allowed.rows)
        if found := _by_tables(corpus, points, wanted, allowed.mask, probes):
            return found if accuracy == FLOAT32 else _in_float64(corpus, points, found[1], k)
    spans = slices(len(points), scan.QUERY_ROWS)
    return _joined(_by_products(corpus, backend, points[s], k, allowed, accuracy) for s in spans)


def _by_tables(
    corpus: Corpus, points: Floats, k: int, mask: HostArray | None, probes: Probes
) -> tuple[Floats, HostArray] | None:
    runs: Iterable[tuple[Segment, ...]]
    if corpus.prepared:
        book, runs = corpus.prepared[0], corpus.prepared[1:]
    elif made := corpus.layout.codebook():
        book, is_rough = made, len(points) <= FEW_QUERIES
        windows = _blocks(corpus.codes, segment.WINDOW_BYTES // book.size)
        runs = ((segment.prepare(book, b.host(s), first, is_rough),) for first, b, s in windows)
    else:
        return None
    if (found := segment.scan(book, runs, points, mask, k, probes)) is None:
        return None
    return np.maximum(found[0], 0) if corpus.layout.metric == "l2" else -found[0], found[1]


def _in_float64(
    corpus: Corpus, points: Floats, rows: HostArray, k: int
) -> tuple[Floats, HostArray]:
    """The best of a longer list from the tables, which are in float32."""
    layout, picked = corpus.layout, inputs.as_rows(corpus.codes).picked(np.unique(rows))
    decoded = (
        (numbers[span], decoded_exactly(layout, block[span]))
        for numbers, block in picked
        for span in slices(len(block), rerank.PAIR_VALUES // points.shape[1])
    )
    scores = rerank.exact_scores(decoded, layout.metric, points, rows)
    return _best_of(_tied(scores, rows, corpus.codes), rows, layout, k)


def _by_products(
    corpus: Corpus, backend: Backend, points: Floats, k: int, allowed: Allowed, accuracy: DType
) -> tuple[Floats, HostArray]:
    layout, codes, sizes = corpus.layout, corpus.codes, np.abs(points).max(axis=1)
    fits_float32 = layout.fits_float32 and np.all((sizes == 0) | ((sizes > 1e-15) & (sizes < 1e15)))
    # ‖c‖² − 2q·c cancels, in float32, for rows that are near each other and far from the mean.
    working = accuracy if fits_float32 and layout.metric != "l2" else FLOAT64
    wanted = min(k + SPARE_HITS, allowed.rows) if backend is CPU else k

    def lowest(shrink: int) -> tuple[Array, Array]:
        best, score = scan.Best(backend, wanted), layout.costs(backend, points, working)
        for first, batch, span in _blocks(codes, scan.block_rows(backend, *points.shape) // shrink):
            costs = score(backend.fetch(batch, span))
            if allowed.mask is not None:
                own = allowed.mask[first : first + span.stop - span.start]
                costs += backend.to_device(np.where(own, 0, np.inf).astype(working))
            best.add(costs, first)
        return best.in_order()

    costs, rows = backend.shrinking(lowest)
    scores = layout.scores(points, costs)
    return (
        _best_of(_tied(scores, rows, codes), rows, layout, k) if backend is CPU else (scores, rows)
    )


def _best_of(scores: Floats, rows: HostArray, layout: Layout, k: int) -> tuple[Floats, HostArray]:
    best = np.lexsort((rows, scores if layout.metric == "l2" else -scores))[:, :k]
    queries = np.arange(len(rows))[:, None]
    return scores[queries, best], rows[queries, best]


def _joined(found: Iterable[tuple[Floats, HostArray]]) -> tuple[Floats, HostArray]:
    scores, rows = map(np.concatenate, zip(*found, strict=True))
    return scores, rows


def _tied(scores: Floats, rows: HostArray, codes: Matrix | Rows) -> Floats:
    """Equal codes get one score. BLAS rounds a row by where it falls in a tile."""
    numbers, places = np.unique(rows, return_inverse=True)
    found = np.ascontiguousarray(rerank.rows_at(codes, numbers))
    kinds = np.unique(found.view(f"V{found.shape[1]}"), return_inverse=True)[1].ravel()[places]
    kinds = kinds.reshape(rows.shape) + len(numbers) * np.arange(len(rows))[:, None]
    _, first, same = np.unique(kinds, return_index=True, return_inverse=True)
    return np.asarray(scores.ravel()[first][same].reshape(rows.shape))


def _blocks(codes: Matrix | Rows, size: int) -> Iterator[tuple[int, Matrix, slice]]:
    """Each span of each batch, with the number of its first row."""
    first = 0
    for batch in inputs.as_rows(codes).batches():
        check_bytes(batch.dtype)
        yield from ((first + span.start, batch, span) for span in slices(batch.shape[0], size))
        first += batch.shape[0]
