"""compress, decompress and evaluate."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import gpupca
from gpupca.cli import sheet
from gpupca.cli.common import (
    Device,
    Inputs,
    Json,
    Key,
    MetricOption,
    Output,
    Plot,
    load_model,
    open_inputs,
    progress,
    readable_size,
    whole_numbers,
)
from gpupca.compression import recall
from gpupca.compression.codec import decoding_of, encoding_of
from gpupca.compression.maps import BYTES
from gpupca.dtypes import FLOAT32
from gpupca.io.atomic import new_folder
from gpupca.io.writers import write_rows

CODES, CODEC = "codes.npy", "codec.safetensors"


def compress(
    inputs: Inputs,
    output: Output,
    size: Annotated[int, typer.Option("--bytes", min=1, help="For each vector.")] = 96,
    metric: MetricOption = "cosine",
    model: Annotated[Path | None, typer.Option(help="Use this model, and skip the fit.")] = None,
    key: Key = None,
    device: Device = "auto",
) -> None:
    """Compress rows, in order, to a folder of codes.npy and codec.safetensors."""
    data = open_inputs(inputs, key, output, model)
    with new_folder(output, (CODES, CODEC)) as folder:
        if model is None:
            with progress(data, "fitting") as rows:
                codec = gpupca.Codec.fit(rows, size, metric, device=device)
        else:
            codec = gpupca.Codec(load_model(model, device), size, metric)
        codec.save(folder / CODEC)
        with progress(data, "encoding") as rows:
            count = write_rows(folder / CODES, encoding_of(codec).of_batches(rows), size, BYTES)
    print(f"wrote {count:,} codes of {size} bytes ({readable_size(count * size)}) to {output}")


def decompress(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="What `gpupca compress` wrote.")],
    output: Output,
    device: Device = "auto",
) -> None:
    """Decode to an .npy file of float32 rows."""
    codec = gpupca.load(folder / CODEC, device)
    if not isinstance(codec, gpupca.Codec):
        raise ValueError(f"{folder / CODEC} is a model, not a codec")
    data = open_inputs([str(folder / CODES)], None, output, folder / CODEC)
    decoding = decoding_of(codec)
    with progress(data, "decoding") as codes:
        count = write_rows(output, decoding.of_batches(codes), decoding.width, FLOAT32)
    print(f"wrote {count:,} × {decoding.width:,} float32 to {output}")


def evaluate(
    inputs: Inputs,
    sizes: Annotated[
        str | None,
        typer.Option("--bytes", help="The sizes to try: 32,64,96, or less for narrow rows."),
    ] = None,
    metric: MetricOption = "cosine",
    queries: Annotated[
        int, typer.Option(min=1, max=10_000, help="Rows to hold out; at most a tenth are.")
    ] = 1000,
    max_rows: Annotated[
        int, typer.Option(min=10, help="Search a random sample of at most this many rows.")
    ] = 1_000_000,
    as_json: Json = False,
    plot: Plot = None,
    key: Key = None,
    device: Device = "auto",
) -> None:
    """Measure what each size costs in search quality."""
    sheet.check(plot)
    with progress(open_inputs(inputs, key, plot), "evaluating") as rows:
        budgets = (
            _usual_sizes(rows.shape[1])
            if sizes is None
            else whole_numbers(sizes, "--bytes", "32,64,96")
        )
        report, moments, sample = recall.evaluate(rows, budgets, metric, device, queries, max_rows)
    if plot:
        sheet.draw(plot, gpupca.PCA(ddof=0).fit_moments(moments), sample, report.results)
    print(json.dumps(asdict(report), indent=2) if as_json else _table(report))


def _usual_sizes(width: int) -> list[int]:
    return [32, 64, 96] if width >= 96 else sorted({max(1, width // part) for part in (4, 2, 1)})


def _table(report: recall.Evaluation) -> str:
    lines = [
        f"{report.rows:,} × {report.columns:,}, {report.metric}: {report.queries:,} held-out "
        f"queries against {report.searched_rows:,} rows",
        f"bytes       size  variance kept  recall@10  top {recall.SHORTLIST} re-ranked",
    ]
    lines += [
        f"{r.bytes_per_vector:>5} {readable_size(r.total_bytes):>10} {r.variance_kept:>14.1%} "
        f"{r.recall:>10.1%} {r.reranked_recall:>18.1%}"
        for r in report.results
    ]
    return "\n".join(lines)
