"""The options and the checks that the commands for codes share."""

from typing import Annotated, Literal

import typer

from gpupca.cli.common import Place, names_of
from gpupca.compression.index.snapshot import Snapshot
from gpupca.compression.training import ClusterCount
from gpupca.io.paths import Location, located
from gpupca.io.readers.shard import pick

MetricOption = Annotated[
    Literal["cosine", "ip", "l2"] | None,
    typer.Option(
        case_sensitive=False, help="How the vectors will be searched; by default, cosine."
    ),
]
CodesFolder = Annotated[
    Place,
    typer.Argument(parser=located, metavar="FOLDER", help="What `gpupca compress` wrote."),
]
Clusters = Annotated[
    str, typer.Option(help="Code residuals from this many centroids; none; or auto, if that helps.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN=VALUE",
        help="Only rows with this in a kept column; or with < <= > >=. It may be repeated.",
    ),
]


def clusters_of(text: str) -> ClusterCount:
    if text.lower() in ("none", "0"):
        return None
    if not (text.isdecimal() or text.lower() == "auto"):
        raise ValueError(f"--clusters takes a number, auto or none; not {text!r}")
    return int(text) if text.isdecimal() else "auto"


def kept_among(snapshot: Snapshot, keep: str | None, folder: Location) -> list[str]:
    """The stored columns that --keep names, or all."""
    held = snapshot.schema.names if snapshot.schema else []
    if keep and not held:
        raise ValueError(f"{folder} holds no columns; compress with --keep to store them")
    return [pick(folder, held, name, "column") for name in names_of(keep) or held]
