"""compress and decompress."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

import gpupca
from gpupca.base.dtypes import FLOAT32
from gpupca.cli import outputs
from gpupca.cli.common import (
    Device,
    Inputs,
    Keep,
    Key,
    MetricOption,
    Output,
    keeping,
    load_codec,
    load_model,
    names_of,
    open_folder,
    open_inputs,
    progress,
    readable_size,
)
from gpupca.compression.codec import decoding_of, encoding_of
from gpupca.compression.folder import NAMES, Folder
from gpupca.compression.maps import BYTES
from gpupca.io.atomic import new_file, new_folder
from gpupca.io.readers import ENDINGS
from gpupca.io.readers.shard import ending
from gpupca.io.writers import PARQUET_ENDINGS, parquet, write_rows


def compress(
    context: typer.Context,
    inputs: Inputs,
    output: Output,
    size: Annotated[int, typer.Option("--bytes", min=1, help="For each vector.")] = 96,
    metric: MetricOption = "cosine",
    model: Annotated[Path | None, typer.Option(help="Use this model, and skip the fit.")] = None,
    key: Key = None,
    device: Device = "auto",
    keep: Keep = None,
    earlier: Annotated[
        Path | None,
        typer.Option("--codec", help="Use the codec in this file or folder, and skip the fit."),
    ] = None,
) -> None:
    """Compress rows, in order, to a folder of codes and their codec."""
    if ending(output) in ENDINGS:
        raise ValueError(f"compress writes a folder, so {output} would mislead; drop the ending")
    earlier = Folder(earlier).codec if earlier and earlier.is_dir() else earlier
    codec = _earlier_codec(context, earlier, device) if earlier else None
    data = open_inputs(inputs, key, keeping(keep))
    outputs.check_folder(output, [*data.paths, *filter(None, (model, earlier))])
    kept = data.kept()
    with new_folder(output, NAMES) as path:
        folder = Folder(path)
        if kept:
            with new_file(folder.columns) as file:
                parquet.write_tables(file, kept.schema, kept.read())
        if codec is None and model is not None:
            codec = gpupca.Codec(load_model(model, device), size, metric)
        elif codec is None:
            with progress(data, "fitting") as rows:
                codec = gpupca.Codec.fit(rows, size, metric, device=device)
        if earlier:
            shutil.copyfile(earlier, folder.codec)
        else:
            codec.save(folder.codec)
        size = codec.bytes_per_vector
        with progress(data, "encoding") as rows:
            count = write_rows(folder.codes, encoding_of(codec).of_batches(rows), size, BYTES)
    print(f"wrote {count:,} codes of {size} bytes ({readable_size(count * size)}) to {output}")


def _earlier_codec(context: typer.Context, path: Path, device: str) -> gpupca.Codec:
    """Options that were typed must agree with it."""
    codec = load_codec(path, device)
    own = {"size": codec.bytes_per_vector, "metric": codec.metric, "model": None}
    for name, value in own.items():
        source = context.get_parameter_source(name)
        if source and source.name != "DEFAULT" and context.params[name] != value:
            raise ValueError(
                f"--codec fixes the codes at {own['size']} bytes for {codec.metric}; leave out "
                "--bytes, --metric and --model"
            )
    return codec


def decompress(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="What `gpupca compress` wrote.")],
    output: Output,
    device: Device = "auto",
    keep: Keep = None,
) -> None:
    """Decode to float32 rows, in an .npy file, or in Parquet with the kept columns."""
    codec, data, stored = open_folder(Folder(folder), names_of(keep), device)
    outputs.check_rows(output, (), Folder(folder).files())
    wants_columns = keep is not None or output.suffix.lower() in PARQUET_ENDINGS
    decoding, kept = decoding_of(codec), stored.whole if stored and wants_columns else None
    with progress(data, "decoding") as codes:
        count = write_rows(output, decoding.of_batches(codes), decoding.width, FLOAT32, kept)
    print(f"wrote {count:,} × {decoding.width:,} float32 to {output}")
