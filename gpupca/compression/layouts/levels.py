"""Scalar quantisers, and the sharing of bits among them."""

import functools

import numpy as np
from numpy.typing import NDArray

from gpupca.base.dtypes import Floats

MAX_BITS = 8


@functools.cache
def gaussian_levels(bits: int) -> tuple[Floats, float]:
    """Lloyd-Max levels for a unit Gaussian, and their mean squared error.

    Each level is the mean of its cell, and cells meet halfway between levels. Newton's method
    solves that in a few steps, where Lloyd's iteration would take thousands.
    """
    import scipy.linalg
    from scipy.special import ndtr, ndtri

    count = 1 << bits
    levels = np.sqrt(3) * ndtri((np.arange(count) + 0.5) / count)
    for _ in range(8):
        edges = np.r_[-40, (levels[1:] + levels[:-1]) / 2, 40]
        density, mass = np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi), np.diff(ndtr(edges))
        means = -np.diff(density) / mass
        below = density[:-1] * (means - edges[:-1]) / (2 * mass)
        above = density[1:] * (edges[1:] - means) / (2 * mass)
        bands = np.array([np.roll(-above, 1), 1 - below - above, np.roll(-below, -1)])
        levels = levels + scipy.linalg.solve_banded((1, 1), bands, means - levels)
    return levels, float(1 - mass @ levels**2)


def long_tailed_levels(bits: int, spread: float, below: float, above: float) -> Floats:
    """Levels from −below to above: even within `spread` of 0, and ever sparser beyond it."""
    ends = np.arcsinh(np.array([-below, above]) / spread)
    levels: Floats = spread * np.sinh(np.linspace(ends[0], ends[1], 1 << bits))
    return levels


def bit_gains() -> Floats:
    """The squared error that each further bit saves, on a unit Gaussian."""
    return -np.diff([gaussian_levels(bits)[1] for bits in range(MAX_BITS + 1)])


def share_bits(variances: Floats, budget: int) -> NDArray[np.intp]:
    """Give each bit to the component whose error it lowers the most."""
    gains = np.outer(variances, bit_gains())  # falling along each row, so greed is a sort
    winners = np.argsort(-gains.ravel(), kind="stable")[:budget] // MAX_BITS
    return np.bincount(winners, minlength=len(variances))


def all_levels() -> Floats:
    """Those for b bits are at [2ᵇ, 2ᵇ⁺¹)."""
    return np.concatenate([[0.0], *(gaussian_levels(bits)[0] for bits in range(MAX_BITS + 1))])


def edges(levels: Floats) -> Floats:
    return (levels[1:] + levels[:-1]) / 2
