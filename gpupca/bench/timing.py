"""Contenders timed in turn, so that a noisy machine slows them all alike."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

PAUSE = 0.15  # lets the last library's idle threads stop spinning


class Race:
    """A job that has used `patience` seconds, and had its `least` rounds, sits out the rest."""

    def __init__(self, patience: float, output_bytes: int = 0) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)
        self.results: dict[str, Any] = {}
        self._patience, self._output_bytes = patience, output_bytes

    def rest(self) -> None:
        time.sleep(PAUSE)
        # A virtual machine takes idle pages back, and whoever touches them next pays for it.
        np.ones(2 * self._output_bytes, np.uint8)

    def round(self, jobs: Mapping[str, Callable[[], Any]], least: int = 1) -> None:
        for name, job in jobs.items():
            times = self.times[name]
            if len(times) >= least and sum(times) + PAUSE * len(times) > self._patience:
                continue
            self.results[name] = None  # the last result's memory is free for this one
            self.rest()
            start = time.perf_counter()
            self.results[name] = job()
            times.append(time.perf_counter() - start)
