"""The hardware and software that a figure depends on."""

import os
import platform
import re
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
PINNED = "OPENBLAS_CORETYPE holds the peers to {}, which may flatter gpupca; unset it"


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
        "blas": sorted(_blas(pool) for pool in threadpool_info() if pool["user_api"] == "blas"),
        "pinned_blas": os.environ.get("OPENBLAS_CORETYPE"),
        "gpus": report.cards(),
    }


def in_words(facts: dict[str, Any]) -> list[str]:
    packages = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
    return [
        f"gpupca {facts['gpupca']}, Python {facts['python']}, {packages}",
        f"processor: {facts['processor']}, using {facts['threads']} of {facts['cores']} threads",
        f"BLAS: {'; '.join(facts['blas']) or 'unknown'}",
        *([PINNED.format(facts["pinned_blas"])] if facts["pinned_blas"] else []),
        f"CPU kernel: {facts['kernel']}",
        *facts["gpus"],
    ]


def _blas(pool: dict[str, Any]) -> str:
    kernel = f"{pool['internal_api']} {pool.get('architecture') or pool['version']}"
    return f"{Path(pool['filepath']).parent.name}: {kernel}, {pool['num_threads']} threads"


def _processor() -> str:
    with suppress(OSError):  # on Linux, `platform` gives only the architecture
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8")):
            return model[1]
    return platform.processor() or platform.machine()
