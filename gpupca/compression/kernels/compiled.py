"""The nearest codes by the compiled kernel, in float32, with a range of rows for each thread."""

import itertools

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.memo import remembered
from gpupca.base.ranges import ceil_div, slices
from gpupca.compression.kernels.tables import Head, Packing, Unpacking
from gpupca.inputs import Matrix
from gpupca.native import kernels

WORD = 4  # the kernel reads this many bytes of a code at a time
CALL_PRODUCTS = 1 << 32  # about a tenth of a second, so that Ctrl-C is not kept waiting
MOST_CALL_BYTES = 1 << 25  # where the codes have to be copied
MIN_WORKER_PRODUCTS = 1 << 24
DECODING_COST = 8  # in queries


def pack(packing: Packing, cells: HostArray, head: Head, into: HostArray) -> None:
    factors = np.ones(len(cells), np.float32) if head.factors is None else head.factors
    fields = np.ascontiguousarray(np.transpose(head.fields), np.int32), len(head.fields)
    tables = packing.bits, packing.nearest
    kernels.extension.pack(cells, factors, *fields, *tables, into, packing.size)


def can_scan(unpacking: Unpacking, size: int) -> bool:
    return size >= WORD and len(unpacking.bits) > 0 and kernels.is_compiled()


def nearest(
    unpacking: Unpacking, queries: Floats, is_l2: bool, codes: Matrix, allowed: HostArray, k: int
) -> tuple[HostArray, HostArray]:
    """At least the k lowest costs and their rows, in no order; infinite where there are too few.

    A cost is −q·c, or for l2 ‖q − c‖².
    """
    (n, size), kernel = codes.shape, kernels.chosen()
    tables = remembered(unpacking, ("scan", size), lambda: _tables(unpacking, size))
    points, each = np.ascontiguousarray(queries, np.float32), queries.size
    each += DECODING_COST * queries.shape[1]
    useful = n * each // MIN_WORKER_PRODUCTS
    workers = max(1, min(threads.available(codes), useful))
    spans = list(slices(n, ceil_div(n, workers)))
    costs = np.full((len(spans), len(points), k), np.inf, np.float32)
    rows = np.zeros(costs.shape, np.int64)
    call_rows = max(1024, min(CALL_PRODUCTS // each, MOST_CALL_BYTES // size))

    def scan(lane: int, block: slice) -> None:
        mask = b"" if allowed is None else np.ascontiguousarray(allowed[block])
        given = np.ascontiguousarray(codes.host(block)), size, block.start, mask
        kernels.extension.scan(kernel, *tables, points, is_l2, *given, k, costs[lane], rows[lane])

    blocks = [list(slices(span.stop, call_rows, span.start)) for span in spans]
    threads.run_workers(scan, range(len(spans)), blocks)
    return np.concatenate(costs, axis=1), np.concatenate(rows, axis=1)


def _tables(unpacking: Unpacking, size: int) -> tuple[object, ...]:
    """For each field, a `Field` of c/types.h. Then the other arrays of a `Layout`."""
    fields, start, byte = [], 0, 0
    for bits in unpacking.bits.tolist():
        if start + bits > 8 * (byte + WORD):
            byte = min(start // 8, size - WORD)
        fields.append([byte, start - 8 * byte, bits, 1])
        start += bits
    for later, field in itertools.pairwise(reversed(fields)):
        if (field[0], field[2]) == (later[0], later[2]):
            field[3] += later[3]
    floats = unpacking.levels, unpacking.spreads, unpacking.leads, unpacking.lengths
    narrowed = (np.array([] if table is None else table, np.float32) for table in floats)
    return np.array(fields, np.int32), unpacking.head, *narrowed
