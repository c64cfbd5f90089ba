"""Codes prepared for the compiled scan, and the scan of them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.ranges import ceil_div, slices
from gpupca.compression.kernels.codebook import Codebook, aligned
from gpupca.native import kernels

TASK_BYTES = 1 << 20  # of codes, that a thread prepares in one call
CALL_BYTES = 1 << 31  # of codes times queries: under a tenth of a second, for Ctrl-C's sake
CALL_QUERIES = 16
WINDOW_BYTES = 1 << 24  # of codes, that stay in the cache while every query passes over them


class Segment(NamedTuple):
    """Consecutive rows, as c/types.h describes them."""

    place: HostArray  # the number of rows, and of the first
    blocks: HostArray
    terms: HostArray
    block_errors: HostArray
    starts: HostArray
    rows: HostArray


def prepare(book: Codebook, codes: HostArray, first_row: int, is_rough: bool = False) -> Segment:
    """A rough segment is quicker to make and slower to scan. Its hits are the same."""
    n, codes = len(codes), np.ascontiguousarray(codes)
    starts, rows = np.array([0, n]), np.zeros([0], np.intp)
    if book.cluster_bits:
        clusters = (codes[:, 0] | codes[:, 1].astype(np.uint16) << 8) % (1 << book.cluster_bits)
        starts = np.r_[0, np.cumsum(np.bincount(clusters, minlength=1 << book.cluster_bits))]
        rows, is_rough = np.argsort(clusters, kind="stable"), False
    blocks = ceil_div(n, book.block_rows)
    segment = Segment(
        np.array([n, first_row], np.int64),
        aligned(blocks * book.block_rows * book.size),
        np.empty(blocks * book.block_rows * book.term_count, np.float32),
        np.empty(blocks, np.float32),
        starts.astype(np.int32),
        rows.astype(np.int32),
    )

    def fill(span: slice) -> None:
        arguments = book.arrays, segment, codes, span.start, span.stop, is_rough
        kernels.extension.prepare(book.kernel, *arguments)

    threads.run_each(fill, list(slices(blocks, TASK_BYTES // (book.block_rows * book.size))))
    return segment


def _windows(book: Codebook, segments: Sequence[Segment]) -> Iterator[Segment]:
    """Without clusters, `starts` holds just the range of rows to scan."""
    for segment in segments:
        for span in slices(int(segment.place[0]), WINDOW_BYTES // book.size):
            yield segment._replace(starts=np.array([span.start, span.stop], np.int32))


class Probes(NamedTuple):
    """The clusters to scan: so many, and then all within a margin of the kth hit so far."""

    least: int = 1 << 30
    margin: float = -np.inf  # as c/probes.h takes it


def scan(
    book: Codebook,
    runs: Iterable[tuple[Segment, ...]],
    queries: Floats,
    allowed: HostArray | None,
    k: int,
    probes: Probes,
) -> tuple[Floats, HostArray] | None:
    """Each query's k lowest costs and their rows, in order; None if a query is beyond float32.

    A cost is −score, or for l2 the score. Only one of the `runs` is held at a time.
    """
    count, failed = len(queries), []
    costs, rows = np.empty((count, k)), np.zeros((count, k), np.int64)
    costs.fill(np.inf)
    limits = b"" if allowed is None else allowed, k, *probes

    def scan_some(segments: tuple[Segment, ...], span: slice) -> None:
        shared, hits = (book.kernel, book.arrays, segments), (costs[span], rows[span])
        if not kernels.extension.scan(*shared, queries[span], *limits, *hits):
            failed.append(span)

    for segments in runs:
        if count == 1:
            scan_some(segments, slice(1))
        elif book.cluster_bits:
            each = CALL_BYTES // (1 + sum(segment.blocks.size for segment in segments))
            spans = list(slices(count, min(each, CALL_QUERIES)))
            threads.run_each(partial(scan_some, segments), spans)
        else:
            for window in _windows(book, segments):
                threads.run_each(partial(scan_some, (window,)), list(slices(count, CALL_QUERIES)))
    return None if failed else (costs[:, ::-1], rows[:, ::-1])
