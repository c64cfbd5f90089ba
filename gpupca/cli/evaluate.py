"""evaluate: what does each size cost in search quality, and which is enough?"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import gpupca
from gpupca.cli import sheet
from gpupca.cli.common import (
    Device,
    Inputs,
    Json,
    Key,
    Plot,
    names_of,
    open_inputs,
    readable_size,
    share_of,
    whole_numbers,
)
from gpupca.cli.index_options import (
    Clusters,
    MetricOption,
    clusters_of,
)
from gpupca.cli.outputs import Force
from gpupca.cli.reading import reading
from gpupca.compression import recall, rerank
from gpupca.io.readers.choice import Request


def evaluate(
    inputs: Inputs,
    sizes: Annotated[
        str | None,
        typer.Option("--bytes", help="The sizes to try: 32,64,96, or less for narrow rows."),
    ] = None,
    metric: MetricOption = None,
    queries: Annotated[
        str,
        typer.Option(help="How many rows to hold out, at most a tenth; or a file of real queries."),
    ] = "1000",
    max_rows: Annotated[
        int, typer.Option(min=10, help="Search a random sample of at most this many rows.")
    ] = 1_000_000,
    as_json: Json = False,
    plot: Plot = None,
    force: Force = False,
    key: Key = None,
    device: Device = "auto",
    wanted: Annotated[
        str | None, typer.Option("--recall", help="Find the fewest bytes that reach this, as 0.95.")
    ] = None,
    dims: Annotated[
        str | None, typer.Option(help="Also try plain float32 vectors of these widths, as 64,128.")
    ] = None,
    clusters: Clusters = "auto",
    dtype: Annotated[
        str | None, typer.Option(help="Also try plain vectors of these: float16,int8,bits.")
    ] = None,
    reranked: Annotated[
        bool, typer.Option("--reranked", help="Aim --recall at the recall after re-ranking.")
    ] = False,
    *,
    request: Request,
) -> None:
    """Measure what each size costs in search quality."""
    sheet.check(plot, force)
    target = None if wanted is None else share_of(wanted)
    if target is not None and not 0 < target <= 1:
        raise ValueError(f"--recall takes a share such as 0.95 or 95%; not {wanted!r}")
    is_count = queries.strip().lstrip("+-").isdecimal()
    if is_count and not 1 <= int(queries) <= recall.MOST_QUERIES:
        raise typer.BadParameter(f"--queries holds out 1 to {recall.MOST_QUERIES:,} rows")
    asked = int(queries) if is_count else open_inputs([queries], key, request, is_main=False)
    with reading(open_inputs(inputs, key, request), "evaluating") as rows:
        report = gpupca.evaluate(
            rows,
            None if sizes is None else whole_numbers(sizes, "--bytes", "32,64,96"),
            metric or "cosine",
            queries=asked,
            recall=target,
            reranked=reranked,
            dims=() if dims is None else whole_numbers(dims, "--dims", "64,128,256"),
            dtypes=names_of(dtype and dtype.lower()),
            clusters=clusters_of(clusters),
            max_rows=max_rows,
            device=device,
        )
    if plot:
        sheet.of_compression(
            plot, gpupca.PCA(ddof=0, precision="fast").fit_moments(report.moments), report
        )
    table = {name: value for name, value in vars(report).items() if name != "moments"}
    print(json.dumps(table, indent=2, default=asdict) if as_json else _table(report, is_count))


def _table(report: recall.Evaluation, held_out: bool) -> str:
    lines = [
        f"{report.rows:,} × {report.columns:,}, {report.metric}: {report.queries:,} "
        f"{'held-out' if held_out else 'given'} queries against {report.searched_rows:,} rows"
    ]
    tables = [("bytes", report.results, 1, ""), (" dims", report.dims, 4, "")]
    tables += [("bytes", results, 1, name) for name, results in report.dtypes.items()]
    for name, results, each, dtype in tables:
        if results:
            lines.append(
                f"{name}       size  variance kept  recall@10  top {rerank.SHORTLIST} re-ranked"
            )
        lines += [
            f"{r.bytes_per_vector // each:>5} {readable_size(r.total_bytes):>10} "
            f"{r.variance_kept:>14.1%} {r.recall:>10.1%} {r.reranked_recall:>18.1%}"
            + (f"  {r.clusters:,} clusters" if r.clusters else "")
            + (f"  {dtype}, {8 * r.bytes_per_vector // recall.BITS[dtype]:,} dims" if dtype else "")
            for r in results
        ]
    if report.wanted_recall is not None:
        wanted = f"recall@10 of {100 * report.wanted_recall:g}%"
        wanted += " after re-ranking" * report.is_reranked
        advice = "" if report.is_reranked else " from the codes alone; search with --rerank"
        lines.append(
            f"{report.fewest_bytes} bytes are the fewest that reach a {wanted}"
            if report.fewest_bytes
            else f"no size reaches a {wanted}{advice}"
        )
    return "\n".join(lines)
