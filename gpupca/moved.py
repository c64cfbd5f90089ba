"""Where the classes that old pickles name are now. Their old modules stay importable by this."""

import importlib
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "basis.Basis": "solve.basis.Basis",
    "compression.design.Design": "compression.layouts.Unpickled",
    "estimator.PCA": "model.estimator.PCA",
    "fitted.Fitted": "model.fitted.Fitted",
    "moments.Moments": "gather.moments.Moments",
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (path := MOVED.get(f"{self.__name__}.{name}".removeprefix("gpupca."))) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, name = f"gpupca.{path}".rpartition(".")
        return getattr(importlib.import_module(module), name)


def install() -> None:
    for path in MOVED:
        module = f"gpupca.{path}".rpartition(".")[0]
        sys.modules[module] = _OldModule(module)
