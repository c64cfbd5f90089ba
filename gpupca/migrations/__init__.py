"""All that reads what earlier releases stored, and gives it in today's form, as plain data.

Models, and codecs without clusters, need nothing here, since those formats are still written.
"""

from typing import Any

from gpupca.migrations import pickles
from gpupca.migrations.checkpoints import upgrade_state_dict, upgrade_statistics, with_dwarfing
from gpupca.migrations.old_names import install

__all__ = [
    "current",
    "install",
    "stamped",
    "upgrade_state_dict",
    "upgrade_statistics",
    "with_dwarfing",
]

KEY, VERSION = "_gpupca_format", 1  # of the state in a pickle. Up to 0.3 there was none.


def stamped(state: dict[str, Any]) -> dict[str, Any]:
    return state | {KEY: VERSION}


def current(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of what a pickle holds for the public class of this name."""
    state = dict(state)
    if (version := state.pop(KEY, 0)) > VERSION:
        raise ValueError(f"this {kind} was pickled by a later gpupca; upgrade gpupca")
    return state if version else pickles.UPGRADES[kind](state)
