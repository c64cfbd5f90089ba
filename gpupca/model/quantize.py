"""Scores as the int8 or the bits that vector stores take.

A rotation gives every value the same spread and keeps all distances, so one scale serves them all.
Both follow from the model's stored variances alone, so later rows and queries match earlier ones.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.backends.row_map import AffineMap
from gpupca.base.dtypes import FLOAT32, DType, Floats, HostArray, Precision
from gpupca.base.memo import remembered
from gpupca.base.ranges import ceil_div
from gpupca.inputs import ALL
from gpupca.model.fitted import Fitted

KINDS = ("int8", "bits")
REACH = 6  # deviations, beyond which an int8 is clipped


class Quantizer:
    def __init__(self, fitted: Fitted, kind: str, normalize: bool) -> None:
        if kind not in KINDS:
            raise ValueError(f"dtype must be 'int8' or 'bits', not {kind!r}")
        basis, affine = fitted.basis, fitted.affine()
        if not (k := len(basis.variances)):
            raise ValueError("this model has no components")
        self._fitted, self._is_bits, self._normalize = fitted, kind == "bits", normalize
        self.width = ceil_div(k, 8) if self._is_bits else k
        self.dtype: DType = np.dtype(np.uint8 if self._is_bits else np.int8)
        variance = np.mean(~basis.is_noise if basis.whiten else basis.variances) or 1.0
        self._steps = 127 / REACH * (k**0.5 if normalize else 1)  # for each unit of the map's
        self._affine = remembered(
            affine,
            "rotated",
            lambda: replace(affine, matrix=affine.matrix @ rotation(k) / np.sqrt(variance)),
        )

    def of_batches(self, X: Any, device: str, precision: Precision) -> Iterator[HostArray]:
        given = self._affine, self._fitted.columns, device, precision
        rotated = AffineMap(*given, dtype=FLOAT32, normalize=self._normalize)
        for batch in self._fitted.preparation.before(rotated).of_batches(X):
            scores = batch.host(ALL)
            if self._is_bits:
                yield np.packbits(scores > 0, axis=1)
            else:
                yield np.rint(scores * np.float32(self._steps)).clip(-127, 127).astype(np.int8)


def rotation(k: int) -> Floats:
    """Uniformly random, and the same for ever: NumPy has frozen this generator's stream."""
    axes, triangle = np.linalg.qr(np.random.RandomState(0).standard_normal((k, k)))
    return np.asarray(axes * np.sign(triangle.diagonal()))
