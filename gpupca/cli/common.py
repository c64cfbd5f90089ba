"""The options and the plumbing that commands share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import gpupca
from gpupca.inputs import Matrix, Source
from gpupca.io.atomic import check_output
from gpupca.io.files import Files, open_files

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
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, typer.Option(help="Draw the pictures to this PNG, SVG or PDF file.")]


def open_inputs(
    paths: Sequence[str], key: str | None, output: Path | None, *others: Path | None
) -> Files:
    """Also refuses an output that would replace these inputs or the `others`."""
    data = open_files(paths, key)
    if output is not None:
        check_output(output, [*data.paths, *filter(None, others)])
    return data


def load_model(path: Path, device: str = "auto") -> "gpupca.PCA":
    model = gpupca.load(path, device)
    if not isinstance(model, gpupca.PCA):
        raise ValueError(f"{path} is a codec, not a model from `gpupca fit`")
    return model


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
    def is_thin(self) -> bool:
        return self._data.is_thin

    def batches(self) -> Iterator[Matrix]:
        self._bar.reset(self._task)
        for batch in self._data.batches():
            yield batch
            self._bar.advance(self._task, batch.shape[0])
