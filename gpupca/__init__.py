"""Exact PCA for many rows, on CUDA or the CPU.

The public names are those in `__all__` here and in the modules diagnostics, plot, torch and dask.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gpupca import diagnostics, migrations
from gpupca.base import forks as _forks
from gpupca.compression.codec import Codec
from gpupca.compression.index.index import Index
from gpupca.compression.recall import evaluate
from gpupca.dataset import Dataset as Dataset
from gpupca.dataset import open_dataset as open
from gpupca.gather.moments import Moments, covariance
from gpupca.loading import load

if TYPE_CHECKING:
    from gpupca.model.estimator import PCA

__version__ = "0.4.0"
__all__ = [
    "PCA",
    "Codec",
    "Index",
    "Moments",
    "covariance",
    "diagnostics",
    "evaluate",
    "load",
    "open",
]

migrations.install()


@_forks.held_off()
def __getattr__(name: str) -> Any:
    """What needs scikit-learn, which is slow to import, or an extra is imported on first use."""
    if name == "PCA":
        globals()[name] = importlib.import_module(f"{__name__}.model.estimator").PCA
        return globals()[name]
    if name in ("dask", "plot", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
