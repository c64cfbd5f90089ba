"""Optional dependencies."""

import importlib
import sys
from contextlib import nullcontext
from typing import Any

from gpupca.base import forks


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in a clone of gpupca'


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        with nullcontext() if module in sys.modules else forks.held_off():
            return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module} ({error}): run {install_command(extra)}") from error


class _Deferred:
    """An optional module, which is imported when it is first used."""

    def __init__(self, module: str, extra: str) -> None:
        self._source = module, extra
        self._module: object = self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as copy, pickle and inspect ask for
            raise AttributeError(name)
        if sys.modules.get(self._source[0]) is not self._module:  # `require` is slow in a loop
            self._module = require(*self._source)
        return getattr(self._module, name)


pa: Any = _Deferred("pyarrow", "formats")
pc: Any = _Deferred("pyarrow.compute", "formats")
pq: Any = _Deferred("pyarrow.parquet", "formats")
h5py: Any = _Deferred("h5py", "formats")
pl: Any = _Deferred("polars", "formats")
arrow_csv: Any = _Deferred("pyarrow.csv", "formats")
arrow_dataset: Any = _Deferred("pyarrow.dataset", "formats")
arrow_json: Any = _Deferred("pyarrow.json", "formats")
aiohttp: Any = _Deferred("aiohttp", "remote")
fsspec: Any = _Deferred("fsspec", "remote")
deltalake: Any = _Deferred("deltalake", "delta")
