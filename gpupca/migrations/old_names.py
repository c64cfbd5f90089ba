"""Pickles up to 0.3 name internal classes. Those that have gone are given stand-ins."""

import importlib
import sys
from types import ModuleType
from typing import Any

from gpupca.migrations.pickles import Fields, as_tuple, data_set

# Each is a stand-in, or the name of a public class.
OLD_NAMES: dict[str, dict[str, Any]] = {
    "basis": {"Basis": Fields},
    "compression.design": {"Design": Fields},
    "estimator": {"PCA": "PCA"},
    "fitted": {"Fitted": Fields},
    "io.dataset": {"Dataset": data_set, "_opened_again": data_set},
    "model.preparation": {"Preparation": Fields},
    "moments": {"Moments": "Moments"},
    "solve": {"Options": Fields},
    "torch.statistics": {"Statistics": Fields, "_unpickled": as_tuple},
}


def install() -> None:
    """After the package's own modules have been imported."""
    for path, names in OLD_NAMES.items():

        def find(name: str, names: dict[str, Any] = names) -> Any:
            if (found := names.get(name)) is None:
                raise AttributeError(name)
            is_public = isinstance(found, str)
            return getattr(importlib.import_module("gpupca"), found) if is_public else found

        module = sys.modules.setdefault(f"gpupca.{path}", ModuleType(f"gpupca.{path}"))
        vars(module)["__getattr__"] = find
