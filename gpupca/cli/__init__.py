"""The command line."""

import io
import signal
import sys
import warnings
from contextlib import ExitStack
from typing import Annotated, Any, NoReturn

import typer

import gpupca
from gpupca.cli import (
    bench,
    compression,
    demo,
    doctor,
    evaluate,
    help,
    info,
    models,
    outliers,
    search,
)
from gpupca.cli.common import say, with_file_options
from gpupca.io.paths import URL, located
from gpupca.io.remote import Remote

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog=help.epilog([help.EXAMPLES[name][0] for name in ("fit", "transform", "evaluate")], True),
)
for command in (
    *(models.fit, models.transform, models.merge, info.info, outliers.outliers, models.export),
    *(compression.compress, compression.decompress, evaluate.evaluate, search.search),
    *(compression.add, compression.remove, compression.compact),
    *(doctor.doctor, bench.bench, demo.demo),
):
    examples, takes_inputs = help.EXAMPLES[command.__name__], "inputs" in command.__annotations__
    app.command(cls=help.Command, epilog=help.epilog(examples, takes_inputs))(
        with_file_options(command) if "request" in command.__annotations__ else command
    )

USER_ERRORS = (ValueError, OSError, MemoryError, ImportError, RuntimeError)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Exact PCA for many rows, on CUDA or the CPU."""
    if version or context.invoked_subcommand is None:
        print(f"gpupca {gpupca.__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    # By way of an exception, so that a partial output is removed.
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page lacks many characters
        sys.stdout.reconfigure(errors="replace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command, and report what goes wrong in one line. Returns the exit status."""
    with warnings.catch_warnings(), ExitStack() as restore:
        warnings.showwarning = _show_warning
        # Arrow prints a traceback of its own for a ragged row that is not UTF-8, and then raises.
        restore.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = lambda _: None
        try:
            return int(app(_spelled_out(arguments), prog_name="gpupca", standalone_mode=False) or 0)
        except Exception as error:
            if hasattr(error, "format_message"):  # the parser's; typer does not export their base
                _say_error(f"{error.format_message()} (see --help)", arguments)
                return 2
            if not isinstance(error, USER_ERRORS):
                raise
            _say_error(str(error) or type(error).__name__, arguments)
            return 1


def _say_error(message: str, arguments: list[str]) -> None:
    """A URL in the wrong place never becomes a `Remote`, and is quoted as it was typed."""
    for word in arguments:
        if (url := URL.search(word)) and isinstance(path := located(word[url.start() :]), Remote):
            for secret in path.secrets:
                message = message.replace(repr(secret)[1:-1], "").replace(secret, "")
    say("error", message)


def _spelled_out(arguments: list[str]) -> list[str]:
    """`--rerank a b`, as a shell's glob gives it, is `--rerank a --rerank b` to the parser."""
    spelled: list[str] = []
    for word in arguments:
        if spelled[-2:-1] == ["--rerank"] and not word.startswith("-"):
            spelled.append("--rerank")
        spelled.append(word)
    return spelled


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say("note", str(message))
