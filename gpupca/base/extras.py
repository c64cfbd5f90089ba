"""Optional dependencies."""

import importlib
from typing import Any


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in a clone of gpupca'


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module} ({error}): run {install_command(extra)}") from error
