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
