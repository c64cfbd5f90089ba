"""Runs the GPU benchmark for gpu.sh. Each record is printed and written as soon as it is made."""

import argparse
import json
import platform
import time
import traceback
from pathlib import Path

import numpy as np
import torch

import gpupca
from benchmarks.gpu_jobs import Benchmark
from gpupca.backends.cuda import probe

CARD_LOST = 3  # the exit status on which gpu.sh resumes in a new process


def show(value):
    if isinstance(value, dict):
        return ", ".join(f"{name}: {show(item)}" for name, item in value.items())
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def facts(gpu):
    return {
        "card": gpu.card.model,
        "capability": gpu.card.capability,
        "python": platform.python_version(),
        "versions": {m.__name__: m.__version__ for m in (gpupca, gpu.xp, np, torch)},
        "tuning": vars(gpu.card.tuning),
    }


def records_of(job):
    try:
        yield from job
    except Exception as error:
        traceback.print_exc()
        yield {"job": job.__name__, "failed": repr(error)}


def is_wrong(record):
    """A baseline that fails is no fault of ours."""
    has_failed = "failed" in record and "baseline" not in record
    return has_failed or not record.get("error", 0) <= record.get("allowed error", 0)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sweep", action="store_true", help="try other tile and block sizes")
    parser.add_argument("--tiny", action="store_true", help="only check that this program runs")
    parser.add_argument("--seconds", type=float, default=300, help="start no job after this long")
    parser.add_argument("--jobs", type=int, help="only so many of the first jobs")
    parser.add_argument("--resume", action="store_true", help="pass over the jobs that were begun")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    if isinstance(gpu := probe.find(None), str):
        raise SystemExit(f"no GPU: {gpu}")
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / ("sweep.json" if options.sweep else "gpu.json")
    benchmark, deadline = Benchmark(gpu, options.tiny), time.time() + options.seconds
    jobs = benchmark.jobs(options.sweep)
    result = facts(gpu) | {"jobs not run": len(jobs), "sliced path's fault": None, "records": []}
    if options.resume and path.exists():
        result = json.loads(path.read_text("utf-8"))
    print(show(facts(gpu)))

    def write():  # by a rename, so that a kill leaves a whole file
        result["sliced path's fault"] = result["sliced path's fault"] or gpu.paths.fault
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(result, indent=1, ensure_ascii=False), "utf-8")
        draft.replace(path)

    for job in jobs[len(jobs) - result["jobs not run"] : options.jobs]:
        result["jobs not run"] -= 1
        write()
        for record in records_of(job):
            result["records"].append(record)
            write()
            print(show(record), flush=True)
        try:
            gpu.xp.cuda.Device().synchronize()
            benchmark.free()
        except RuntimeError as error:  # after a bad access, CUDA fails every call of the process
            print(f"the card is lost to this process: {error}")
            raise SystemExit(CARD_LOST) from error
        if time.time() > deadline:
            print(f"out of time, with {result['jobs not run']} jobs not run")
            break
    wrong = [record["job"] for record in result["records"] if is_wrong(record)]
    if wrong := wrong or result["sliced path's fault"]:
        raise SystemExit(f"failures or wrong answers: {wrong}")


if __name__ == "__main__":
    main()
