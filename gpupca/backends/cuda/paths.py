"""Which way a card takes to a covariance: by shape, dtype and card, never by timing."""

import copy
import re
import warnings
from typing import Any

import numpy as np

from gpupca.backends.cuda import double, sliced
from gpupca.backends.cuda.blas import lower_products
from gpupca.backends.cuda.card import Block, Card, Tuning
from gpupca.base.dtypes import FLOAT32, DType, Precision, working_dtype

DOUBLE = 0  # a path is named by its number of int8 planes
PATH_NAMES = {DOUBLE: "double", 1: "sliced, one plane", 2: "sliced, two planes"}

FIRST_WITH_INT8_CORES = (7, 5)
# Other cards run float64 at 1/30 of the float32 rate or less. That includes 10.3, whose int8 is
# slow for its class, yet by its published rates still over 100 times its float64.
FAST_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}
SLOWED_FLOAT64 = re.compile(r"\bH(20|800)\b")  # 9.0, but with 1 teraflop where an H100 has 67
MIN_ROWS = 256  # dither needs some rows to average over
GUARD_LIMITS = {2: 5e-5, 1: 2e-2}


def has_fast_float64(capability: tuple[int, int], model: str) -> bool:
    return capability in FAST_FLOAT64 and not SLOWED_FLOAT64.search(model)


def is_worthwhile(card: Card, n: int, d: int) -> bool:
    """Whether int8 products save more than slicing costs."""
    if card.capability < FIRST_WITH_INT8_CORES or n < MIN_ROWS:
        return False
    if has_fast_float64(card.capability, card.model):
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
        if not (narrow and is_worthwhile(self._card, n, d) and self._trusted()):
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
                fault = _product_fault(self._card.xp) or _covariance_fault(self._card)
            except self._card.xp.cuda.cublas.CUBLASError as error:
                fault = f"cuBLAS refused it ({error})"
            self._checked = True
            if fault:
                self.distrust(fault)
        return self.fault is None


def _product_fault(xp: Any) -> str | None:
    """Several tiles and ragged panels, whose sums pass 2²⁴, where float32 would round them."""
    tiles = np.random.default_rng(0).integers(-128, 128, (3, 80, 4096), np.int8)
    tiles[:, ::2] |= np.int8(-128)
    tiles[:, 1] = 127
    products = xp.empty((3, 80, 80), np.int32)
    lower_products(xp, xp.asarray(tiles), products, 32, by_column=True)
    wide = tiles.astype(np.float64)
    wrong = np.count_nonzero(np.tril(products.get() != wide @ wide.mT))
    return f"{wrong:,} integer sums of a test product were wrong" if wrong else None


def _covariance_fault(card: Card) -> str | None:
    """Against the double path, on correlated, offset columns in three tiles and ragged panels."""
    card, random = copy.copy(card), np.random.default_rng(0)
    card.tuning = Tuning(sliced_tile_rows=128, panel_columns=112)
    sample = np.sin(random.uniform(0, 7, (333, 1)) + np.arange(140)) + random.uniform(-99, 99, 140)
    sample[200, 7] += 50  # so that one column is too coarse to round
    rows = Block(card.xp, card.xp.asarray(sample.astype(np.float32)))
    expected = double.chunk_sums(card, rows, None).scatter.get()
    spread = np.sqrt(expected.diagonal())
    for planes, limit in GUARD_LIMITS.items():
        found = sliced.chunk_sums(card, rows, planes).scatter.get()
        error = np.abs((found - expected) / spread / spread[:, None]).max()
        if not error <= limit:
            return f"a test run was off by {error:.1e}"
    return None
