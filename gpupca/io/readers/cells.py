"""What the text in a table's cells is: numbers, vectors, or something to leave out."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

# "unread" is vectors in a form that is not read; "opaque" could be, as bytes or base64 could.
# "mark" is a few words over and over, which may stand for numbers yet to come, as <LOD does.
Kind: TypeAlias = Literal["number", "vector", "unread", "opaque", "text", "mark", "blank", "index"]

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?", "#div/0!", "#value!"}
FLAGS = {"false": "0", "true": "1"}
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
VECTOR = re.compile(r"\[[-+\d\s.,;]*\d[-+\w\s.,;]*\]")
_VALUE, _FINE = r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?", r"[-+]?\d\d?\.\d{3,}(e[-+]?\d+)?"
# A number in a spelling that is not read. Its column has to be refused, not dropped as text.
_DECORATED = re.compile(
    r"(?!\d+\.\d\d?\.\d+$)[-+−(\[$€£'<>≤≥\s]*\d[\d\s,.'’]*(e[-+]?\d+)?[\s%$€£)\]-]*"  # no date
    r"|[-+]?\d+[.,]\d+ ?[^\d\s]{1,6}|[-+]?[\d.,]+ ?(±|\+/-) ?[\d.,]+"  # with a unit or an error
    r"|-?([a-z]{0,3}[$¥￥₹₩₽]|usd|eur|gbp|chf) ?-?\d[\d,.']*"
    r'|="-?\d+[.,]\d+"|[-+]?\d*\.\d+d[-+]\d+'  # as Excel's formula, or Fortran's double
    rf"|.*[\t(\[{{] *{_VALUE}\)?\]?|.*[ ;|,=\"]{_FINE}"  # an end of a vector, stuck to a label
    rf"|{_VALUE} *[\t)\]}}].*|{_FINE}[ ;|].*",
    re.IGNORECASE,
)
_BETWEEN_VALUES = re.compile(r"""[\s,;:|=()\[\]{}'"]+""")
_ENCODED = re.compile(r"[\w+/]{11,}={1,2}|[A-Za-z\d+/]{16}|\S{32,}")
EITHER = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")  # a fraction, or thousands
# For each decimal mark: what may part thousands, and a number that has such parts.
THOUSANDS = {".": ",'’ \xa0\u202f", ",": ".'’ \xa0\u202f"}
GROUPED = {
    mark: re.compile(
        "|".join(rf"[-+−]?[1-9]\d?\d?([{g}]\d\d\d?)*[{g}]\d\d\d([{mark}]\d*)?" for g in gaps)
    )
    for mark, gaps in THOUSANDS.items()
}
HUNDREDS = re.compile(r"[-+−]?[1-9]\d\d")
SAY_THE_MARK = "say whether the decimal mark is . or , with --decimal (decimal=)"
UNNAMED = re.compile(
    r"|unnamed: \d+(\.\d+)?|\.\.\.1", re.IGNORECASE
)  # a blank name, to pandas or R


def kind_of(cell: str) -> Kind:
    if cell.lower() in MISSING:
        return "blank"
    if NUMBER.fullmatch(cell) or cell.lower() in FLAGS:
        return "number"
    if VECTOR.fullmatch(cell):
        return "vector"
    if _holds_many_numbers(cell):
        return "unread"
    return (
        "number" if len(cell) < 200 and "\n" not in cell and _DECORATED.fullmatch(cell) else "text"
    )


def _holds_many_numbers(cell: str) -> bool:
    """As `tensor([1., 2., 3.])` does, or Postgres's `{1,2,3}`; but not a date, or prose."""
    is_bracketed = cell.endswith((")", "]", "}"))
    if not is_bracketed and "\n" in cell:  # rows that a stray quote mark has swallowed, perhaps
        return False
    pieces = list(filter(None, _BETWEEN_VALUES.split(cell[:500])))
    numbers = [piece for piece in pieces if NUMBER.fullmatch(piece)]
    words = set(pieces).difference(numbers)
    if is_bracketed and re.match(r"(array|tensor|\w*Vector)\(\[", cell):
        return True
    count = len(numbers) if is_bracketed and not words else sum("." in n for n in numbers)
    return count >= 3 and len(words) < min(len(numbers), 6)


def kind_of_column(cells: Sequence[str]) -> Kind:
    """By a third of its cells, or of its distinct ones, so that text cannot get numbers dropped."""
    counts = Counter(cell for cell in cells if cell.lower() not in MISSING)
    if counts and all(map(NUMBER.fullmatch, counts)):  # the usual case, quickly
        return "number"
    kinds = Counter(map(kind_of, counts.elements()))
    wanted: tuple[Kind, ...] = ("vector", "number", "unread")
    for kind in wanted:
        if 3 * kinds[kind] >= counts.total() > 0:
            return kind
    if 3 * sum(map(is_number, counts)) >= len(counts) > 0:
        return "number"
    if counts and all(map(_ENCODED.fullmatch, counts)):
        return "opaque"
    return "text" if len(counts) > 3 else "mark" if counts else "blank"


def with_index(names: Sequence[str], kinds: Sequence[Kind]) -> list[Kind]:
    """Mark the row labels that pandas and R write: unnamed columns ahead of the named ones."""
    levels = len(list(itertools.takewhile(UNNAMED.fullmatch, names))) % len(names)
    return [
        "index" if kind == "number" and (j < levels or name.startswith("__index_level_")) else kind
        for j, (name, kind) in enumerate(zip(names, kinds, strict=True))
    ]


def is_number(cell: str) -> bool:
    """Under either decimal mark, as a spreadsheet may spell it."""
    if NUMBER.fullmatch(cell.replace("−", "-")):
        return True
    return " " not in cell and any(pattern.fullmatch(cell) for pattern in GROUPED.values())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The one that some number must have, if no other must have the other."""
    marks = set()
    for cell in cells:
        if NUMBER.fullmatch(cell.replace("−", "-")):
            marks |= set() if EITHER.fullmatch(cell) else set(cell) & set(".,")
        elif len(fitting := [m for m, own in GROUPED.items() if own.fullmatch(cell)]) == 1:
            marks.update(fitting)
    return marks.pop() if len(marks) == 1 else None
