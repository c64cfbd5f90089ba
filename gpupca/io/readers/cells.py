"""What the text in a table's cells is: numbers, vectors, or something to leave out."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

# "unread" is vectors in a form that is not read; "opaque" could be, as bytes or base64 could.
Kind: TypeAlias = Literal["number", "vector", "unread", "opaque", "text", "blank", "index"]

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
VECTOR = re.compile(r"\[[-+\d\s.,;]*\d[-+\w\s.,;]*\]")
# A number in a spelling that is not read. Its column has to be refused, not dropped as text.
_DECORATED = re.compile(r"[-+−(\[$€£'\s]*\d[\d\s,.'’]*(e[-+]?\d+)?[\s%$€£)\]-]*", re.IGNORECASE)
# The first or last value of a vector, stuck to a label or a bracket: "word\t0.1", "0.3], dtype".
_VALUE = r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?"
_LONG_VALUE = r"[-+]?\d\d?\.\d{3,}(e[-+]?\d+)?"
_STUCK = re.compile(
    rf".*[\t(\[{{] *{_VALUE}|.*[ ;|,=]{_LONG_VALUE}|{_VALUE} *[\t)\]}}].*|{_LONG_VALUE}[ ;|].*"
    r'|.*"[-+]?\d+\.\d+'
    rf"|\[?(np\.\w+|tensor)\({_VALUE}\)\]?",
    re.IGNORECASE,
)
_WRAPPED = re.compile(r"(array|tensor|\w*Vector)\(\[.*\]", re.DOTALL)
_BETWEEN_VALUES = re.compile(r"""[\s,;:|=()\[\]{}'"]+""")
_ENCODED = re.compile(r"[\w+/]{11,}={1,2}|[A-Za-z\d+/]{16}|\S{32,}")
_DOTTED_DATE = re.compile(r"\d+\.\d\d?\.\d+")
_EITHER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or thousands
# For each decimal mark: what may part thousands, and a number that has such parts.
THOUSANDS = {".": ",'’ \xa0\u202f", ",": ".'’ \xa0\u202f"}
GROUPED = {
    mark: "|".join(rf"[-+−]?[1-9]\d?\d?([{g}]\d\d\d?)*[{g}]\d\d\d([{mark}]\d*)?" for g in gaps)
    for mark, gaps in THOUSANDS.items()
}
_GROUPED = {mark: re.compile(pattern) for mark, pattern in GROUPED.items()}
_UNNAMED = re.compile(r"|unnamed: \d+(\.\d+)?", re.IGNORECASE)
_INDEX_LEVEL = re.compile(r"__index_level_\d+__")
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "#div/0!", "#value!"}


def kind_of(cell: str) -> Kind:
    if cell.lower() in MISSING:
        return "blank"
    if VECTOR.fullmatch(cell):
        return "vector"
    if NUMBER.fullmatch(cell):
        return "number"
    if _holds_many_numbers(cell):
        return "unread"
    return "number" if _DECORATED.fullmatch(cell) and not _DOTTED_DATE.fullmatch(cell) else "text"


def _holds_many_numbers(cell: str) -> bool:
    """As `tensor([1., 2., 3.])` does, or Postgres's `{1,2,3}`; but not a date, or prose."""
    if _WRAPPED.match(cell):
        return True
    is_bracketed = cell.endswith((")", "]", "}"))
    if not is_bracketed and "\n" in cell:  # rows that a stray quote mark has swallowed, perhaps
        return False
    pieces = list(filter(None, _BETWEEN_VALUES.split(cell[:500])))
    numbers = [piece for piece in pieces if NUMBER.fullmatch(piece)]
    words = set(pieces).difference(numbers)
    if len(words) >= min(len(numbers), 6):
        return False
    return (len(numbers) if is_bracketed and not words else sum("." in n for n in numbers)) >= 3


def with_stuck_values(rows: Sequence[Sequence[str]], kinds: Sequence[Kind]) -> list[Kind]:
    """Count as numbers, and so have refused, text beside numbers that is part of their vector."""

    def is_stuck(j: int) -> bool:
        found = sum(bool(_STUCK.fullmatch(row[j][-200:])) for row in rows)
        return "number" in kinds[max(j - 1, 0) : j + 2] and 2 * found > len(rows)

    return [
        "number" if kind in ("text", "opaque") and is_stuck(j) else kind
        for j, kind in enumerate(kinds)
    ]


def kind_of_column(cells: Sequence[str]) -> Kind:
    """By a sample. A third is enough, so that stray text cannot get a column dropped."""
    kinds: list[Kind] = [kind for cell in cells if (kind := kind_of(cell)) != "blank"]
    wanted: tuple[Kind, ...] = ("vector", "number", "unread")
    for kind in wanted:
        if kinds and 3 * kinds.count(kind) >= len(kinds):
            return kind
    if kinds and all(_ENCODED.fullmatch(cell) for cell in cells if cell):
        return "opaque"
    return "text" if kinds else "blank"


def is_unnamed(name: str) -> bool:
    """Blank, or what pandas calls a column whose name it found blank."""
    return bool(_UNNAMED.fullmatch(name))


def with_index(names: Sequence[str], kinds: Sequence[Kind]) -> list[Kind]:
    """Mark the row labels that pandas and R write: unnamed columns ahead of the named ones."""
    levels = len(list(itertools.takewhile(is_unnamed, names))) % len(names)
    return [
        "index" if kind == "number" and (j < levels or _INDEX_LEVEL.fullmatch(name)) else kind
        for j, (name, kind) in enumerate(zip(names, kinds, strict=True))
    ]


def is_number(cell: str) -> bool:
    """Under either decimal mark, as a spreadsheet may spell it."""
    if NUMBER.fullmatch(cell.replace("−", "-")):
        return True
    return " " not in cell and any(pattern.fullmatch(cell) for pattern in _GROUPED.values())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The one that some number must have, if no other must have the other."""
    marks = set()
    for cell in cells:
        if NUMBER.fullmatch(cell.replace("−", "-")):
            marks |= set() if _EITHER.fullmatch(cell) else set(cell) & set(".,")
        elif len(fitting := [m for m, own in _GROUPED.items() if own.fullmatch(cell)]) == 1:
            marks.update(fitting)
    return marks.pop() if len(marks) == 1 else None
