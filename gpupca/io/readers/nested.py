"""Names such as `doc.vector` and `data.0.embedding`, which reach into structs and lists."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpupca.base.extras import pa, pc
from gpupca.io.readers.arrow_types import is_list


def paths_in(wanted: Iterable[str], names: Sequence[str]) -> dict[str, list[str]]:
    """The steps to each wanted name that is no column, but starts with one."""
    spelled = {name.casefold(): name for name in names}
    steps = {name: name.strip().split(".") for name in wanted if name.casefold() not in spelled}
    return {
        name: [spelled[first.casefold()], *rest]
        for name, (first, *rest) in steps.items()
        if rest and first.casefold() in spelled
    }


def of_column(column: Any, steps: Sequence[str]) -> Any:
    """Null where a struct is null or a list is too short. `steps` starts with its own name."""
    for depth, step in enumerate(steps[1:], 1):
        fields = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
        if step in fields:
            column = pc.struct_field(column, [fields.index(step)])
        elif step.isdecimal() and is_list(column.type):
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            places = np.cumsum(lengths) - lengths + int(step)
            column = column.flatten().take(pa.array(places, mask=lengths <= int(step)))
        else:
            raise LookupError(f"{'.'.join(steps[:depth])!r} has no {step!r}; it is {column.type}")
    return column


def flattener(paths: dict[str, list[str]]) -> Callable[[str], str]:
    """For a line of JSON: the same, with each of these as a member of its own."""

    def member(value: Any, steps: list[str]) -> Any:
        with suppress(LookupError, TypeError, ValueError):
            for step in steps:
                value = (
                    value[int(step) if isinstance(value, list) else step]
                    if not isinstance(value, str)
                    else None
                )
            return value
        return None

    def flattened(line: str) -> str:
        try:
            record = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            return line  # to be refused with its row's number
        return json.dumps(record | {n: member(record, s) for n, s in paths.items()}) + "\n"

    return flattened
