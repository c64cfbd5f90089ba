"""Refusing, before any work, an output that would lose something."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from gpupca.io.atomic import check_output
from gpupca.io.index_files import is_index_file
from gpupca.io.listing import is_own, would_take
from gpupca.io.marks import check_replaceable, kind_of
from gpupca.io.paths import Location, located
from gpupca.io.readers import ENDINGS
from gpupca.io.readers.shard import ending

Force = Annotated[bool, typer.Option("--force", help="Replace the output, whatever it holds.")]


def check(
    output: Location, kind: str, force: bool, inputs: Iterable[Location], given: Sequence[str] = ()
) -> None:
    """`given` is the paths, folders and globs that stand for `inputs`, which nothing replaces."""
    check_output(output, inputs)
    if is_index_file(output.name) or (is_own(output) and not kind_of(output)):
        raise FileExistsError(f"{output} is part of an index, which would be lost; choose another")
    check_replaceable(output, kind, force)
    if kind == "pca" and ending(output) == ".safetensors":
        return  # a folder's models are passed over
    if kind == "pca" and ending(output) in ENDINGS:
        warnings.warn(
            f"{output} will hold a model, whatever its ending says; name it .safetensors. "
            "`gpupca transform` writes the reduced rows",
            stacklevel=2,
        )
    for text in given:
        if would_take(text, output):
            raise ValueError(
                f"{output} would be read as a part of {located(text)} next time; write elsewhere"
            )
