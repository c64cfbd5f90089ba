"""The options and the plumbing that commands share."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import gpupca
from gpupca.io import marks
from gpupca.io.files import Files, described, open_files
from gpupca.io.paths import Location, located
from gpupca.io.readers import ENDINGS
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import ending

MOST_CHARACTERS = 60  # of a cell on the terminal

if TYPE_CHECKING:
    Place = Location
else:
    Place = object  # typer takes no union

Inputs = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Files, folders, globs or URLs.")
]
AS_PATH: dict[str, Any] = {"parser": located, "metavar": "PATH"}
Model = Annotated[
    Place,
    typer.Argument(parser=located, metavar="MODEL", help="A file that `gpupca fit` wrote."),
]
Output = Annotated[Place, typer.Option("--output", "-o", help="Where to write.", **AS_PATH)]
Key = Annotated[
    str | None,
    typer.Option(help="The column, tensor or data set to read; or columns, as a,b,c or *,-id."),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Keep = Annotated[str | None, typer.Option(help="Columns that travel with their rows, as id,text.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[
    Place | None,
    typer.Option(help="Draw the pictures to this PNG, SVG or PDF file.", **AS_PATH),
]


SkipBadRows = Annotated[
    bool,
    typer.Option("--skip-bad-rows", help="Leave out rows with NaN or a bad cell, and say which."),
]
FILE_OPTIONS = {
    "format": Annotated[str | None, typer.Option(help="Such as csv or npy, whatever the ending.")],
    "delimiter": Annotated[str | None, typer.Option(help="Of text: one character, tab or space.")],
    "decimal": Annotated[str | None, typer.Option(help="Of text: the decimal mark, . or ,")],
    "header_lines": Annotated[
        int | None, typer.Option(min=0, help="Of text: lines above the data.")
    ],
    "encoding": Annotated[str | None, typer.Option(help="Of text: such as cp1252; else UTF-8.")],
}


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command with FILE_OPTIONS in the place of its last argument, `request`."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        request = described(*map(given.pop, FILE_OPTIONS))
        command(**given, request=request)

    own, kind = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
    more = (inspect.Parameter(n, kind, default=None, annotation=a) for n, a in FILE_OPTIONS.items())
    vars(run)["__signature__"] = own.replace(parameters=[*[*own.parameters.values()][:-1], *more])
    run.__annotations__ = command.__annotations__ | FILE_OPTIONS
    return run


def open_inputs(
    paths: Sequence[str], key: str | None, request: Request, *, is_main: bool = True, **asked: Any
) -> Files:
    """`asked` is more fields of the request. Also says which key or columns will be read.

    Beside the main input, a file with a known ending is taken to be in that format.
    """
    if not is_main and ending(located(paths[0])) in ENDINGS:
        request = request._replace(format=None)
    data = open_files(paths, key, request._replace(**asked))
    for path, chosen in data.first_of("chosen"):
        say("note", f"{path}: reading {chosen}")
    return data


def suiting(pca: "gpupca.PCA") -> dict[str, Any]:
    """The fields of a request for rows that this model is to be applied to."""
    features = tuple(getattr(pca, "feature_names_in_", ()))
    return {"fills": pca.missing == "mean", "features": features}


def load_model(path: Location, device: str = "auto") -> "gpupca.PCA":
    is_named_as_data = ending(path) in ENDINGS and ending(path) != ".safetensors"
    if is_named_as_data and path.is_file() and not marks.kind_of(path):
        raise ValueError(f"{path} is data, but a model from `gpupca fit` goes in this place")
    model = gpupca.load(path, device)
    if not isinstance(model, gpupca.PCA):
        raise ValueError(f"{path} is a codec or an index, not a model from `gpupca fit`")
    return model


def names_of(text: str | None) -> list[str]:
    return [] if text is None else list(dict.fromkeys(name.strip() for name in text.split(",")))


def say(kind: str, message: str) -> None:
    print(f"gpupca: {kind}: {printable(message)}", file=sys.stderr)


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def aligned(table: Sequence[Sequence[object]]) -> list[str]:
    def cell(value: object) -> str:
        text = printable("" if value is None else str(value)[: 10 * MOST_CHARACTERS])
        return text if len(text) <= MOST_CHARACTERS else f"{text[: MOST_CHARACTERS - 1]}…"

    cells = [list(map(cell, line)) for line in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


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
