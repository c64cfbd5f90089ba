"""Encoding and decoding, over any input."""

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend, Step
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import FLOAT32, FLOAT64, DType, Floats, HostArray, result_dtype
from gpupca.compression.layouts import Layout
from gpupca.gather.preparation import for_metric
from gpupca.inputs import Columns, Matrix

BYTES: DType = np.dtype(np.uint8)


class Encoding(RowMap):
    def __init__(self, layout: Layout, columns: Columns, device: str) -> None:
        super().__init__(columns, layout.size, "the codec", device)
        self._layout, self.needs_length = layout, layout.metric == "cosine"

    def result_dtype(self, source: DType) -> DType:
        return BYTES

    def step(self, backend: Backend, source: DType) -> Step:
        dtype = self._layout.packing.grid.safe_dtype(result_dtype(source))
        return self._layout.encoder(backend, dtype)

    def products(self, rows: int) -> int:
        centroids = self._layout.centroids
        return super().products(rows) + (rows * centroids.steps.size if centroids else 0)

    def find_fault(self, rows: Matrix) -> ValueError | None:
        return for_metric(self._layout.metric).find_fault(rows)


class Decoding(RowMap):
    def __init__(self, layout: Layout, device: str) -> None:
        super().__init__(Columns(layout.size), len(layout.origin), "the codec", device)
        self._layout = layout

    def result_dtype(self, source: DType) -> DType:
        return FLOAT32

    def step(self, backend: Backend, source: DType) -> Step:
        check_bytes(source)
        return self._layout.decoder(backend, FLOAT32)


def check_bytes(dtype: DType) -> None:
    if dtype != BYTES:
        raise ValueError(f"codes are uint8, as `encode` gives them, not {dtype}")


def squared_errors(layout: Layout, rows: Floats, codes: HostArray | None = None) -> Floats:
    """Of a few host rows against these codes, or their own. For cosine they have length 1."""
    if codes is None:
        codes = Encoding(layout, Columns(rows.shape[1]), "cpu")(rows)
    gaps = decoded_exactly(layout, codes) - rows
    return np.asarray(np.vecdot(gaps, gaps))


def decoded_exactly(layout: Layout, codes: HostArray) -> Floats:
    with CPU.scope():
        rows = np.empty((len(codes), len(layout.origin)))
        return np.asarray(layout.decoder(CPU, FLOAT64)(codes, rows))
