"""Which way a card takes to a covariance: by shape, dtype and card, never by timing."""

import warnings

import numpy as np

from gpupca.backends.cuda import double, sliced
from gpupca.backends.cuda.card import Card, Rows
from gpupca.base.dtypes import FLOAT32, DType, Precision, working_dtype

DOUBLE = 0  # a path is named by its number of int8 planes
PATH_NAMES = {DOUBLE: "double", 1: "sliced, one plane", 2: "sliced, two planes"}

FIRST_WITH_INT8_CORES = (7, 5)
# Other cards run float64 at 1/30 of the float32 rate or less. That includes 10.3, whose int8 is
# slow for its class, yet by its published rates still over 100 times its float64.
FAST_FLOAT64 = {(8, 0), (9, 0), (10, 0)}
MIN_ROWS = 256  # dither needs some rows to average over
GUARD_LIMITS = {2: 5e-5, 1: 2e-2}


def is_worthwhile(capability: tuple[int, int], n: int, d: int) -> bool:
    """Whether int8 products save more than slicing costs."""
    if capability < FIRST_WITH_INT8_CORES or n < MIN_ROWS:
        return False
    if capability in FAST_FLOAT64:
        return d >= 128 and n * d * d >= 1 << 32
    return d >= 16 and n * d * d >= 1 << 24


class Paths:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._checked = False
        self.fault: str | None = None  # why this card may not slice

    def choose(self, n: int, d: int, dtype: DType, precision: Precision) -> int:
        exact = dtype.itemsize == 1  # bytes need no rounding, so they meet every precision
        narrow = exact or working_dtype(dtype, precision) == FLOAT32
        if not (narrow and is_worthwhile(self._card.capability, n, d) and self._trusted()):
            return DOUBLE
        return 1 if exact or precision == "fast" else 2

    def distrust(self, fault: str) -> None:
        self.fault = fault
        warnings.warn(
            f"the int8 path is off on {self._card.model}: {fault}; using the slower float64 path",
            RuntimeWarning,
            stacklevel=2,
        )

    def _trusted(self) -> bool:
        if not self._checked:
            try:
                fault = self._known_answer_fault()
            except self._card.xp.cuda.cublas.CUBLASError as error:
                fault = f"cuBLAS refused it ({error})"
            self._checked = True
            if fault:
                self.distrust(fault)
        return self.fault is None

    def _known_answer_fault(self) -> str | None:
        """Compare with the double path on correlated, offset columns of a ragged shape."""
        card, random = self._card, np.random.default_rng(0)
        sample = random.standard_normal((333, 140)).cumsum(axis=1) + random.uniform(-99, 99, 140)
        rows = Rows(card.xp, card.xp.asarray(sample.astype(np.float32)))
        expected = double.chunk_sums(card, rows, None).scatter.get()
        spread = np.sqrt(expected.diagonal())
        for planes, limit in GUARD_LIMITS.items():
            found = sliced.chunk_sums(card, rows, planes, 0).scatter.get()
            error = np.abs((found - expected) / spread / spread[:, None]).max()
            if not error <= limit:
                return f"a test run was off by {error:.1e}"
        return None
