"""The options and the plumbing that commands share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import gpupca
from gpupca.compression.folder import Folder
from gpupca.inputs import Matrix, Source
from gpupca.io.files import Files, open_files
from gpupca.io.kept import Stored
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
        raise ValueError(f"{path} is a codec, not a model from `gpupca fit`")
    return model


def load_codec(path: Path, device: str = "auto") -> gpupca.Codec:
    codec = gpupca.load(path, device)
    if not isinstance(codec, gpupca.Codec):
        raise ValueError(f"{path} is a model, not a codec")
    return codec


def open_folder(
    folder: Folder, names: list[str] | None, device: str = "auto"
) -> tuple[gpupca.Codec, Files, Stored | None]:
    """Its codec, its codes, and its kept columns: those of `names`, or all that it has."""
    codec, codes = load_codec(folder.codec, device), open_files(folder.codes, None)
    if not folder.columns.exists():
        if names:
            raise ValueError(f"{folder.path} holds no columns; compress with --keep to store them")
        return codec, codes, None
    stored = Stored.open(folder.columns, names)
    if stored.rows != codes.shape[0]:
        raise ValueError(f"{folder.columns} has {stored.rows:,} rows, but not one for each code")
    return codec, codes, stored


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
