"""compress, add, remove, compact and decompress."""

from typing import Annotated, Any

import numpy as np
import typer

import gpupca
from gpupca.base.dtypes import FLOAT32
from gpupca.base.extras import pa
from gpupca.base.ranges import slices
from gpupca.cli import outputs
from gpupca.cli.common import (
    AS_PATH,
    Device,
    Inputs,
    Keep,
    Key,
    Output,
    Place,
    SkipBadRows,
    load_model,
    names_of,
    open_inputs,
    readable_size,
    say,
)
from gpupca.cli.index_options import (
    Clusters,
    CodesFolder,
    MetricOption,
    Where,
    clusters_of,
    kept_among,
)
from gpupca.cli.outputs import Force
from gpupca.cli.reading import reading
from gpupca.cli.where import expression
from gpupca.compression.codec import decoding_of, features_of
from gpupca.compression.index import store
from gpupca.compression.index.index import changing, remove_where, snapshot_of
from gpupca.compression.index.part import tables_of
from gpupca.compression.refine import Kind
from gpupca.inputs import Kept
from gpupca.io.atomic import check_output
from gpupca.io.listing import is_own
from gpupca.io.readers import ENDINGS
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import ending
from gpupca.io.writers import PARQUET_ENDINGS, write_rows

DECODED_VALUES = 1 << 23


def compress(
    inputs: Inputs,
    output: Output,
    size: Annotated[
        int | None,
        typer.Option("--bytes", min=1, help="For each vector: 96, or fewer for narrow rows."),
    ] = None,
    metric: MetricOption = None,
    model: Annotated[
        Place | None, typer.Option(help="Use this model, and skip the fit.", **AS_PATH)
    ] = None,
    key: Key = None,
    device: Device = "auto",
    keep: Keep = None,
    earlier: Annotated[
        Place | None,
        typer.Option(
            "--codec", help="Use the codec in this file or folder, and skip the fit.", **AS_PATH
        ),
    ] = None,
    clusters: Clusters = "auto",
    refine: Annotated[
        Kind | None,
        typer.Option(help="Also store what the codes leave of the rows, to score hits again by."),
    ] = None,
    skip_bad_rows: SkipBadRows = False,
    force: Force = False,
    *,
    request: Request,
) -> None:
    """Compress rows, in order, to a folder of codes and their codec."""
    if ending(output) in ENDINGS:
        raise ValueError(f"compress writes a folder, so {output} would mislead; drop the ending")
    if isinstance(wanted := clusters_of(clusters), int) and (model or earlier):
        raise ValueError("--clusters needs a fit to the rows; leave out --model and --codec")
    codec = store.read_codec(earlier, device) if earlier else None
    if codec and (
        model or size not in (None, codec.bytes_per_vector) or metric not in (None, codec.metric)
    ):
        raise ValueError(
            f"--codec fixes the codes at {codec.bytes_per_vector} bytes for {codec.metric}; leave "
            "out --bytes, --metric and --model"
        )
    metric = metric or "cosine"
    if codec is None and model is not None:
        codec = gpupca.Codec(load_model(model, device), size, metric)
    request = request._replace(features=features_of(codec) if codec else ())
    data = open_inputs(inputs, key, request, keep=names_of(keep), bad_as_nan=skip_bad_rows)
    check_output(output, [*data.paths, *filter(None, (model, earlier))], is_folder=True)
    store.check_replaceable(output, (), force)
    with reading(data, "compressing") as rows:
        if codec is None:
            index = gpupca.Index.fit(
                rows, size, metric, refine=refine, clusters=wanted, device=device
            )
        else:
            index = gpupca.Index(codec, refine=refine).add(rows)
    index.save(output, overwrite=force)
    codec, count, size = index.codec, len(index), index.codec.bytes_per_vector
    among = f", in {codec.clusters:,} clusters," if codec.clusters else ""
    print(
        f"wrote {count:,} codes of {size} bytes ({readable_size(count * size)}){among} to {output}"
    )


def add(
    folder: CodesFolder,
    inputs: Inputs,
    key: Key = None,
    device: Device = "auto",
    *,
    request: Request,
) -> None:
    """Add rows to a folder of codes. One whose kept `id` is there already replaces the old row."""
    with changing(folder, device) as index:
        before = snapshot_of(index)
        numbers = before.id_name if before.next_row is not None else None  # which it gives itself
        keep = [name for name in kept_among(before, None, folder) if name != numbers]
        data = open_inputs(inputs, key, request, keep=keep, features=features_of(index.codec))
        if own := [path for path in data.paths if is_own(path)]:
            raise ValueError(f"{own[0]} is part of an index, not rows to add to {folder}")
        if data.shape[1]:
            with reading(data, "encoding") as rows:
                index.add(rows)
    count = len(snapshot_of(index).live) - len(before.live)
    replaced = before.count + count - len(index)
    print(
        f"added {count:,} rows to {folder}" + (f"; they replaced {replaced:,}" if replaced else "")
    )


def remove(
    folder: CodesFolder,
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="ID...", help="Of the kept column `id`; without one, row numbers."),
    ] = None,
    where: Where = None,
) -> None:
    """Remove rows from a folder of codes, by their ids or by a kept column."""
    if bool(ids) == bool(where):
        raise typer.BadParameter("give either ids or --where")
    with changing(folder) as index:
        before = snapshot_of(index)
        wanted: list[Any] = ids or []
        if where:
            remove_where(index, expression(where, before))
        elif before.id_dtype.kind == "O":
            index.remove(wanted)
        elif odd := [id for id in wanted if not id.removeprefix("-").isdecimal()]:
            raise ValueError(f"the ids of {folder} are whole numbers, so not {odd[0]!r}")
        else:
            index.remove(map(int, wanted))
    count, left = before.count - len(index), len(index)
    if ids and count < len(set(ids)):
        say("note", f"{len(set(ids)) - count:,} of these ids were not in {folder}")
    print(f"removed {count:,} rows from {folder}; {left:,} are left")


def compact(folder: CodesFolder) -> None:
    """Write a folder of codes again as one part, without its removed and replaced rows."""
    with changing(folder) as index:
        index.compact()
    print(f"{folder} holds {len(index):,} rows")


def decompress(
    folder: CodesFolder,
    output: Output,
    device: Device = "auto",
    keep: Keep = None,
    force: Force = False,
) -> None:
    """Decode to float32 rows, in an .npy file, or in Parquet with the kept columns."""
    found = store.read(folder, device)
    outputs.check(output, "rows", force, [])
    names, columns, width = kept_among(found, keep, folder), None, decoding_of(found.codec).width
    if names and (keep is not None or output.suffix.lower() in PARQUET_ENDINGS):
        schema = pa.schema(map(found.schema.field, names))
        columns = Kept(schema, lambda: tables_of(found.parts, schema, {}, found.live))
    spans = slices(len(found.live), DECODED_VALUES // width)
    blocks = (found.vectors(span.start + np.flatnonzero(found.live[span])) for span in spans)
    count = write_rows(output, filter(len, blocks), width, FLOAT32, columns, kind="rows")
    print(f"wrote {count:,} × {width:,} float32 to {output}")
