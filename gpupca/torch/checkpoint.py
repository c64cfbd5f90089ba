"""All of a layer but its buffers, as one tensor of a `state_dict`.

It is int64, and holds the bits of floats. So no loader casts it, MPS can take it, and no
distributed checkpoint mixes one rank's part with another's. Its first word is a checksum.
"""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpupca import migrations
from gpupca.base.dtypes import HostArray
from gpupca.sums import NOISES, joint_dwarfing

KEY = "statistics"
FORMAT = 3
NUMBERS = (
    *("steps", "is_mid_step", "fault", "rank", "ranks", "skipped"),
    *("eps", "whiten", "center", "standardize", "ddof"),
)
PARTS = ("shared", "own")


def length(d: int, k: int, prepares: bool) -> int:
    """The same at every step and in every release, since loaders compare shapes. Those that would
    drop the buffers which prepare rows are made to find another."""
    return 20 + k + 4 * d + 2 * d * d + prepares


def packed(state: dict[str, Any], words: int) -> Tensor:
    """`state["exact"]`, the buffers' bytes, is left out if the sums leave it no room."""
    parts = [state[name] for name in PARTS]
    values = [state[name] for name in NUMBERS]
    values += [max((part[name] for part in parts if part), default=0) for name in NOISES[:2]]
    dwarfing = joint_dwarfing([part["dwarfing"] for part in parts if part])
    # A negative one says that each column's follows the scale. Two columns leave no room for that.
    by_column = dwarfing if np.size(dwarfing) > 2 else np.empty(0)
    values += [-1 if np.size(by_column) else np.max(dwarfing) * any(parts)]
    for part in parts:  # a negative count says that the triangle is a root's, not a scatter's
        sign = 1 if not part or part["root"] is None else -1
        values += [sign * part["count"], part["weight"]] if part else [0, 0]
    values += [state["shares"], state["scale"], by_column]
    for part in parts:
        if part and part["count"]:
            d, root = len(part["anchor"]), part["root"]
            square = (
                part["scatter"] if root is None else np.pad(root.T, [(0, 0), (0, d - len(root))])
            )
            values += [part["anchor"], part["offset"], square[_lower(d)]]
    used, array = np.hstack(values).view(np.int64), np.zeros(words, np.int64)
    array[1 : 1 + len(used)] = used
    if len(rest := array[1 + len(used) :].view(np.uint8)) >= len(state["exact"]):
        rest[: len(state["exact"])] = state["exact"]
    array[0] = (FORMAT << 40) + _checksum(array)
    return torch.from_numpy(array) if any(parts) else torch.from_numpy(array).as_subclass(_Padded)


def unpacked(tensor: Tensor, d: int, k: int, words: int) -> dict[str, Any] | None:
    """None if it has been averaged or cast, or is of another layer."""
    if tensor.dtype != torch.int64 or tensor.ndim != 1 or not 0 < len(tensor) <= words:
        return None
    array = np.pad(tensor.cpu().numpy(), (0, words - len(tensor)))
    version, checksum = divmod(int(array[0]), 1 << 40)
    if checksum != _checksum(array):
        return None
    rest = array[1:].view(np.float64)
    if version == 2:
        rest = migrations.with_dwarfing(rest)
    elif version != FORMAT:
        return migrations.upgrade_statistics(version, rest, d, k)

    def take(n: int) -> HostArray:
        nonlocal rest
        taken, rest = rest[:n].copy(), rest[n:]
        return taken

    state: dict[str, Any] = dict(zip(NUMBERS, take(len(NUMBERS)).tolist(), strict=True))
    noises, sizes = dict(zip(NOISES, take(3).tolist(), strict=True)), take(4).reshape(2, 2)
    state |= {"shares": take(k), "scale": take(d)} | dict.fromkeys(PARTS)
    noises["dwarfing"] = take(d) if noises["dwarfing"] < 0 else noises["dwarfing"]
    for name, (count, weight) in zip(PARTS, sizes, strict=True):
        if count:
            sums = {
                "count": int(abs(count)),
                "weight": weight,
                "anchor": take(d),
                "offset": take(d),
            }
            scatter, lower = np.empty((d, d)), _lower(d)
            scatter[lower] = scatter.T[lower] = take(d * (d + 1) // 2)
            root = np.triu(scatter) if count < 0 else None
            scatter = scatter if root is None else root.T @ root
            state[name] = sums | noises | {"scatter": scatter, "root": root}
    return state | {"exact": rest}


class _Padded(Tensor):
    """Of a layer with no rows, so nearly all zeros. `torch.save` leaves the last of them out."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self[: int(self.nonzero()[-1]) + 1].clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def _lower(d: int) -> HostArray:
    return np.tri(d, dtype=bool)


def _checksum(array: HostArray) -> int:
    # Odd, and beneath a version above 2³², so that arithmetic in float32 is sure to change it.
    return 2 * zlib.crc32(array[1:].data) + 1
