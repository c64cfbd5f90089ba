"""A layer's `state_dict` or pickle from 0.1 to 0.3, in the form that `torch/checkpoint.py` gives.

Those kept each rank's own rows apart until a solve. Up to 0.2 each value had a key of its own.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

State: TypeAlias = dict[str, Any]

OPTIONS = ("eps", "whiten", "center", "standardize", "ddof")
SUMS = ("count", "weight", "anchor", "offset", "scatter", "arithmetic_noise", "input_roundoff")
TALLIES = [f"{part}_{name}" for part in ("shared", "local") for name in ("skipped", *SUMS)]


def upgrade_state_dict(state_dict: State, prefix: str, k: int, dtype: Any) -> State | None:
    """Takes the keys of 0.1 and 0.2 out. None if there are none."""
    if prefix + "shared_scatter" not in state_dict:
        return None
    for name in (prefix + "solved", prefix + "folded"):  # they were flags, and are now buffers
        state_dict[name] = state_dict[name].to(dtype)
    old = _arrays({name: state_dict.pop(prefix + name) for name in (*OPTIONS, *TALLIES)})
    return _state(old, len(old["shared_anchor"]), k)


def upgrade_statistics(version: int, values: Any, d: int, k: int) -> State:
    """0.3 put those keys' values end to end, after a few more."""
    if version != 1:
        raise ValueError("this PCALayer was saved by a later gpupca; upgrade gpupca")
    shapes = {"shares": (k,), "origin": (2,), "anchor": (d,), "offset": (d,), "scatter": (d, d)}
    old = {}
    for name in ("steps", "shares", "fault", "origin", *OPTIONS, *TALLIES):
        size = int(np.prod(shape := shapes.get(name.rpartition("_")[2], ())))
        old[name], values = values[:size].reshape(shape).copy(), values[size:]
    return _state(old, d, k)


def with_dwarfing(values: Any) -> Any:
    """Format 2 lacked only that number."""
    return np.insert(values, 13, 1.0)


def upgrade_pickle(state: State) -> State:
    state = {"dim": -1, "solve_every": None, "momentum": None, "_is_zca": False} | state
    buffers, options, kept = state["_buffers"], vars(state["_options"]), vars(state["_statistics"])
    for name in ("solved", "folded"):
        buffers.setdefault(name, buffers["weight"].new_tensor(float(state[f"_{name}"])))
    buffers.update(statistics=None, fill=None, normalize=None)
    is_zca, eps = state.pop("_is_zca"), state.pop("_eps")
    old = options | {"eps": eps, "whiten": options["whiten"] + is_zca}
    old |= {name: state[f"_{name}"] for name in ("steps", "shares") if f"_{name}" in state}
    old |= {"origin": kept.get("origin", (0, 1)), "fault": kept.get("is_spoilt", False)}
    for part in ("shared", "local", "_restored"):
        tally = _arrays(kept[part][1]) if kept.get(part) else {}
        fade = 1.0 if part == "local" else kept.get("_kept", 1.0)
        tally |= {name: tally[name] * fade for name in ("weight", "scatter") if name in tally}
        old |= {f"{part}_{name}": value for name, value in tally.items()}
    statistics = _state(old, state["n_features"], state["n_components"])
    if (scale := state.get("_scale")) is not None:
        statistics["scale"] = scale
    today = {**options, "eps": eps, "whiten": "zca" if is_zca else options["whiten"]}
    return state | {"_options": today, "_statistics": statistics, "process_group": None}


def _arrays(tensors: Mapping[str, Any]) -> State:
    return {name: value.cpu().double().numpy().copy() for name, value in tensors.items()}


def _state(old: State, d: int, k: int) -> State:
    def sums(part: str) -> State | None:
        if not old.get(f"{part}_weight"):
            return None
        found = {name: old[f"{part}_{name}"] for name in SUMS}
        numbers = {name: float(found[name]) for name in SUMS[-2:]}
        return found | numbers | {"count": int(found["count"])}

    shared, (rank, ranks) = sums("shared"), old.get("origin", (0, 1))
    scale = np.full(d, np.nan if old["standardize"] else 1.0)  # which was not stored
    if old["standardize"] and shared and shared["weight"] > old["ddof"]:
        variance = shared["scatter"].diagonal() / (shared["weight"] - old["ddof"])
        scale = np.sqrt(np.where(variance > 0, variance, 1.0))
    own, restored = sums("local"), sums("_restored")
    return {name: float(old.get(name, 0)) for name in (*OPTIONS, "steps", "fault")} | {
        "is_mid_step": False,
        "rank": rank,
        "ranks": ranks if own or restored else 1,
        "skipped": sum(int(value) for name, value in old.items() if name.endswith("_skipped")),
        "shares": np.full(k, np.nan) if old.get("shares") is None else old["shares"],
        "scale": scale,
        "shared": shared,
        "own": own,
        "more": restored,
        "may_be_partial": True,  # their steps did not join the ranks, so no more was to be had
    }
