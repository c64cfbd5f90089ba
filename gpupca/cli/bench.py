"""bench: how fast is it on this machine, and on this data?"""

import json
import re
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import HostArray, named
from gpupca.bench import machine, results
from gpupca.bench.jobs import JOBS, Contender
from gpupca.bench.results import OURS, Record
from gpupca.bench.rows import first_rows, head, made_up, repeated
from gpupca.cli import common, sheet
from gpupca.cli.common import Device, Json, Key, Plot, readable_size
from gpupca.cli.outputs import Force
from gpupca.inputs import Rows, as_rows
from gpupca.io.readers.choice import Request

JobName = Literal["fit", "stream", "transform", "compress"]
USUAL_PRODUCTS = 500_000 * 384**2  # a few seconds for each contender's fit on two cores
BYTES_PER_VALUE = 16  # the rows, and the copies that the peers make of them
MADE_UP = "made-up rows: Gaussian about {}, with variances that fall as 1/j along random axes"
LINE = "{:>11}  {:<29}{:>8}{:>7}{:>11}{:>15}{:>9}{:>8}  {}"
HEADING = "rows", "", "seconds", "rounds", "spread", "rows a second", "error", "ratio", "method"
LEGEND = """spread: from the quickest round to the slowest, over the median
error: {}
ratio: speed over the quickest peer's, of those with their rows on the same device
"""
CHANGE = "{rows:>11,}  {contender:<29}{time_ratio:>7.2f}× the time, noise {noise:.0%}: {verdict}"


def bench(
    inputs: Annotated[
        list[str] | None, typer.Argument(metavar="[INPUT...]", help="By default, made-up rows.")
    ] = None,
    job: Annotated[JobName | None, typer.Option(help="What to time; fit by default.")] = None,
    rows: Annotated[str | None, typer.Option(help="The sizes to try, as 10000,1000000.")] = None,
    columns: Annotated[int | None, typer.Option(min=1, help="Of made-up rows; 384.")] = None,
    dtype: Annotated[
        Literal["float64", "float32", "float16", "bfloat16", "uint8", "int8"] | None,
        typer.Option(case_sensitive=False, help="By default the input's, or float32."),
    ] = None,
    components: Annotated[
        int | None, typer.Option("--components", "-k", min=1, help="64; for compress, the bytes.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to go on repeating.")] = 50,
    compare: Annotated[Path | None, typer.Option(help="Fail if slower than this JSON.")] = None,
    as_json: Json = False,
    plot: Plot = None,
    force: Force = False,
    key: Key = None,
    device: Device = "auto",
    *,
    request: Request,
) -> None:
    """Time a job on each device, beside the other libraries that are installed."""
    deadline, old = time.monotonic() + seconds, results.read_report(compare) if compare else {}
    sheet.check(plot, force)
    if inputs and columns:
        raise ValueError("--columns is for made-up rows; an input has its own")
    name, backends = job or old.get("job", "fit"), dispatch.working(device)
    old_sizes = sorted({line["rows"] for line in old.get("results", ())})
    sizes = old_sizes if rows is None else _parse_rows(rows)
    files = as_rows(common.open_inputs(inputs, key, request)) if inputs else None
    d = max(1, files.shape[1]) if files else columns or old.get("columns", 384)
    X, origin = _rows(files, name, sizes, d, dtype or (None if files else old.get("dtype")))
    sizes = sizes or [*(10**p for p in range(4, 12) if 2 * 10**p <= len(X)), len(X)]
    k = min(components or old.get("components", 64), X.shape[1], sizes[0])
    report: Record = {"job": name, "columns": X.shape[1], "dtype": X.dtype.name, "components": k}
    if old and not (report.items() <= old.items() and {*sizes} & {*old_sizes}):
        was = {setting: old[setting] for setting in report}
        raise ValueError(f"{compare} is of {was}, rows {old_sizes}; not {report}, rows {sizes}")

    show = partial(print, sep="\n", flush=True, file=sys.stderr if as_json else None)
    first = JOBS[name](few := X[: min(sizes[0], max(500, k))], k, backends)
    title, lines, has_failed = f"{first.title}, of {X.shape[1]:,} {X.dtype} columns", [], False
    show(title, origin, "", LINE.format(*HEADING))
    for contender in first.contenders.values():  # to pay for imports, and for starting CUDA
        with suppress(Exception):
            contender.run(contender.place(few))
    for at, n in enumerate(sizes):
        sized = JOBS[name](part := repeated(X, n), k, backends)
        if files and name == "fit" and not dtype and n <= len(X):
            for own in (f"{OURS} {backend.name}" for backend in backends):
                reading = Contender(sized.contenders[own].run, lambda X: head(files, len(X)))
                sized.contenders[f"{own} from files"] = reading
        # Larger sizes need more of the time, but small ones are noisier, and need more rounds.
        share = n**0.5 / sum(size**0.5 for size in sizes[at:]) * (deadline - time.monotonic())
        lines += (found := list(results.measure(sized, part, share, least=4 if old else 1)))
        missing = sized.contenders.keys() - {line["contender"] for line in found}
        has_failed |= any(own.startswith(OURS) for own in missing)
        show(*map(_line, found), "")
    report |= {"data": origin, "machine": machine.facts(), "results": lines}  # peers' BLAS too
    show(LEGEND.format(first.error_is), *machine.in_words(report["machine"]))
    if old:
        report |= results.compared(old, report)
        has_failed |= _is_slower(report, show)
    if as_json:
        print(json.dumps(report, indent=2))
    if plot:
        sheet.save(plot, [partial(_draw, lines, title)])
    raise typer.Exit(int(has_failed))


