"""What the compiled kernel should compute, in plain NumPy, down to the dither of each value."""

import numpy as np

TILE, LONGEST, LARGEST, FRACTION, LOUDEST_SHARE = 256, 46300, 32760, 65536, 1 / 32


def scatter(X, scatter_floor=None, first_row=0):
    """The scatter, and the integers of each tile that was rounded."""
    X = np.asarray(X)
    is_bytes, X = X.itemsize == 1, X.astype(np.float64)
    total, rounded = np.zeros((X.shape[1],) * 2), []
    X0 = X - X[0]
    for start in range(0, len(X), TILE):
        tile, shifted = X[start : start + TILE], X0[start : start + TILE]
        centred = shifted - shifted.mean(axis=0)
        so_far = X0[: start + TILE].var(axis=0) * (start + len(tile))
        if is_bytes:
            total += centred.T @ centred
        elif scatter_floor is not None and np.all(
            (centred**2).sum(axis=0) <= LOUDEST_SHARE * np.maximum(scatter_floor, so_far)
        ):
            rounded.append(q := _integers(tile, centred, first_row + start))
            units = np.sqrt((centred**2).sum(axis=0) / np.maximum((q * q).sum(axis=0), 1))
            total += (q.T @ q) * np.outer(units, units)
        else:
            total += _float_products(tile)
        if start:
            gap = shifted.mean(axis=0) - X0[:start].mean(axis=0)
            total += np.outer(gap, gap) * start * len(tile) / (start + len(tile))
    return total, rounded


def _single(values):
    return values.astype(np.float32).astype(np.float64)


def _near_one(tile):
    """The tile times a power of two, less its mean in float32; the rest of the mean; the power."""
    largest = np.clip(np.abs(tile).max(axis=0), 2.0**-126, 2.0**126)
    power = np.ldexp(1.0, 1 - np.frexp(largest)[1])
    mean = (tile - tile[0]).mean(axis=0)
    pivot = _single((tile[0] + mean) * power)
    return _single(tile * power - pivot), (tile[0] * power - pivot) + mean * power, power


def _float_products(tile):
    values, rest, power = _near_one(tile)
    values, total = _single(values - _single(rest)), 0
    for slab in (values[: TILE // 2], values[TILE // 2 :]):
        sums = np.zeros((len(power),) * 2)
        for row in slab:
            sums = _single(sums + np.outer(row, row))
        total += sums
    return total / np.outer(power, power)


def _integers(tile, centred, first_row):
    values, rest, power = _near_one(tile)
    lengths, sizes = np.linalg.norm(centred, axis=0), np.abs(centred).max(axis=0)
    step = np.maximum(lengths / LONGEST, sizes / LARGEST) * power
    factor = np.divide(FRACTION, step, out=np.zeros_like(step), where=step > 0)
    fixed = np.rint(_single(values * _single(factor) - _single(rest * factor))).astype(np.int64)
    return (fixed + _dither(*tile.shape, first_row)) >> 16


def _dither(n, d, first_row):
    seed = _hash(np.uint32([first_row % 2**32]) + _hash(np.uint32([first_row >> 32])))
    words = _hash(seed + np.arange(TILE // 2 + d, dtype=np.uint32)).view(np.uint16)
    rows, phases = words[:n], words[TILE:].reshape(d, 2).T
    return rows[:, None] + phases[np.arange(n) % 2]


def _hash(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
