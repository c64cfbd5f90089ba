"""evaluate: what does each size cost in search quality, and which is enough?"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import gpupca
from gpupca.cli import sheet
from gpupca.cli.common import (
    Clusters,
    Device,
    Inputs,
    Json,
    Key,
    MetricOption,
    Plot,
    clusters_of,
    open_inputs,
    progress,
    readable_size,
    share_of,
    whole_numbers,
)
from gpupca.compression import recall


def evaluate(
    inputs: Inputs,
    sizes: Annotated[
        str | None,
        typer.Option("--bytes", help="The sizes to try: 32,64,96, or less for narrow rows."),
    ] = None,
    metric: MetricOption = "cosine",
    queries: Annotated[
        str,
        typer.Option(help="How many rows to hold out, at most a tenth; or a file of real queries."),
    ] = "1000",
    max_rows: Annotated[
        int, typer.Option(min=10, help="Search a random sample of at most this many rows.")
    ] = 1_000_000,
    as_json: Json = False,
    plot: Plot = None,
    key: Key = None,
    device: Device = "auto",
    wanted: Annotated[
        str | None, typer.Option("--recall", help="Find the fewest bytes that reach this, as 0.95.")
    ] = None,
    dims: Annotated[
        str | None, typer.Option(help="Also try plain float32 vectors of these widths, as 64,128.")
    ] = None,
    clusters: Clusters = None,
) -> None:
    """Measure what each size costs in search quality."""
    sheet.check(plot)
    target = None if wanted is None else share_of(wanted)
    if target is not None and not 0 < target <= 1:
        raise ValueError(f"--recall takes a share such as 0.95 or 95%; not {wanted!r}")
    widths = [] if dims is None else whole_numbers(dims, "--dims", "64,128,256")
    is_count = queries.strip().lstrip("+-").isdecimal()
    if is_count and not 1 <= int(queries) <= recall.MOST_QUERIES:
        raise typer.BadParameter(f"--queries holds out 1 to {recall.MOST_QUERIES:,} rows")
    asked = int(queries) if is_count else open_inputs([queries], key)
    with progress(open_inputs(inputs, key), "evaluating") as rows:
        budgets = [] if target or widths else _usual_sizes(rows.shape[1])
        budgets = budgets if sizes is None else whole_numbers(sizes, "--bytes", "32,64,96")
        trial = recall.Trial(
            rows, metric, device, asked, max_rows, budgets, widths, clusters_of(clusters)
        )
        report = trial.evaluate(target)
    if plot:
        sheet.of_compression(plot, gpupca.PCA(ddof=0).fit_moments(trial.moments), report)
    print(json.dumps(asdict(report), indent=2) if as_json else _table(report, is_count))


def _usual_sizes(width: int) -> list[int]:
    return [32, 64, 96] if width >= 96 else sorted({max(1, width // part) for part in (4, 2, 1)})


def _table(report: recall.Evaluation, held_out: bool) -> str:
    lines = [
        f"{report.rows:,} × {report.columns:,}, {report.metric}: {report.queries:,} "
        f"{'held-out' if held_out else 'given'} queries against {report.searched_rows:,} rows"
    ]
    for name, results, each in (("bytes", report.results, 1), (" dims", report.dims, 4)):
        if results:
            lines.append(
                f"{name}       size  variance kept  recall@10  top {recall.SHORTLIST} re-ranked"
            )
        lines += [
            f"{r.bytes_per_vector // each:>5} {readable_size(r.total_bytes):>10} "
            f"{r.variance_kept:>14.1%} {r.recall:>10.1%} {r.reranked_recall:>18.1%}"
            + (f"  {r.clusters:,} clusters" if r.clusters else "")
            for r in results
        ]
    if report.wanted_recall is not None:
        wanted = f"recall@10 of {100 * report.wanted_recall:g}%"
        lines.append(
            f"{report.fewest_bytes} bytes are the fewest that reach a {wanted}"
            if report.fewest_bytes
            else f"no size reaches a {wanted} from the codes alone; search with --rerank"
        )
    return "\n".join(lines)
