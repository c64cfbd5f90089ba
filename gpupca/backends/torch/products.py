"""Products with all of float32's digits, whatever PyTorch has been told it may drop.

Its settings are the whole process's, so they are read and never changed.
"""

import functools
import os

import torch
from torch import Tensor

from gpupca.backends.cuda.paths import has_fast_float64
from gpupca.base.ranges import ceil_div, slices

TILE_ROWS = 256  # a longer float32 sum of repeated values drifts towards the contract's limit
MOST_TILES, TILES_VALUES = 16, 1 << 23  # that are added up in float32, and their products' size
STRIP_COLUMNS = 256
TF32_MASK = -(1 << 13)  # the sign, the exponent, and the ten bits that TF32 keeps


def prefers_float32(device: torch.device) -> bool:
    return _allowed(device) != "bf16" and not _has_fast_float64(device)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Of float32. If TF32 is allowed, each is split into two parts that lose nothing by it."""
    with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):
        if _allowed(a.device) != "tf32":
            return a @ b
        high_a, high_b = ((x.view(torch.int32) & TF32_MASK).view(torch.float32) for x in (a, b))
        return (a @ (b - high_b)).add_((a - high_a) @ high_b).add_(high_a @ high_b)


def lower_scatter(centred: Tensor) -> Tensor:
    """At least the lower triangle of XᵀX, from and to float64, by float32 tiles."""
    n, d = centred.shape
    # A power of two brings each column's largest value near 1, so no product leaves the range.
    largest = torch.maximum(centred.amax(dim=0), -centred.amin(dim=0))
    unit = torch.exp2(torch.frexp(largest).exponent.double().clamp(-1000, 1000))
    height = min(n, TILE_ROWS)
    rows = centred.new_zeros((height * ceil_div(n, height), d), dtype=torch.float32)
    rows[:n] = centred.div_(unit)
    # A card has no use for strips of a few tiles, and must launch each.
    width = d if centred.is_cuda and d <= 8 * STRIP_COLUMNS else STRIP_COLUMNS
    at_once = max(1, min(MOST_TILES, TILES_VALUES * (8 if centred.is_cuda else 1) // (width * d)))
    scatter = centred.new_zeros((d, d))
    for tiles in rows.view(-1, height, d).split(at_once):
        for strip in slices(d, width):
            products = matmul(tiles[:, :, strip].mT, tiles[:, :, : strip.stop])
            scatter[strip, : strip.stop] += products.sum(dim=0)
    return scatter.mul_(unit).mul_(unit[:, None])


def _allowed(device: torch.device) -> str:
    if device.type != "cuda":
        return str(torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]
    if "1" in map(os.environ.get, ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")):
        return "tf32"
    return str(torch.backends.cuda.matmul.fp32_precision)


@functools.cache
def _has_fast_float64(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return "Instinct" in card.name
    return has_fast_float64((card.major, card.minor), card.name)
