"""Rows to be timed on, and the right answer for them."""

import functools
from collections.abc import Iterator
from dataclasses import replace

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
    blocks = []
    for batch in faults.checked(head(source, most).dense_batches()):
        blocks.append(batch.data if dtype is None else _converted(batch.data, dtype))
    if (count := sum(map(len, blocks))) < 2:
        raise ValueError(f"timing a fit takes at least 2 rows, not {count}")
    return np.ascontiguousarray(np.concatenate(blocks))


def _converted(block: HostArray, dtype: DType) -> HostArray:
    with np.errstate(all="ignore"):
        converted = block.astype(dtype)
    if not (np.isfinite(converted) if is_float(dtype) else converted == block).all():
        raise ValueError(f"these rows hold values that {dtype} cannot; leave out --dtype")
    return converted


def repeated(rows: HostArray, n: int) -> HostArray:
    """The first `n` rows, going round again if there are too few."""
    return rows[:n] if n <= len(rows) else rows.take(np.arange(n), axis=0, mode="wrap")


def true_variances(X: HostArray, k: int) -> Floats:
    """By two passes in float64, which use nothing of gpupca's."""
    spans = list(slices(len(X), max(BLOCK_VALUES // X.shape[1], 4096)))
    mean = sum(X[span].astype(np.float64).sum(axis=0) for span in spans) / len(X)
    if len(X) < X.shape[1]:  # the Gram matrix has the same eigenvalues, and is smaller
        centred = X.astype(np.float64) - mean
        scatter = centred @ centred.T
    else:
        blocks = (X[span].astype(np.float64) - mean for span in spans)
        scatter = functools.reduce(np.add, (block.T @ block for block in blocks))
    return np.asarray(np.linalg.eigvalsh(scatter / (len(X) - 1))[::-1][:k], np.float64)


def variance_error(found: HostArray, truth: Floats) -> float:
    """The largest relative error. A variance under 1e-6 of the first is judged by that size."""
    return float((np.abs(found - truth) / np.maximum(truth, 1e-6 * truth[0] or 1.0)).max())
