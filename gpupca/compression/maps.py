"""Encoding and decoding, over any input."""

import numpy as np

from gpupca.backends.protocol import Affine, Backend, Step
from gpupca.compression import coding, unit_rows
from gpupca.compression.design import Design
from gpupca.dtypes import FLOAT32, DType, result_dtype
from gpupca.inputs import Columns, Matrix
from gpupca.mapping import RowMap

BYTES: DType = np.dtype(np.uint8)


class Encoding(RowMap):
    def __init__(self, design: Design, columns: Columns, device: str) -> None:
        super().__init__(columns, design.size, "the codec", device)
        self._design, self._grid = design, coding.to_grid(design)

    def result_dtype(self, source: DType) -> DType:
        return BYTES

    def step(self, backend: Backend, source: DType) -> Step:
        return coding.encoder(self._design, backend, self._grid.safe_dtype(result_dtype(source)))

    def find_fault(self, rows: Matrix) -> ValueError | None:
        is_cosine = self._design.metric == "cosine"
        return unit_rows.find_fault(rows) if is_cosine else super().find_fault(rows)


class Decoding(RowMap):
    def __init__(self, design: Design, device: str) -> None:
        super().__init__(Columns(design.size), len(design.origin), "the codec", device)
        self._design = design

    def result_dtype(self, source: DType) -> DType:
        return FLOAT32

    def step(self, backend: Backend, source: DType) -> Step:
        check_bytes(source)
        design = self._design
        coordinates = coding.coordinates(design, backend, FLOAT32)
        affine = Affine(np.zeros(len(design.axes)), design.axes, design.origin)
        project = backend.projector(affine, FLOAT32)
        return lambda codes, into: project(coordinates(codes), into)


def check_bytes(dtype: DType) -> None:
    if dtype != BYTES:
        raise ValueError(f"codes are uint8, as `encode` gives them, not {dtype}")
