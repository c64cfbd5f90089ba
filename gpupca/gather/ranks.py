"""Sums as tensors, and adding them over the ranks of `torch.distributed`. This needs PyTorch."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpupca.backends import dispatch
from gpupca.base.dtypes import FLOAT64, Array, Floats, is_narrow
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.dwarfing import TELLING_ROWS, by_column, sizes_of, typical_sizes
from gpupca.gather.faint import joined_root, root_of
from gpupca.gather.placement import Placement
from gpupca.gather.probe import Probe
from gpupca.inputs import ALL, adapt
from gpupca.sums import NOISES, Sums, add

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | None"
Part = TypeVar("Part", bound=Accumulator)
HOST = torch.device("cpu")


def count(group: Group) -> int:
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    if (size := dist.get_world_size(group)) < 1:
        raise ValueError(f"rank {dist.get_rank()} is not in this process_group")
    return size


def own(group: Group) -> int:
    return dist.get_rank(group) if count(group) > 1 else 0


def gather(values: Sequence[float] | Floats, group: Group, near: torch.device) -> Floats:
    """Every rank's values, as rows. `near` is the device to use if the group lacks the CPU."""
    mine = torch.tensor(values, dtype=torch.float64, device=_carrier(group, "cpu", near))
    everyone = [torch.empty_like(mine) for _ in range(count(group))]
    dist.all_gather(everyone, mine, group)
    return torch.stack(everyone).cpu().numpy()


def broadcast(arrays: dict[str, Floats], group: Group, near: torch.device) -> dict[str, Floats]:
    """Those of the first rank, in one message."""
    if count(group) == 1:
        return arrays
    flat = torch.from_numpy(np.concatenate([np.ravel(array) for array in arrays.values()]))
    dist.broadcast(flat := flat.to(_carrier(group, "cpu", near)), group=group, group_src=0)
    pieces = zip(arrays, flat.cpu().split([np.size(a) for a in arrays.values()]), strict=True)
    return {name: piece.numpy().reshape(np.shape(arrays[name])) for name, piece in pieces}


def all_reduce(part: Part, group: Group, near: torch.device = HOST) -> Part:
    """The rows of every rank, with the same bits on each. Only vectors go through the host.

    Chan's formula is S = Σ (Sᵣ + wᵣ δᵣδᵣᵀ), with δᵣ = μᵣ − μ; so each rank sends one term.
    """
    if count(group) == 1:
        return part
    sums, is_on_gpu = part.total(), part.backend.name != "cpu"
    near = torch.device(part.backend.name) if is_on_gpu else near
    weight, width = (part.read(lambda _: sums.weight), len(sums.anchor)) if sums else (0, 0)
    noise = [np.max(getattr(sums, name, 0)) for name in NOISES]
    has_root = sums is not None and sums.root is not None
    facts = gather([width, is_on_gpu, has_root, part.count, float(weight), *noise], group, near)
    if len(widths := sorted({int(d) for d in facts[:, 0] if d})) > 1:
        raise ValueError(f"the ranks' rows have different numbers of columns: {widths}")
    if not widths:
        return part
    mean = np.zeros((2, d := widths[0]))
    if sums:
        mean[:] = part.read(lambda _: sums.anchor), part.read(lambda _: sums.offset)
    sound = sums.sound if sums else None  # every rank gathers for the same components
    parts = [
        Sums(
            int(n),
            w,
            anchor,
            offset,
            np.zeros(d),
            float(tau),
            float(u),
            sound,
            None,
            float(dwarfing),
        )
        for (n, w, tau, u, dwarfing), (anchor, offset) in zip(
            facts[:, 3:], gather(mean, group, near), strict=True
        )
    ]
    whole = functools.reduce(add, parts)
    gap = np.sqrt(weight) * ((mean[0] - whole.anchor) + (mean[1] - whole.offset))

    device = _carrier(group, kind := "cuda" if facts[:, 1].any() else "cpu", near)
    with torch.inference_mode(False):
        gap = torch.from_numpy(gap).to(device)
        own_scatter = tensor_of(part, lambda _: sums.scatter) if sums else gap.new_zeros((d, d))
        dist.all_reduce(scatter := own_scatter.to(device).addr_(gap, gap), group=group)
        if len(parts) > 2:  # an entry and its mirror may have been added in different orders
            scatter = (scatter + scatter.T).div_(2)
        matrix = adapt(scatter if device.type == kind else scatter.cpu())
    place = Placement.of(dispatch.for_applying(part.device, matrix, 0), matrix)
    with place.scope():
        whole = whole.map(lambda array: place.backend.to_device(np.asarray(array)))
        whole = replace(whole, scatter=place.backend.fetch(matrix, ALL))
        if facts[:, 2].any() or whole.most_dwarfing > 1 or not is_narrow(whole.input_roundoff):
            probe, mine = Probe.of(whole, place.backend), part.on_host()
            own = max(probe.may_leak, probe.of_sums(mine) if mine else 0) if probe else 0
            found, is_faint = gather([own, bool(probe and probe.is_faint)], group, near).max(axis=0)
            whole, needs_root = replace(whole, dwarfing=1.0), found and is_faint
            on_host = whole.map(place.backend.to_host) if needs_root or found > 1 else whole
            if found > 1:
                typical = typical_sizes([mine]) if mine and weight else np.full(d, np.inf)
                is_telling = facts[:, 3] >= min(TELLING_ROWS, facts[:, 3].max())
                typical = gather(typical, group, near)[is_telling].min(axis=0)
                whole = replace(whole, dwarfing=by_column(float(found), sizes_of(on_host), typical))
            if needs_root:
                root = root_of(mine) if mine else np.empty((0, d))
                roots = gather(np.pad(root, [(0, d - len(root)), (0, 0)]), group, near)
                parts = [replace(each, root=root) for each, root in zip(parts, roots, strict=True)]
                whole = replace(whole, root=joined_root(on_host, parts))
    return copy.copy(part).adopt(whole, part.columns.names if part.columns else None, place)


def tensor_of(gathered: Accumulator, matrix: Callable[[Sums], Array]) -> Tensor:
    """A d × d matrix, worked out from the sums into a new float64 tensor on their device."""
    backend, like, columns = gathered.backend, gathered.place.like, gathered.columns
    assert columns is not None
    is_tensor = like is not None and like.is_tensor and backend.name != "cpu"
    beside = like if like and is_tensor else adapt(torch.empty(0, device=backend.name))
    out, sums = beside.empty((columns.width, columns.width), FLOAT64), gathered.total()
    assert sums is not None
    with backend.handover(like, out), backend.scope(out):
        backend.fetch(out, ALL)[...] = matrix(sums)  # a view, in the backend's own library
    tensor: Tensor = out.data
    return tensor


def _carrier(group: Group, wanted: str, near: torch.device) -> torch.device:
    """A device that the group has a backend for. Its config reads "cpu:gloo,cuda:nccl", say."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    kind = wanted if wanted in kinds else kinds[0]
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)  # its device_id
    return next(own for own in (near, bound, torch.device(kind)) if own and own.type == kind)
