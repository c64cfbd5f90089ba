"""A pass over a command's input: its progress bar, and the bad rows that it skips."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpupca.cli.common import say
from gpupca.inputs import Matrix, Rows, as_rows
from gpupca.io.files import Files

MOST_NAMED = 10


@contextmanager
def reading(data: Files, action: str) -> Iterator[Rows]:
    """With a bar on a terminal that follows each pass."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    def watched(batches: Iterator[Matrix]) -> Iterator[Matrix]:
        bar.reset(task)
        for batch in batches:
            yield batch
            bar.advance(task, batch.shape[0])

    console = Console(stderr=True)
    columns = TextColumn(action), BarColumn(), TextColumn("{task.completed:,} rows")
    options = {"transient": True, "disable": not console.is_terminal}
    try:
        with Progress(*columns, TimeRemainingColumn(), console=console, **options) as bar:  # type: ignore[arg-type]
            task = bar.add_task("", total=data.shape[0])
            yield as_rows(data).map(watched)
    finally:  # on an error too, which may be that too few rows were left
        if data.request.bad_as_nan:
            _report(data.skipped.by_file)


def _report(skipped: dict[str, list[int]]) -> None:
    say("note", f"skipped {sum(map(len, skipped.values())):,} bad row(s)")
    for path, rows in skipped.items():
        more = f" and {len(rows) - MOST_NAMED:,} more" if len(rows) > MOST_NAMED else ""
        say("note", f"{path}: skipped row {', '.join(map(str, rows[:MOST_NAMED]))}{more}")
