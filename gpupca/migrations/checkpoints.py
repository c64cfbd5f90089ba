"""A layer's `state_dict` from before 0.3, which gave each of the statistics a key."""

import math
from collections.abc import Mapping
from typing import Any


def upgrade_state_dict(
    state_dict: dict[str, Any], prefix: str, own: Mapping[str, Any], dtype: Any
) -> dict[str, Any] | None:
    """Takes such keys out, and gives their values in the form of `own`. None if there are none."""
    if prefix + "shared_scatter" not in state_dict:
        return None
    for name in (prefix + "solved", prefix + "folded"):  # they were flags, and are now buffers
        state_dict[name] = state_dict[name].to(dtype)
    added = {"steps": 0.0, "shares": math.nan, "is_invalid": 0.0, "origin": 1.0}
    found = {name: own[name].new_full(own[name].shape, value) for name, value in added.items()}
    found["origin"][0] = 0
    return {
        name: found[name] if name in found else state_dict.pop(prefix + name).cpu().double()
        for name in own
    }