def _is_slower(report: Record, show: Any) -> bool:
    differences = map(common.printable, report["differences"] or ["the same machine and versions"])
    show("\nFrom the earlier run:", *differences, "", *map(CHANGE.format_map, report["changes"]))
    if not (verdicts := [c["verdict"] for c in report["changes"] if OURS in c["contender"]]):
        common.say("error", "the earlier run has none of these lines of gpupca's; see --device")
    return not verdicts or "slower" in verdicts


def _parse_rows(text: str) -> list[int]:
    if re.search(r",0\d\d\b", text):
        raise ValueError(f"--rows takes sizes without separators, as in 10000,100000; not {text!r}")
    if (sizes := common.whole_numbers(text, "--rows", "10000,100000"))[0] < 2:
        raise ValueError(f"timing takes at least 2 rows, not {sizes[0]}")
    return sizes


def _rows(
    files: Rows | None, job: str, sizes: list[int], d: int, dtype: str | None
) -> tuple[HostArray, str]:
    """As many as the largest size needs, or as the files have; and what they are."""
    room = CPU.memory() // (2 * BYTES_PER_VALUE * d)
    usual = min(10**4 if job == "compress" else 10**7, USUAL_PRODUCTS // d**2, 2e8 // d, room)
    n = sizes[-1] if sizes else max(2, int(float(f"{usual:.0e}")))
    if (needed := BYTES_PER_VALUE * n * d + 48 * d * d) > CPU.memory():
        lack = f"{readable_size(needed)}, but this machine has {readable_size(CPU.memory())}"
        raise MemoryError(f"timing {n:,} × {d:,} would need {lack}; ask for fewer rows or columns")
    if files is None:
        X = made_up(n, d, dtype=named(dtype or "float32"))
        return X, MADE_UP.format(128 if dtype == "uint8" else 0)
    X = first_rows(files, n, named(dtype) if dtype else None)
    if not sizes or n == len(X):
        return X, "the input's first rows"
    if job == "compress":
        raise ValueError(f"the input has {len(X):,} rows, and copies would be their neighbours")
    return X, f"the input's {len(X):,} rows, repeated"


def _line(line: Record) -> str:
    formats = {"rows": ",", "contender": "", "seconds": ".4f", "rounds": "", "spread": ".0%"}
    formats |= {"rows_per_second": ",.0f", "error": ".2g", "ratio": ".2f", "method": ""}
    shown = {n: "" if line[n] is None else format(line[n], kind) for n, kind in formats.items()}
    return LINE.format(*(shown | {"spread": shown["spread"] or "one sample"}).values()).rstrip()


def _draw(lines: list[Record], title: str, *, ax: Any) -> None:
    for name in dict.fromkeys(line["contender"] for line in lines):
        points = [(r["rows"], r["rows_per_second"] / 1e6) for r in lines if r["contender"] == name]
        ax.plot(*zip(*points, strict=True), "o-", label=name)
    has_card = any("cuda" in line["contender"] for line in lines)  # it would flatten the others
    ax.set(xscale="log", xlabel="rows", ylabel="million rows a second", title=title)
    ax.set(**({"yscale": "log"} if has_card else {"ylim": (0, None)}))
    ax.legend(frameon=False, fontsize="small")
