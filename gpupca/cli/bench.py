"""bench: how fast is it on this machine, and on this data?"""

import json
import re
import time
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

import typer

from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.base import dtypes
from gpupca.base.dtypes import DType, HostArray
from gpupca.bench import contenders, growth, machine
from gpupca.bench.rows import first_rows, made_up, repeated
from gpupca.cli import sheet
from gpupca.cli.common import Device, Json, Key, Plot, open_inputs, readable_size, whole_numbers
from gpupca.cli.outputs import Force
from gpupca.inputs import as_rows
from gpupca.io.files import Files
from gpupca.io.readers.choice import Request

USUAL_COLUMNS = 384
USUAL_ROWS = 10**7
USUAL_PRODUCTS = 500_000 * USUAL_COLUMNS**2  # a few seconds for each contender on two cores
USUAL_VALUES = 200_000_000
LINE = "{:>11}  {:<25}{:>8}{:>8}{:>15}{:>7}{:>9}{:<2}{}"
HEADING = "rows", "", "seconds", "spread", "rows a second", "error", "ratio", "", "method"
BYTES_PER_VALUE = 16  # the rows, and the copies that the peers make of them


def bench(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT...]", help="Files, folders or globs; else made-up rows."),
    ] = None,
    rows: Annotated[
        str | None,
        typer.Option(help="The sizes to try, as 10000,1000000. Too few rows are repeated."),
    ] = None,
    columns: Annotated[
        int | None, typer.Option(min=1, max=16_384, help=f"Of made-up rows; {USUAL_COLUMNS}.")
    ] = None,
    dtype: Annotated[
        Literal["float64", "float32", "float16", "bfloat16", "uint8", "int8"] | None,
        typer.Option(case_sensitive=False, help="By default the input's, or float32."),
    ] = None,
    components: Annotated[
        int, typer.Option("--components", "-k", min=1, help="How many to keep, at most.")
    ] = 64,
    seconds: Annotated[float, typer.Option(min=0, help="How long to go on repeating.")] = 50,
    as_json: Json = False,
    plot: Plot = None,
    force: Force = False,
    key: Key = None,
    device: Device = "auto",
    *,
    request: Request,
) -> None:
    """Time a fit on each device, beside the other libraries that are installed."""
    start = time.monotonic()
    sheet.check(plot, force)
    if inputs and columns:
        raise ValueError("--columns is for made-up rows; an input has its own")
    sizes = None if rows is None else _parse_rows(rows)
    backends = dispatch.working(device)
    data = open_inputs(inputs, key, request) if inputs else None
    X, origin, distinct = _rows(data, sizes, columns, dtypes.named(dtype) if dtype else None)
    sizes = sizes or growth.usual_sizes(len(X))
    k = min(components, X.shape[1], sizes[0])
    job = f"{X.shape[1]:,} {X.dtype} columns, k={k}"

    entrants, pinned = list(contenders.installed(backends)), machine.pinned_blas()
    if data and not dtype:
        entrants += contenders.from_files(backends, as_rows(data), distinct)

    results: list[growth.Result] = []
    if not as_json:
        print(*machine.in_words(machine.facts()), sep="\n")
        print(f"\nFit of {origin}, {job}\n\n{LINE.format(*HEADING)}")
    remaining = seconds - (time.monotonic() - start)
    for found in growth.measure(entrants, X, sizes, k, remaining):
        results += found
        if not as_json:
            print(*(_line(result, bool(pinned)) for result in found), "", sep="\n", flush=True)
    if as_json:
        described = {"data": origin, "columns": X.shape[1], "dtype": X.dtype.name, "components": k}
        figures = {"machine": machine.facts(), "results": list(map(asdict, results))}
        print(json.dumps(described | figures | {"warning": pinned}, indent=2))
    else:
        print("spread: from the quickest round to the slowest, over the median")
        if any(result.rounds == 1 for result in results):
            print("  Lines without one ran only once, and may be far off; raise --seconds")
        print("error: the largest relative error of a variance, against float64")
        print(f"ratio: speed over {contenders.BASELINE}'s quickest exact solver, on rows in memory")
        if pinned:
            print(f"*: {pinned}")
    if plot:
        sheet.save(plot, [partial(growth.draw, results, f"Fit of {job}")])
    if not any(result.contender.startswith("gpupca") for result in results):
        raise typer.Exit(1)


def _parse_rows(text: str) -> list[int]:
    if re.search(r",0\d\d\b", text):
        raise ValueError(f"--rows takes sizes without separators, as in 10000,100000; not {text!r}")
    sizes = whole_numbers(text, "--rows", "10000,100000")
    if sizes[0] < 2:
        raise ValueError(f"timing a fit takes at least 2 rows, not {sizes[0]}")
    return sizes


def _rows(
    data: Files | None, sizes: list[int] | None, columns: int | None, dtype: DType | None
) -> tuple[HostArray, str, int]:
    """Enough for the largest size; what they are; and how many come before any is repeated."""
    d = max(1, data.shape[1]) if data else columns or USUAL_COLUMNS
    room = CPU.memory() // (BYTES_PER_VALUE * d)
    usual = min(USUAL_ROWS, USUAL_PRODUCTS // d**2, USUAL_VALUES // d, room / 2)
    n = sizes[-1] if sizes else max(2, int(float(f"{usual:.0e}")))
    if (needed := BYTES_PER_VALUE * n * d + 48 * d * d) > CPU.memory():
        raise MemoryError(
            f"timing {n:,} × {d:,} would need {readable_size(needed)}, but this machine has "
            f"{readable_size(CPU.memory())}; ask for fewer rows or columns"
        )
    if data is None:
        return made_up(n, d, 1, dtypes.FLOAT32 if dtype is None else dtype), "made-up rows", n
    X = first_rows(as_rows(data), n, dtype)
    if sizes and n > len(X):
        return repeated(X, n), f"the input's {len(X):,} rows, repeated", len(X)
    return X, "the input's first rows", len(X)


def _line(result: growth.Result, is_pinned: bool) -> str:
    return LINE.format(
        f"{result.rows:,}",
        result.contender,
        f"{result.seconds:.4f}",
        "" if result.spread is None else f"{result.spread:.0%}",
        f"{result.rows_per_second:,.0f}",
        f"{result.error:.0e}",
        "" if result.ratio is None else f"{result.ratio:.2f}×",
        "*" if is_pinned else "",
        " on ".join(filter(None, (result.method, result.blas))),
    ).rstrip()
