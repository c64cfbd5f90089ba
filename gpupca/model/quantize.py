"""Scores as the int8 or the bits that vector stores take.

A rotation gives every value the same spread and keeps all distances, so one scale serves them all.
Both follow from the model's stored variances alone, so later rows and queries match earlier ones.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends.row_map import FEW_ROWS, AffineMap
from gpupca.base.dtypes import FLOAT32, DType, Floats, HostArray, Precision
from gpupca.base.ranges import ceil_div, first_true
from gpupca.inputs import ALL, Matrix
from gpupca.model.fitted import Fitted

KINDS = ("int8", "bits")
REACH = 6.0  # the deviations that 127 stands for
MOST_CLIPPED = 0.02  # of a row's length, which is about what rounding moves it by


class Quantizer:
    def __init__(
        self,
        fitted: Fitted,
        kind: str,
        normalize: bool,
        device: str,
        precision: Precision,
        reach: float | None = REACH,
    ) -> None:
        """With no `reach` it has the usual one, and clips whatever lies beyond."""
        self._reach = reach
        basis, affine = fitted.basis, fitted.affine()
        if not (k := basis.width):
            raise ValueError("this model has no components")
        self._is_bits = kind == "bits"
        self.width = ceil_div(k, 8) if self._is_bits else k
        self.dtype: DType = np.dtype(np.uint8 if self._is_bits else np.int8)
        variance = basis.score_variances.sum() / k or 1.0
        # For each unit of the map's.
        self._steps = np.float32(127 / (reach or REACH) * (k**0.5 if normalize else 1))
        rotated = replace(affine, matrix=affine.matrix @ rotation(k) / np.sqrt(variance))
        self._scores = fitted.preparation.before(
            AffineMap(
                rotated, fitted.columns, device, precision, dtype=FLOAT32, normalize=normalize
            )
        )

    def __call__(self, X: Any) -> HostArray:
        if not inputs.is_stream(X) and (X := inputs.as_matrix(X)).shape[0] <= FEW_ROWS:
            return self._quantized(self._scores.of_batch(X))
        return np.concatenate([np.empty((0, self.width), self.dtype), *self.of_batches(X)])

    def of_batches(self, X: Any) -> Iterator[HostArray]:
        first = 0
        for batch in self._scores.of_batches(X):
            yield self._quantized(batch, first)
            first += batch.shape[0]

    def _quantized(self, batch: Matrix, first: int = 0) -> HostArray:
        scores = batch.host(ALL)
        if self._is_bits:
            return np.packbits(scores > 0, axis=1)
        steps = np.rint(scores * self._steps)
        stored = steps.clip(-127, 127)
        if self._reach and not np.array_equal(stored, steps):
            lost, whole = (
                np.linalg.norm(own.astype(float), axis=1) for own in (steps - stored, steps)
            )
            if (row := first_true(lost > MOST_CLIPPED * whole)) is not None:
                needed = math.ceil(self._reach * np.abs(steps).max() / 127)
                raise ValueError(
                    f"int8 would clip row {first + row:,}, which lies beyond "
                    f"{self._reach:g} deviations; use reach={needed} (--reach) or more for all "
                    "rows and queries, or normalize the scores, or store float16"
                )
        return stored.astype(np.int8)


def rotation(k: int) -> Floats:
    """Uniformly random, and the same for ever: NumPy has frozen this generator's stream."""
    axes, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((k, k)))
    return np.asarray(axes * np.sign(triangle.diagonal()))
