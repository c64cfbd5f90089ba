"""A job's contenders raced and judged, and the results set beside an earlier run's."""

import json
import math
import statistics
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gpupca.base.dtypes import HostArray, named
from gpupca.bench.jobs import JOBS, Job
from gpupca.bench.timing import Race

OURS = "gpupca"  # how its lines' names begin
MOST_ROUNDS = 8
DRIFT = 0.1  # how far two runs may differ beyond what their own rounds show

Record = dict[str, Any]  # as in the JSON


def measure(job: Job, X: HostArray, seconds: float, least: int = 1) -> Iterator[Record]:
    """Rounds go on for about `seconds`, and gpupca has at least `least` of them."""
    race = Race(seconds / len(job.contenders), X.nbytes // 4)
    rows: dict[str, Any] = {}
    errors: dict[str, float] = {}
    for number in range(MOST_ROUNDS):
        for name in list(errors if number else job.contenders):
            run, place, *_ = job.contenders[name]
            try:
                rows[name] = rows[name] if number else place(X)
                race.round({name: partial(run, rows[name])}, least if name.startswith(OURS) else 1)
                errors[name] = errors[name] if number else job.error(race.results[name])
                if not math.isfinite(errors[name]):
                    raise ValueError("its answer is not finite")
            except Exception as error:  # a broken install or a full card costs no other figure
                errors.pop(name, None)
                warnings.warn(f"{name} is left out: {error!r:.200}", stacklevel=1)
    # The first round pays for first uses, so is left out where it can be spared.
    times = {name: race.times[name][len(race.times[name]) > 3 :] for name in errors}
    medians = {name: statistics.median(own) for name, own in times.items()}
    peers = {name: job.contenders[name].device for name in errors if not name.startswith(OURS)}
    for name, own in times.items():
        alike = [peer for peer in peers if peers[peer] == job.contenders[name].device]
        peer = min(alike or peers, key=medians.__getitem__, default=None)
        yield {
            "rows": len(X),
            "contender": name,
            "seconds": medians[name],
            "rounds": len(own),
            "spread": (max(own) - min(own)) / medians[name] if len(own) > 1 else None,
            "rows_per_second": len(X) / medians[name],
            "error": errors[name],
            "ratio": medians[peer] / medians[name] if peer else None,
            "peer": peer,
            "method": job.contenders[name].method,
        }


def read_report(path: Path) -> Record:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        report: Record = {"job": "fit"} | json.loads(path.read_bytes())  # 0.3 had no other job
        counts = [report["columns"], report["components"], len(report["results"])]
        for line in report["results"]:
            counts += [line["rows"] - 1, line["rounds"], len(line["contender"].strip())]
            if not (0 < line["seconds"] < math.inf and 0 <= (line["spread"] or 0) < math.inf):
                raise ValueError
        _facts(report), named(report["dtype"])  # each raises if it is damaged
        if report["job"] in JOBS and all(type(n) is int and n > 0 for n in counts):
            return report
    raise ValueError(f"{path} is not a report that `gpupca bench --json` wrote")


def compared(old: Record, new: Record) -> Record:
    """What differs between two runs; and each line's new time over its old, with the noise."""
    earlier, changes = {(line["rows"], line["contender"]): line for line in old["results"]}, []
    for now in new["results"]:
        if was := earlier.get((now["rows"], now["contender"])):
            # Under three rounds say little of their spread, which is then taken as 100% or more.
            noise = DRIFT + sum(max(r["spread"] or 0, r["rounds"] < 3) for r in (was, now)) / 2
            ratio = now["seconds"] / was["seconds"]
            line = {name: now[name] for name in ("rows", "contender")}
            verdict = "slower" if ratio > 1 else "quicker"
            verdict = verdict if max(ratio, 1 / ratio) > 1 + noise else "within noise"
            changes.append(line | {"time_ratio": ratio, "noise": noise, "verdict": verdict})
    a, b = _facts(old), _facts(new)
    differences = [f"{n}: {a.get(n)} → {b.get(n)}" for n in a | b if a.get(n) != b.get(n)]
    return {"differences": differences, "changes": changes}


def _facts(report: Record) -> Record:
    facts = {"data": report["data"], **report["machine"]}
    return {**facts.pop("packages"), **facts}
