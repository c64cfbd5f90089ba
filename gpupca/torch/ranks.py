"""Messages between the ranks of `torch.distributed`."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor


def count() -> int:
    return dist.get_world_size() if _is_distributed() else 1


def own() -> int:
    return dist.get_rank() if _is_distributed() else 0


def broadcast(tensors: Mapping[str, Tensor], rank: int, near: torch.device) -> Mapping[str, Tensor]:
    """The float64 host tensors of `rank`, in one message. `near` is the layer's device."""
    if not _is_distributed():
        return tensors
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors.values()]).to(_carrier(near))
    dist.broadcast(flat, rank)
    pieces = flat.cpu().split([tensor.numel() for tensor in tensors.values()])
    return {
        name: piece.reshape(tensor.shape)
        for (name, tensor), piece in zip(tensors.items(), pieces, strict=True)
    }


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _carrier(near: torch.device) -> torch.device:
    """A device that the group has a backend for. Its config reads "cpu:gloo,cuda:nccl", say."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    bound = getattr(dist.group.WORLD, "bound_device_id", None)  # init_process_group's device_id
    return near if near.type in kinds else bound or torch.device(kinds[0])
