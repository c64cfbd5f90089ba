"""A container's limits, and stopping threads."""

import math
import os
import threading

import numpy as np
import pytest
import threadpoolctl

import gpupca
from gpupca.backends.cpu import limits, threads

V1, V2 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n", "0::/job/step\n"


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Lays out a hierarchy, on a host of 64 cores."""
    monkeypatch.setattr(limits, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "HIERARCHY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "_HOST_CORES", 64)

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        limits.cores.cache_clear()
        limits.memory.cache_clear()

    yield lay_out
    limits.cores.cache_clear()
    limits.memory.cache_clear()


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 64, math.inf),
        ({"own": V2, "cpu.max": "max 100000\n", "memory.max": "max\n"}, 64, math.inf),
        ({"own": V2, "cpu.max": "150000 100000\n", "memory.max": "1000\n"}, 2, 1000),
        ({"own": V2, "job/cpu.max": "3 1", "job/step/cpu.max": "8 1"}, 3, math.inf),
        ({"own": V2, "job/memory.max": "9000", "job/step/memory.max": "7000"}, 64, 7000),
        ({"own": V1, "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 64, math.inf),
        ({"own": V1, "cpu/job/cpu.cfs_quota_us": "5", "cpu/job/cpu.cfs_period_us": "10"}, 1, None),
        ({"own": V1, "memory/memory.limit_in_bytes": "5000"}, 64, 5000),
    ],
)
def test_the_tightest_group_counts(cgroup, files, cores, memory):
    cgroup(files)
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (limits.cores(), limits.memory()) == (cores, min(memory or math.inf, host))


def test_a_fit_keeps_to_them(cgroup, rng, monkeypatch):
    cgroup({"own": V2, "cpu.max": "1 1", "memory.max": str(10**6)})
    seen, eigh = [], np.linalg.eigh

    def watched(matrix):
        seen.extend(threads._blas_threads().values())
        return eigh(matrix)

    monkeypatch.setattr(np.linalg, "eigh", watched)
    with threadpoolctl.threadpool_limits(2, "blas"):
        gpupca.PCA().fit(rng.random((50, 8)))
        assert (threads.available(), set(seen)) == (1, {1})
        assert set(threads._blas_threads().values()) == {2}
    with pytest.raises(MemoryError, match="300 × 300 covariance"):
        gpupca.PCA().fit(rng.random((500, 300)))


@pytest.mark.parametrize("interrupted", [0, 2])
def test_an_interrupt_ends_every_worker_at_its_next_task(interrupted):
    done, all_here, busy = [], threading.Barrier(3, timeout=30), set()

    def work(worker, task):
        if worker != interrupted:
            busy.add(worker)
        if task == 0:
            all_here.wait()
        if worker == interrupted:
            raise KeyboardInterrupt
        done.append(threading.Event().wait(0.01))
        busy.discard(worker)

    with pytest.raises(KeyboardInterrupt):
        threads.run_workers(work, range(3), [range(1000)] * 3)
    assert len(done) < 1000
    assert not busy
