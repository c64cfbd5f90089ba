"""A pass over a command's input: its progress bar, and the bad rows that it skips."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from gpupca.cli.common import say
from gpupca.inputs import Matrix, Source
from gpupca.io.files import Files
from gpupca.io.readers.shard import Kept
from gpupca.io.skipping import GoodRows

if TYPE_CHECKING:
    from rich.progress import Progress


@contextmanager
def reading(data: Files, action: str, needs_length: bool = False) -> Iterator["Reading"]:
    """As `progress`; and if the request takes bad cells, without the rows that have them."""
    with progress(data, action) as rows:
        if not data.request.bad_as_nan:
            yield Reading(rows, data.kept())
            return
        good = GoodRows(rows, needs_length, data.request.fills)
        try:
            yield Reading(good, good.kept(data.kept()))
        finally:  # on an error too, which may be that too few rows were left
            for line in good.report():
                say("note", line)


class Reading(NamedTuple):
    rows: Source
    kept: Kept | None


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
