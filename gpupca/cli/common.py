"""The options and the plumbing that commands share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import gpupca
from gpupca.compression.training import ClusterCount
from gpupca.inputs import Matrix, Source
from gpupca.io.files import Files, open_files
from gpupca.io.readers.choice import Request

if TYPE_CHECKING:
    from rich.progress import Progress

Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, folders or globs.")]
Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that `gpupca fit` wrote.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write.")]
Key = Annotated[
    str | None,
    typer.Option(help="The column, tensor or data set to read; or columns, as a,b,c."),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
MetricOption = Annotated[
    Literal["cosine", "ip", "l2"],
    typer.Option(case_sensitive=False, help="How the vectors will be searched."),
]
Keep = Annotated[str | None, typer.Option(help="Columns that travel with their rows, as id,text.")]
CodesFolder = Annotated[
    Path, typer.Argument(metavar="FOLDER", help="What `gpupca compress` wrote.")
]
Clusters = Annotated[
    str | None, typer.Option(help="Code residuals from this many centroids; or auto, to try it.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN=VALUE", help="Only rows with this in a kept column; may be repeated."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, typer.Option(help="Draw the pictures to this PNG, SVG or PDF file.")]


def open_inputs(paths: Sequence[str], key: str | None, request: Request | None = None) -> Files:
    """Also says which key or columns will be read."""
    data = open_files(paths, key, request)
    for line in data.choices():
        say("note", line)
    return data


def keeping(keep: str | None) -> Request:
    return Request(keep=names_of(keep) or ())


def load_model(path: Path, device: str = "auto") -> "gpupca.PCA":
    model = gpupca.load(path, device)
    if not isinstance(model, gpupca.PCA):
        raise ValueError(f"{path} is a codec or an index, not a model from `gpupca fit`")
    return model


def conditions_of(where: Sequence[str]) -> list[tuple[str, str]]:
    for text in where:
        if "=" not in text[1:]:
            raise ValueError(f"--where takes column=value, as in lang=en; not {text!r}")
    return [(name.strip(), value) for name, value in (text.split("=", 1) for text in where)]


def clusters_of(text: str | None) -> ClusterCount:
    if text is None or text.lower() in ("none", "0"):
        return None
    if not (text.isdecimal() or text.lower() == "auto"):
        raise ValueError(f"--clusters takes a number, auto or none; not {text!r}")
    return int(text) if text.isdecimal() else "auto"


def names_of(keep: str | None) -> list[str] | None:
    return None if keep is None else list(dict.fromkeys(name.strip() for name in keep.split(",")))


def say(kind: str, message: str) -> None:
    print(f"gpupca: {kind}: {printable(message)}", file=sys.stderr)


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def share_of(text: str) -> float:
    """From 0.95 or 95%; 0 if it is neither."""
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return 0


def whole_numbers(text: str, flag: str, example: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() for part in parts):
        raise ValueError(f"{flag} takes whole numbers, as in {example}; not {text!r}")
    return sorted(set(map(int, parts)))


def readable_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.3g} TB"


@contextmanager
def progress(data: Files, action: str) -> Iterator[Source]:
    """`data`, with a bar on a terminal that follows each pass over it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    console.quiet = not console.is_terminal  # older rich ends even a disabled bar with a newline
    columns = (TextColumn(action), BarColumn(), TextColumn("{task.completed:,} rows"))
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=console.quiet,
    ) as bar:
        yield _Watched(data, bar)


class _Watched(Source):
    def __init__(self, data: Files, bar: "Progress") -> None:
        self._data, self._bar = data, bar
        self._task = bar.add_task("", total=data.shape[0])

    @property
    def shape(self) -> tuple[int | None, int]:
        return self._data.shape

    @property
    def is_sparse(self) -> bool:
        return self._data.is_sparse

    def batches(self) -> Iterator[Matrix]:
        self._bar.reset(self._task)
        for batch in self._data.batches():
            yield batch
            self._bar.advance(self._task, batch.shape[0])
