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
GROUP_TILES = 16  # that are added up in float32
PRODUCT_VALUES = 1 << 26  # of the tiles that one call multiplies
CPU_STRIP_COLUMNS, WHOLE_COLUMNS = 256, 2048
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
    width, at_once = _strips(centred)
    height = min(n, TILE_ROWS)
    groups = ceil_div(n, height * min(GROUP_TILES, at_once))
    tiles = ceil_div(n, height * groups)
    rows = centred.new_zeros((groups, tiles, height, d), dtype=torch.float32)
    rows.view(-1, d)[:n] = centred.div_(unit)
    scatter = centred.new_zeros((d, d))
    for part in rows.split(at_once // tiles):
        for strip in slices(d, width):
            sums = matmul(part[..., strip].mT, part[..., : strip.stop]).sum(dim=1)
            total = sums[0] if len(sums) == 1 else sums.sum(dim=0, dtype=torch.float64)
            scatter[strip, : strip.stop].add_(total)
    return scatter.mul_(unit).mul_(unit[:, None])


def _strips(rows: Tensor) -> tuple[int, int]:
    """The columns of a strip, and the tiles that one call takes.

    Narrow strips skip more of the symmetric half, but a card must launch each.
    """
    d = rows.shape[1]
    if rows.is_cpu:
        return CPU_STRIP_COLUMNS, max(1, PRODUCT_VALUES // (8 * CPU_STRIP_COLUMNS * d))
    width = d if d <= WHOLE_COLUMNS else max(1, min(ceil_div(d, 4), PRODUCT_VALUES // d))
    return width, max(1, PRODUCT_VALUES // (width * d))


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
