"""Rows to be timed on, and the right answer for them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpupca import inputs
from gpupca.base.dtypes import DType, Floats, HostArray, is_float
from gpupca.base.ranges import slices
from gpupca.inputs import faults

BLOCK_VALUES = 1 << 22


def made_up(n: int, d: int, offset: float = 0.0, dtype: DTypeLike = np.float32) -> HostArray:
    """Gaussian rows whose variances fall as 1/j along random axes; `offset` is in deviations."""
    random, rows = np.random.default_rng(0), np.empty((n, d), dtype)
    rotation = np.linalg.qr(random.standard_normal((d, d)))[0]
    mixing = (np.arange(1, d + 1)[:, None] ** -0.5 * rotation).astype(np.float32)
    spread = np.linalg.norm(mixing, axis=0)
    for span in slices(n, BLOCK_VALUES // d):
        block = random.standard_normal(rows[span].shape, np.float32) @ mixing
        if is_float(rows.dtype):
            rows[span] = block + np.float32(offset) * spread
        else:  # four deviations each side of the middle fill the range
            limits = np.iinfo(rows.dtype)
            share = np.clip(block / (8 * spread) + 0.5, 0, 1)
            rows[span] = np.rint(limits.min + share * (limits.max - limits.min))
    return rows


def head(rows: inputs.Rows, most: int) -> inputs.Rows:
    def first(batches: Iterator[inputs.Matrix]) -> Iterator[inputs.Matrix]:
        wanted = most
        for batch in batches:
            yield batch.section(slice(0, wanted))
            if (wanted := wanted - batch.shape[0]) <= 0:
                return

    n, d = rows.shape
    return replace(rows.map(first), shape=(n and min(n, most), d), reopen=None)


def first_rows(source: inputs.Rows, most: int, dtype: DType | None) -> HostArray:
    """Up to `most` rows of some files, in memory."""
    blocks = [batch.data for batch in faults.checked(head(source, most).dense_batches())]
    if (count := sum(map(len, blocks))) < 2:
        raise ValueError(f"timing takes at least 2 rows, not {count}")
    with np.errstate(all="ignore"):
        X = (read := np.concatenate(blocks)).astype(dtype or read.dtype, "C", copy=False)
    if not (np.isfinite(X) if is_float(X.dtype) else read == X).all():
        raise ValueError(f"these rows hold values that {dtype} cannot; leave out --dtype")
    return X


def repeated(rows: HostArray, n: int) -> HostArray:
    """The first `n` rows, going round again if there are too few."""
    return rows[:n] if n <= len(rows) else rows.take(np.arange(n), axis=0, mode="wrap")


def widened(X: HostArray) -> HostArray:
    """In float32, or float64 if that is too narrow."""
    return X.astype(np.promote_types(X.dtype, np.float32), copy=False)


def sample(rows: Any, count: int = 1000) -> HostArray:
    """At least so many, evenly spaced, on the host."""
    return np.array(inputs.adapt(rows[:: max(1, len(rows) // count)]).host(inputs.ALL))


def true_variances(X: HostArray, k: int) -> Floats:
    """In float64, by nothing of gpupca's. Those that are only its own rounding are 0."""
    spans, first = list(slices(len(X), max(BLOCK_VALUES // X.shape[1], 4096))), X[0].astype(float)
    offset = sum((X[span] - first).sum(axis=0) for span in spans) / len(X)

    def centred() -> Iterator[Floats]:
        return (X[span] - first - offset for span in spans)

    if len(X) >= X.shape[1]:
        squares = np.linalg.eigvalsh(sum(block.T @ block for block in centred()))[::-1][:k]
        if squares[-1] > 1e-4 * squares[0]:  # smaller ones lose digits in a covariance
            return np.asarray(squares / (len(X) - 1), np.float64)
    R: Any = np.empty((0, X.shape[1]))
    for block in centred():
        R = np.linalg.qr(np.vstack([R, block]), "r")
    values = np.linalg.svd(R, compute_uv=False)[:k]
    return np.where(values > 1e-14 * values[0], values**2 / (len(X) - 1), 0)


def variance_error(found: HostArray, truth: Floats) -> float:
    """The largest relative error. A variance of 0 has none, so is measured by the least other."""
    least = truth[truth > 0].min() if truth.any() else 1.0
    return float((np.abs(found - truth) / np.maximum(truth, least)).max())
