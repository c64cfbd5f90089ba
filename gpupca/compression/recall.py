"""What each size of code costs in search quality, measured on held-out rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.compression import scan, unit_rows
from gpupca.compression.codec import check_options, moments_for_codec
from gpupca.compression.design import Design, Metric, Spectrum
from gpupca.compression.maps import Decoding, Encoding
from gpupca.dtypes import FLOAT64, Array, Floats
from gpupca.inputs import Columns, Matrix
from gpupca.moments import Moments, accumulator_of
from gpupca.ranges import slices

NEIGHBOURS = 10
SHORTLIST = 100
MIN_ROWS = 20


@dataclass(frozen=True)
class Quality:
    bytes_per_vector: int
    total_bytes: int
    variance_kept: float
    recall: float
    reranked_recall: float


@dataclass(frozen=True)
class Evaluation:
    metric: Metric
    rows: int
    columns: int
    queries: int
    searched_rows: int
    results: list[Quality]


def evaluate(
    source: inputs.Source,
    sizes: Sequence[int],
    metric: Metric,
    device: str,
    most_queries: int,
    most_rows: int,
) -> tuple[Evaluation, Moments, Floats]:
    """One pass to fit on all but the queries, and one to search up to `most_rows` of the rest.

    The moments and the queries come back too.
    """
    n, d = source.shape
    for size in sizes:
        check_options(size, metric, d or None)
    if n is None:
        n = sum(batch.shape[0] for batch in source.batches())
    if n < MIN_ROWS:
        raise ValueError(f"measuring recall takes at least {MIN_ROWS} rows, not {n}")
    count = min(most_queries, n // 10)
    drawn = np.random.default_rng(0).choice(n, min(n, count + most_rows), replace=False)
    held_out, searched = np.sort(drawn[:count]), np.sort(drawn[count:])

    found: list[Array] = []

    def training_rows() -> Iterator[Matrix]:
        for batch, marked in _marked(source, held_out, metric):
            found.append(batch.data[marked])
            rest = Matrix(batch.data[~marked])
            rest.names = batch.names
            yield rest

    moments = moments_for_codec(training_rows(), max(sizes), metric, device)
    spectrum = Spectrum(accumulator_of(moments), metric)
    designs = [spectrum.design(size) for size in sizes]
    queries = np.concatenate(found).astype(np.float64)
    blocks = (batch.data[marked] for batch, marked in _marked(source, searched, metric))
    recalls = _recalls(designs, queries, blocks, len(searched), device)
    results = [
        Quality(size, size * n, _variance_kept(design, queries, device), *recall)
        for size, design, recall in zip(sizes, designs, recalls, strict=True)
    ]
    return Evaluation(metric, n, d, count, len(searched), results), moments, queries


def _marked(source: inputs.Source, chosen: Array, metric: Metric) -> Iterator[tuple[Matrix, Array]]:
    """Each block, with a mask of its rows that are in `chosen`."""
    first = 0
    for batch in (
        unit_rows.unit_batches(source) if metric == "cosine" else inputs.dense_batches(source)
    ):
        if metric != "cosine" and (fault := inputs.find_fault(batch)):  # while its file is known
            raise fault
        marked = np.zeros(batch.shape[0], bool)
        start, stop = np.searchsorted(chosen, [first, first + len(marked)])
        marked[chosen[start:stop] - first] = True
        first += len(marked)
        yield batch, marked


def _recalls(
    designs: list[Design], queries: Floats, blocks: Iterator[Array], n: int, device: str
) -> list[tuple[float, float]]:
    """A row counts as found if it is as near as the true tenth, so duplicates do no harm."""
    is_l2 = designs[0].metric == "l2"
    centre = designs[0].origin * is_l2
    backend = dispatch.for_applying(device, None, n * queries.size)
    encodings = [Encoding(design, Columns(queries.shape[1]), device) for design in designs]
    with backend.scope():
        exact = scan.Scorer(backend, queries - centre, is_l2, FLOAT64)
        scorers = [scan.code_scorer(design, backend, queries, FLOAT64) for design in designs]
        truth = scan.Best(backend, NEIGHBOURS)
        shortlists = [scan.Best(backend, SHORTLIST) for _ in designs]
        for block in blocks:
            codes = [encoding.of_batch(Matrix(block)) for encoding in encodings]
            for rows in slices(len(block), scan.block_rows(backend, *queries.shape)):
                costs = exact(backend.to_device(block[rows].astype(np.float64) - centre))
                truth.add(costs, costs)
                for shortlist, score, coded in zip(shortlists, scorers, codes, strict=True):
                    shortlist.add(score(backend.fetch(coded, rows)), -costs)
        nearest = truth.in_order()[0]
        # Ties in a code's score put the worst row first, so that they never flatter it.
        true_costs = [-shortlist.in_order()[1] for shortlist in shortlists]
    k, bar = nearest.shape[1], nearest[:, -1:] + 1e-12 * np.abs(nearest[:, -1:])
    return [
        (
            float((costs[:, :k] <= bar).mean()),
            float((costs <= bar).sum(axis=1).clip(0, k).mean() / k),
        )
        for costs in true_costs
    ]


def _variance_kept(design: Design, rows: Floats, device: str) -> float:
    codes = Encoding(design, Columns(rows.shape[1]), device)(rows)
    lost = ((Decoding(design, device)(codes) - rows) ** 2).sum(axis=1).mean()
    total = rows.var(axis=0, ddof=len(rows) > 1).sum()
    return float(1 - lost / total) if total else 1.0
