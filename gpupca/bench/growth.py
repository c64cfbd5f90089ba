"""The job of `gpupca bench`: every contender's fit, on more and more rows."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpupca.bench.contenders import BASELINE, Contender
from gpupca.bench.rows import true_variances, variance_error
from gpupca.bench.timing import Race
from gpupca.dtypes import Array

MOST_ROUNDS = 7
WARM_UP_ROWS = 2000


@dataclass(frozen=True)
class Result:
    rows: int
    contender: str
    seconds: float  # the median
    rounds: int
    rows_per_second: float
    ratio: float | None  # of speed, to the baseline's; None if that failed
    error: float


def usual_sizes(most: int) -> list[int]:
    """Powers of ten from 10,000, and then `most`."""
    return [*(10**power for power in range(4, 12) if 2 * 10**power <= most), most]


def measure(
    contenders: Iterable[Contender], X: Array, sizes: Sequence[int], k: int, seconds: float
) -> Iterator[list[Result]]:
    """The results at each size. Rounds are repeated for about `seconds` in all."""
    deadline, running = time.monotonic() + seconds, list(contenders)
    for contender in list(running):  # the first fit pays for imports, and for starting CUDA
        with _dropped_on_failure(contender, running):
            contender.fit(contender.place(X[: min(sizes[0], max(WARM_UP_ROWS, k))]), k)
    for at, n in enumerate(sizes):
        # Larger sizes need more of the time, but small ones are noisier, and need more rounds.
        share = n**0.5 / sum(size**0.5 for size in sizes[at:])
        yield _at_size(running, X[:n], k, share * (deadline - time.monotonic()))


def _at_size(running: list[Contender], X: Array, k: int, seconds: float) -> list[Result]:
    deadline, truth = time.monotonic() + seconds, true_variances(X, k)
    race = Race(patience=seconds / max(len(running), 1))
    jobs: dict[str, Callable[[], Any]] = {}
    for rounds in range(MOST_ROUNDS):
        if rounds and time.monotonic() > deadline:
            break
        for contender in list(running):
            with _dropped_on_failure(contender, running):
                if not rounds:
                    jobs[contender.name] = partial(contender.fit, contender.place(X), k)
                race.round({contender.name: jobs[contender.name]})
    medians = {contender.name: race.median(contender.name) for contender in running}
    return [
        Result(
            len(X),
            name,
            median,
            len(race.times[name]),
            len(X) / median,
            medians[BASELINE] / median if BASELINE in medians else None,
            variance_error(race.results[name], truth),
        )
        for name, median in medians.items()
    ]


@contextmanager
def _dropped_on_failure(contender: Contender, running: list[Contender]) -> Iterator[None]:
    """A broken install, or a card without room, should not cost the other figures."""
    try:
        yield
    except Exception as error:
        running.remove(contender)
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        warnings.warn(f"{contender.name} is left out from here: {reason}", stacklevel=1)


def draw(results: Sequence[Result], title: str, *, ax: Any) -> None:
    names = dict.fromkeys(result.contender for result in results)
    for name in names:
        points = [(r.rows, r.rows_per_second / 1e6) for r in results if r.contender == name]
        ax.plot(*zip(*points, strict=True), "o-", label=name)
    ax.set(xscale="log", xlabel="rows", ylabel="million rows a second")
    if any("cuda" in name for name in names):  # a card's line would flatten the others
        ax.set_yscale("log")
    else:
        ax.set_ylim(0, None)
    ax.set_title(title, parse_math=False)
    ax.legend(frameon=False, fontsize="small")
