"""The state of a public class as 0.1 to 0.3 pickled it, with internal objects in it."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

from gpupca.migrations.checkpoints import State, upgrade_pickle


class Fields:
    """Takes the fields of any object."""


def as_tuple(*values: Any) -> tuple[Any, ...]:
    return values


def data_set(files: Iterable[Any], key: str | None, request: Any = None) -> Any:
    """These were pickled as a call. The first two releases gave only paths and a key."""
    entries = (file if isinstance(file, tuple) else (file,) for file in files)
    state = {
        "files": [(getattr(path, "url", str(path)), *rest) for path, *rest in entries],
        "key": key,
        "request": request._asdict() if request else {},
    }
    data = object.__new__(importlib.import_module("gpupca").Dataset)
    data.__setstate__(state)
    return data


def _pca(state: State) -> State:
    state = {"moments": True, "batch_size": None, "normalize": False, "missing": "raise"} | state
    state |= {"eps": 0.0, "shrinkage": 0.0}
    if state.get("_fitted") is None:
        return state
    old = vars(state["_fitted"])
    preparation = vars(old.get("preparation", Fields()))
    fitted = {
        "columns": vars(old["columns"]),
        "options": vars(old["options"]),
        "device": old["device"],
        "moments": old["moments"],
        "basis": old["solved"] and vars(old["solved"]),
        "fill": preparation.get("fill"),
        "normalize": preparation.get("normalize", False),
    }
    return state | {"_fitted": fitted}


def _codec(state: State) -> State:
    if hasattr(layout := state.get("_layout"), "probed_rows"):  # format 3
        tensors = {name: v for name, v in vars(layout).items() if hasattr(v, "shape") and v.shape}
        groups = {"design": ("metric", "size", "agreement"), "calibration": ("probes", "loss")}
        version, settings = 3, {g: {n: vars(layout)[n] for n in own} for g, own in groups.items()}
    elif layout:
        version, (settings, tensors) = layout.VERSION, layout.contents()
    else:  # one class, with None for the fields that its format lacked
        tensors = {name: v for name, v in vars(state["_design"]).items() if v is not None}
        settings = {"design": {name: tensors.pop(name) for name in ("metric", "size", "agreement")}}
        version = 2 if "gains" in tensors else 1
    file = {"version": version, "settings": settings, "tensors": tensors}
    return file | {"names": state["_columns"].names, "device": state["_device"]}


UPGRADES: dict[str, Callable[[State], State]] = {
    "Codec": _codec,
    "Dataset": dict,
    "Moments": dict,
    "PCA": _pca,
    "PCALayer": upgrade_pickle,
}
