"""Encoding and decoding, over any input."""

import numpy as np

from gpupca.backends.protocol import Backend, Step
from gpupca.compression import coding, unit_rows
from gpupca.compression.design import Design
from gpupca.dtypes import FLOAT32, DType, result_dtype
from gpupca.inputs import Columns, Matrix
from gpupca.mapping import RowMap

BYTES: DType = np.dtype(np.uint8)


class Encoding(RowMap):
    def __init__(self, design: Design, columns: Columns, device: str) -> None:
        super().__init__(columns, design.size, "the codec", device)
        self._packing = coding.packing(design)

    def result_dtype(self, source: DType) -> DType:
        return BYTES

    def step(self, backend: Backend, source: DType) -> Step:
        return backend.encoder(self._packing, self._packing.grid.safe_dtype(result_dtype(source)))

    def find_fault(self, rows: Matrix) -> ValueError | None:
        return unit_rows.find_fault(rows) if self._packing.is_cosine else super().find_fault(rows)


class Decoding(RowMap):
    def __init__(self, design: Design, device: str) -> None:
        super().__init__(Columns(design.size), len(design.origin), "the codec", device)
        self._design = design

    def result_dtype(self, source: DType) -> DType:
        return FLOAT32

    def step(self, backend: Backend, source: DType) -> Step:
        check_bytes(source)
        coordinates = backend.unpacker(coding.unpacking(self._design), FLOAT32)
        project = backend.projector(coding.to_rows(self._design), FLOAT32)
        return lambda codes, into: project(coordinates(codes), into)


def check_bytes(dtype: DType) -> None:
    if dtype != BYTES:
        raise ValueError(f"codes are uint8, as `encode` gives them, not {dtype}")
