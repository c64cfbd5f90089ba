"""Each row's log-likelihood under probabilistic PCA."""

import numpy as np

from gpupca.backends.protocol import Backend, Step
from gpupca.backends.row_map import RowMap
from gpupca.base.dtypes import FLOAT64, Array, DType
from gpupca.inputs import Columns
from gpupca.solve.basis import Basis


class LogDensity(RowMap):
    def __init__(self, basis: Basis, columns: Columns, device: str) -> None:
        super().__init__(columns, 1, "PCA", device)
        self._basis = basis

    def step_dtype(self, source: DType) -> DType:
        return FLOAT64

    def step(self, backend: Backend, source: DType) -> Step:
        basis = self._basis
        k, d = basis.components.shape
        kept, noise = basis.invertible_variances()
        constant = d * np.log(2 * np.pi) + np.log(kept).sum() + (d - k) * np.log(noise)
        constant = float(constant + 2 * np.log(basis.scale).sum())
        mean, scale, components, inverse = map(
            backend.to_device, (basis.mean, basis.scale, basis.components, 1 / kept)
        )

        def step(block: Array, into: Array) -> Array:
            centred = (backend.widen(block, FLOAT64) - mean) / scale
            scores = centred @ components.T
            distance = (scores * scores * inverse).sum(axis=1)
            if k < d:
                centred -= scores @ components
                distance += (centred * centred).sum(axis=1) / noise
            into[:, 0] = -0.5 * (distance + constant)
            return into

        return step
