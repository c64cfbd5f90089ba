"""--where as an Arrow expression. A value is only ever cast to its column's type."""

import operator
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np

from gpupca.base.extras import pa, pc
from gpupca.compression.index.columns import spelled
from gpupca.compression.index.snapshot import Snapshot
from gpupca.io.readers.arrow_types import is_text, plain_type
from gpupca.io.readers.shard import listed

RANGES = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
CONDITION = re.compile(r"(.+?)(<=|>=|<|>|=)(.*)", re.DOTALL)
NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?\s*")
PADDED = re.compile(r"0\d|\+")  # as in a postcode or a telephone number, which is no quantity


def expression(conditions: Sequence[str], snapshot: Snapshot) -> Any:
    """A row must be in every range, and have one of the values given for each column."""
    terms: dict[object, list[Any]] = {}
    for at, condition in enumerate(conditions):
        if not (parts := CONDITION.fullmatch(condition)):
            raise ValueError(f"--where takes column=value, or year>=2020; not {condition!r}")
        if (name := spelled(parts[1].strip(), snapshot.schema)) is None:
            held = listed(snapshot.schema.names) if snapshot.schema else "codes"
            raise ValueError(f"there is no kept column {parts[1].strip()!r}, only {held}")
        term = _term(snapshot, name, parts[2], parts[3])
        terms.setdefault(name if parts[2] == "=" else at, []).append(term)
    return reduce(operator.and_, (reduce(operator.or_, own) for own in terms.values()))


def _term(snapshot: Snapshot, name: str, sign: str, text: str) -> Any:
    kind = plain_type(snapshot.schema.field(name).type)
    compare = RANGES.get(sign, operator.eq)
    if not (is_text(kind) and NUMBER.fullmatch(text)):
        try:
            return compare(pc.field(name), pa.array([text]).cast(kind)[0])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise ValueError(f"column {name!r} holds {kind}, so not {text!r}") from None
    # A CSV file's cells are kept as text, where 2020 may be written 2020.0, and 9 sorts after 10.
    column = snapshot.table(np.flatnonzero(snapshot.live), [name])[0].cast(kind)
    cells, number = [cell for cell in column.unique().to_pylist() if cell], Decimal(text)
    numbers = {cell: Decimal(cell) for cell in cells if NUMBER.fullmatch(cell)}
    if sign != "=" and (odd := [cell for cell in cells if cell not in numbers]):
        raise ValueError(f"column {name!r} holds text such as {odd[0]!r}, which is no number")
    found = [cell for cell, own in numbers.items() if compare(own, number)]
    if sign == "=":  # versions 1.1 and 1.10 differ
        is_exact = PADDED.match(text) or ("." in text.rstrip("0").rstrip(".") and text in found)
        found = [text] if is_exact else [cell for cell in found if not PADDED.match(cell)]
    return pc.field(name).isin(pa.array(found, kind))
