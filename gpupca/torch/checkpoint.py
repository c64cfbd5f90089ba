"""A layer's statistics as one tensor of a `state_dict`.

It is int64, and holds the bits of float64 values. So no loader casts it, MPS can take it, and no
distributed checkpoint mixes one rank's part with another's. Its first word is a checksum.
"""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

KEY = "statistics"
FORMAT = 1


def packed(values: Mapping[str, Tensor]) -> Tensor:
    words = torch.cat([value.reshape(-1) for value in values.values()]).view(torch.int64)
    return torch.cat([words.new_tensor([_checksum(words)]), words])


def unpacked(tensor: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """None if it has been averaged or cast."""
    sizes, tensor = [value.numel() for value in like.values()], tensor.detach().cpu().contiguous()
    if (tensor.dtype, tensor.shape) != (torch.int64, (1 + sum(sizes),)):
        return None
    if tensor[0] != _checksum(tensor[1:]):
        return None
    parts = zip(like.items(), tensor[1:].view(torch.float64).split(sizes), strict=True)
    return {name: part.reshape(value.shape).clone() for (name, value), part in parts}


def _checksum(words: Tensor) -> int:
    # Odd, and above 2³², so that arithmetic in float32 is sure to change it.
    return (FORMAT << 40) + 2 * zlib.crc32(words.numpy().data) + 1
