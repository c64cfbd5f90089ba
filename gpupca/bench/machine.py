"""The hardware and software that a figure depends on."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

import gpupca
from gpupca.backends import report
from gpupca.backends.cpu import threads
from gpupca.backends.cpu.backend import CPU
from gpupca.native import kernels

PACKAGES = re.compile(r"numpy|scipy|scikit-learn|torch|(cupy|faiss|cuml)(-.*)?")
PIN = "OPENBLAS_CORETYPE"


def facts() -> dict[str, Any]:
    from importlib import metadata

    found = ((package.name or "", package) for package in metadata.distributions())
    versions = {name.lower(): p.version for name, p in found if PACKAGES.fullmatch(name.lower())}
    return {
        "gpupca": gpupca.__version__,
        "python": platform.python_version(),
        "packages": dict(sorted(versions.items())),
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": threads.available(),
        "memory_bytes": CPU.memory() if CPU.memory() < float("inf") else None,
        "kernel": kernels.describe(),
        "blas": [
            f"{Path(pool['filepath']).parent.name}: {_kernel(pool)}, {pool['num_threads']} threads"
            for pool in _blas_pools()
        ],
        "gpus": report.cards(),
    }


def in_words(facts: dict[str, Any]) -> list[str]:
    packages = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
    return [
        f"gpupca {facts['gpupca']}, Python {facts['python']}, {packages}",
        f"processor: {facts['processor']}, using {facts['threads']} of {facts['cores']} threads",
        f"BLAS: {'; '.join(facts['blas']) or 'unknown'}",
        f"CPU kernel: {facts['kernel']}",
        *facts["gpus"],
    ]


def blas_of(package: str) -> str:
    """The library and kernel that take a package's products."""
    if package == "torch" and sys.modules["torch"].backends.mkl.is_available():
        return "mkl"  # it is linked in, where threadpoolctl cannot see it
    own = [pool for pool in _blas_pools() if Path(pool["filepath"]).parent.name.startswith(package)]
    return " and ".join(dict.fromkeys(map(_kernel, own or _blas_pools()))) or "an unknown BLAS"


def pinned_blas() -> str | None:
    """Says so if the environment keeps NumPy's OpenBLAS from the kernel that it would choose."""
    if PIN not in os.environ:
        return None
    program = "from gpupca.bench.machine import blas_of; print(blas_of('numpy'))"
    free = {name: value for name, value in os.environ.items() if name != PIN}
    run = subprocess.run([sys.executable, "-c", program], env=free, capture_output=True, text=True)
    if (natural := run.stdout.strip()) == blas_of("numpy"):
        return None
    return (
        f"{PIN} holds the peers to {blas_of('numpy')}, where they would take "
        f"{natural or 'their own choice'}, so these ratios may flatter gpupca; unset it"
    )


def _blas_pools() -> list[dict[str, Any]]:
    pools = (pool for pool in threadpool_info() if pool["user_api"] == "blas")
    return sorted(pools, key=lambda pool: pool["filepath"])


def _kernel(pool: dict[str, Any]) -> str:
    return f"{pool['internal_api']} {pool.get('architecture') or pool['version']}"


def _processor() -> str:
    with suppress(OSError):  # on Linux, `platform` gives only the architecture
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8")):
            return model[1]
    return platform.processor() or platform.machine()
