"""The sliced path's integers, by NumPy, written from the method and not from the kernels."""

import numpy as np


def dither(rows, columns):
    row, column = np.meshgrid(rows.astype(np.uint32), columns.astype(np.uint32), indexing="ij")
    h = row * np.uint32(0x9E3779B1) + column // 4 * np.uint32(0x85EBCA77)
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        h = (h ^ (h >> shift)) * np.uint32(multiplier)
    return ((h >> (8 * (column % 4))) & 255).astype(np.int64)


def fixed_point(column, top):
    low, high = float(column.min()), float(column.max())
    if low == high:
        return np.zeros(len(column))
    middle = (low + high) / 2
    if top / (high - middle) > 2.0**100:
        return np.rint((column.astype(np.float64) - middle) * (top / (high - middle)))
    middle = float(np.float32(middle))
    scale = np.float32(top / max(high - middle, middle - low))
    return np.rint((column - np.float32(middle)) * scale).clip(-top, top)


def integers(tile, planes, first_row):
    if tile.itemsize == 1:
        return tile.astype(np.int64) - (128 if tile.dtype == np.uint8 else 0)
    top = 256 * (32_639 if planes == 2 else 127)
    fixed = np.column_stack([fixed_point(column, top) for column in tile.astype(np.float32).T])
    noise = dither(first_row + np.arange(len(tile)), np.arange(tile.shape[1]))
    return (fixed.astype(np.int64) + noise) // 256


def slices(X, planes, tile_rows, first_row):
    """The padded int8 planes of each tile, and the tiles' column sums."""
    stacked, sums, d = [], [], X.shape[1]
    for start in range(0, len(X), tile_rows):
        q = integers(X[start : start + tile_rows], planes, first_row + start)
        high = (q + 128) // 256
        parts = [high, q - 256 * high] if planes == 2 else [q]
        assert all(part.min() >= -128 and part.max() <= 127 for part in parts)
        padding = ((0, -d % 16), (0, tile_rows - len(q)))
        stacked.append(np.vstack([np.pad(part.T, padding) for part in parts]))
        sums.append(q.sum(axis=0))
    return np.array(stacked), np.array(sums)
