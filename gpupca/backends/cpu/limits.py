"""The cores and memory that this process may use: the host's, or less under a cgroup.

A container, a systemd unit or a Slurm job may be limited by its own group or by any above it.
"""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

OWN_GROUPS, HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def cores() -> int:
    """A quota of 1.5 cores gives 2, since one thread could not use it all."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    shares = [float(allowed or 1)]
    for folder in _groups("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and min(quota) > 0:
            shares.append(quota[0] / quota[1])
    return math.ceil(min(shares))


@functools.cache
def memory() -> float:
    """In bytes."""
    has_size = hasattr(os, "sysconf")
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if has_size else math.inf]
    for folder in _groups("memory"):
        sizes += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(sizes)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and those above it, in either version of cgroups.

    A container sees its own group at the top, whatever path it is told, so some may not exist.
    """
    with suppress(OSError):
        for line in OWN_GROUPS.read_text("utf-8", "surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = HIERARCHY / (controllers and controller), PurePosixPath(name.lstrip("/"))
                yield from (top / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """None for a file that is absent, or that says "max"."""
    try:
        return list(map(int, file.read_bytes().split()))
    except (OSError, ValueError):
        return []


if hasattr(os, "register_at_fork"):  # a worker is often pinned to cores of its own
    os.register_at_fork(after_in_child=cores.cache_clear)
