"""compress, add, remove, compact and decompress."""

from pathlib import Path
from typing import Annotated

import typer

import gpupca
from gpupca.base.dtypes import FLOAT32, HostArray
from gpupca.cli import outputs
from gpupca.cli.common import (
    AS_PATH,
    Device,
    Inputs,
    Keep,
    Key,
    Output,
    SkipBadRows,
    kept_names,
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
    check_apart,
    check_folder,
    clusters_of,
    conditions_of,
)
from gpupca.cli.outputs import Force
from gpupca.cli.reading import reading
from gpupca.compression.codec import decoding_of
from gpupca.compression.index import edits, stored
from gpupca.compression.index.catalogue import Catalogue
from gpupca.compression.index.folder import Folder, check_local, written_here
from gpupca.io.paths import local
from gpupca.io.readers import ENDINGS
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import ending
from gpupca.io.writers import PARQUET_ENDINGS, write_rows


def compress(
    inputs: Inputs,
    output: Output,
    size: Annotated[
        int | None,
        typer.Option("--bytes", min=1, help="For each vector: 96, or fewer for narrow rows."),
    ] = None,
    metric: MetricOption = None,
    model: Annotated[
        Path | None, typer.Option(help="Use this model, and skip the fit.", **AS_PATH)
    ] = None,
    key: Key = None,
    device: Device = "auto",
    keep: Keep = None,
    earlier: Annotated[
        Path | None,
        typer.Option(
            "--codec", help="Use the codec in this file or folder, and skip the fit.", **AS_PATH
        ),
    ] = None,
    clusters: Clusters = "auto",
    skip_bad_rows: SkipBadRows = False,
    *,
    request: Request,
) -> None:
    """Compress rows, in order, to a folder of codes and their codec."""
    if ending(output) in ENDINGS:
        raise ValueError(f"compress writes a folder, so {output} would mislead; drop the ending")
    if isinstance(wanted := clusters_of(clusters), int) and (model or earlier):
        raise ValueError("--clusters needs a fit to the rows; leave out --model and --codec")
    earlier = Folder(local(earlier)).parts()[0].codec if earlier and earlier.is_dir() else earlier
    codec = stored.read_codec(earlier, device) if earlier else None
    if codec and (
        model or size not in (None, codec.bytes_per_vector) or metric not in (None, codec.metric)
    ):
        raise ValueError(
            f"--codec fixes the codes at {codec.bytes_per_vector} bytes for {codec.metric}; leave "
            "out --bytes, --metric and --model"
        )
    metric = metric or "cosine"
    data = open_inputs(inputs, key, request, keep=kept_names(keep), bad_as_nan=skip_bad_rows)
    check_folder(output, [*data.paths, *filter(None, (model, earlier))])
    if codec is None and model is not None:
        codec = gpupca.Codec(load_model(model, device), size, metric)
    with reading(data, "compressing") as rows, written_here(output) as here:
        if codec is None:
            codec = gpupca.Codec.fit(rows, size, metric, device=device, clusters=wanted)
        count = edits.compress(here, earlier or codec, rows, device)
    size = codec.bytes_per_vector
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
    check_local(folder)
    schema = stored.read(folder).catalogue.schema
    data = open_inputs(inputs, key, request, keep=schema.names if schema else ())
    check_apart(folder, data.paths)
    with reading(data, "encoding") as rows:
        count, replaced = edits.add(folder, rows, device)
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

    def chosen(catalogue: Catalogue) -> HostArray:
        if not ids:
            return catalogue.where(conditions_of(where or ()))
        is_text = catalogue.ids is not None and catalogue.ids.is_text
        if not is_text and (odd := [id for id in ids if not id.removeprefix("-").isdecimal()]):
            raise ValueError(f"the ids of {folder} are whole numbers, so not {odd[0]!r}")
        return catalogue.holding(ids if is_text else list(map(int, ids)))

    count, left = edits.remove(folder, chosen)
    if ids and count < len(set(ids)):
        say("note", f"{len(set(ids)) - count:,} of these ids were not in {folder}")
    print(f"removed {count:,} rows from {folder}; {left:,} are left")


def compact(folder: CodesFolder) -> None:
    """Write a folder of codes again as one part, without its removed and replaced rows."""
    check_local(folder)
    index = gpupca.load(folder)
    if not isinstance(index, gpupca.Index):
        raise ValueError(f"{folder} is not a folder of codes")
    index.compact().save(folder)
    print(f"{folder} holds {len(index):,} rows")


def decompress(
    folder: CodesFolder,
    output: Output,
    device: Device = "auto",
    keep: Keep = None,
    force: Force = False,
) -> None:
    """Decode to float32 rows, in an .npy file, or in Parquet with the kept columns."""
    found = stored.read(folder, names_of(keep), device)
    outputs.check(output, "rows", force, Folder(local(folder)).files())
    wants_columns = keep is not None or output.suffix.lower() in PARQUET_ENDINGS
    columns = found.catalogue.columns_from(0, only_live=True) if wants_columns else None
    decoding = decoding_of(found.codec)
    with reading(found.codes, "decoding") as codes:
        rows = decoding.of_batches(edits.live_codes(codes, found.catalogue.live))
        count = write_rows(
            output, (batch.data for batch in rows), decoding.width, FLOAT32, columns, kind="rows"
        )
    print(f"wrote {count:,} × {decoding.width:,} float32 to {output}")
