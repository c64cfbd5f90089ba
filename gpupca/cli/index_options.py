"""The options and the checks that the commands for codes share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpupca.compression.index.folder import Folder, check_unused
from gpupca.compression.training import ClusterCount
from gpupca.io.atomic import check_output
from gpupca.io.listing import is_own
from gpupca.io.paths import Location, located
from gpupca.io.remote import Remote

MetricOption = Annotated[
    Literal["cosine", "ip", "l2"] | None,
    typer.Option(
        case_sensitive=False, help="How the vectors will be searched; by default, cosine."
    ),
]
CodesFolder = Annotated[
    Path,
    typer.Argument(parser=located, metavar="FOLDER", help="What `gpupca compress` wrote."),
]
Clusters = Annotated[
    str, typer.Option(help="Code residuals from this many centroids; none; or auto, if that helps.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN=VALUE", help="Only rows with this in a kept column; may be repeated."
    ),
]


def conditions_of(where: Sequence[str]) -> list[tuple[str, str]]:
    for text in where:
        if "=" not in text[1:]:
            raise ValueError(f"--where takes column=value, as in lang=en; not {text!r}")
    return [(name.strip(), value) for name, value in (text.split("=", 1) for text in where)]


def clusters_of(text: str) -> ClusterCount:
    if text.lower() in ("none", "0"):
        return None
    if not (text.isdecimal() or text.lower() == "auto"):
        raise ValueError(f"--clusters takes a number, auto or none; not {text!r}")
    return int(text) if text.isdecimal() else "auto"


def check_folder(output: Location, inputs: Iterable[Location]) -> None:
    check_output(output, inputs, is_folder=True)
    check_unused(output) if isinstance(output, Remote) else Folder(output).check_replaceable()


def check_apart(folder: Path, inputs: Iterable[Location]) -> None:
    for path in inputs:
        if is_own(path):
            raise ValueError(f"{path} is part of an index, not rows to add to {folder}")
