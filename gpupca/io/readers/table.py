"""From the chosen columns, as Arrow arrays, to rows of numbers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpupca.base.dtypes import DType, Floats, HostArray, result_dtype
from gpupca.base.extras import require
from gpupca.base.ranges import first_true
from gpupca.io.readers.arrow_types import is_number, is_text
from gpupca.io.readers.cells import NUMBER
from gpupca.io.readers.choice import Choice
from gpupca.io.readers.shard import BadFile, BadRow, Shard

Batches: TypeAlias = Iterable[dict[int, Any]]  # each has columns by their numbers

_PLAIN_NUMBER = f"^({NUMBER.pattern.replace(',', '')}|nan)$"


@dataclass(frozen=True)
class Table:
    choice: Choice
    bad_as_nan: bool
    decimal_commas: bool = False

    def width(self, sample: Any) -> int:
        """The commonest length in a sample of the vectors, so that the odd one out is blamed."""
        if not self.choice.is_vector:
            return len(self.choice.used)
        lengths = _compute().list_value_length(_as_lists(sample)).drop_null()
        width = int(_compute().mode(lengths)[0]["mode"].as_py()) if len(lengths) else 0
        if width <= self.choice.displaces_numbers:  # such as tags, or "[1]" for a reference
            raise BadFile(
                f"the lists in {self.choice.described()} of {self.choice.path} start with {width} "
                "value(s) each, so are hardly its vectors; name the columns with --key (key=)"
            )
        return width

    def shard(
        self,
        shape: tuple[int | None, int],
        dtype: DType,
        parts: Callable[[], Iterable[Batches]],
        sample: Floats | None,
    ) -> Shard:
        choice = self.choice
        return Shard(
            *shape,
            dtype,
            lambda: (self.rows(batches, shape[1], dtype) for batches in parts()),
            None if choice.is_vector else choice.used_names,
            choice.notes(sample),
            chosen=choice.described(),
        )

    def rows(self, batches: Batches, width: int, dtype: DType) -> Iterator[HostArray]:
        first, used = 0, self.choice.used
        for columns in batches:
            n = len(columns[used[0]])
            for j in self.choice.unseen:
                self._check_blank(columns[j], j, first)
            if self.choice.is_vector:
                yield self._vectors(columns[used[0]], width, first)
            else:
                has_nulls = any(columns[j].null_count for j in used)
                block = np.empty((width, n), result_dtype(dtype) if has_nulls else dtype)
                for place, j in enumerate(used):
                    block[place] = self._numbers(columns[j], j, first, 1)
                yield block.T
            first += n

    def _vectors(self, column: Any, width: int, first: int) -> HostArray:
        lists, j = _as_lists(column), self.choice.used[0]
        lengths = _compute().list_value_length(lists).fill_null(-1).to_numpy()
        is_whole = lengths == width
        if (row := first_true(~is_whole)) is None:
            return self._numbers(lists.flatten(), j, first, width).reshape(len(lists), width)
        if self.bad_as_nan:
            found = self._numbers(lists.filter(is_whole).flatten(), j, first, width)
            block = np.full((len(lists), width), np.nan, result_dtype(found.dtype))
            block[is_whole] = found.reshape(-1, width)
            return block
        problem = "is null" if lengths[row] < 0 else f"has {lengths[row]} values, not {width}"
        if lengths[row] == 1 and is_text(column.type):
            problem = f"holds {_shown(column, row)!r}, not a vector of {width} numbers"
        raise self._fault(first + row, j, problem)

    def _numbers(self, values: Any, j: int, first: int, per_row: int) -> HostArray:
        pa, pc = require("pyarrow", "formats"), _compute()
        if values.null_count and not self.bad_as_nan:
            at = pc.index(values.is_null(), True).as_py()
            raise self._fault(first + at // per_row, j, "is null")
        if is_number(values.type):
            numbers = values.to_numpy(zero_copy_only=False)  # in which nulls are NaN, or None
            return np.asarray(numbers.astype(np.float64) if numbers.dtype == object else numbers)
        text = pc.ascii_trim_whitespace(values.cast(pa.large_string()))
        if self.decimal_commas and not self.choice.is_vector:
            # Among decimal commas a point might mark thousands, so it is made unreadable.
            text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
        try:
            return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))
        except pa.ArrowInvalid:
            is_plain = pc.match_substring_regex(text, _PLAIN_NUMBER, ignore_case=True)
        if self.bad_as_nan:
            return np.asarray(pc.if_else(is_plain, text, "nan").cast(pa.float64()).to_numpy(False))
        at = pc.index(is_plain, False).as_py()
        cell = _shown(values.cast(pa.large_string()), at)
        problem = f"holds {cell!r}, which is not a plain number" if cell.strip() else "is empty"
        raise self._fault(first + at // per_row, j, problem)

    def _check_blank(self, column: Any, j: int, first: int) -> None:
        pc = _compute()
        pattern = rf"^\s*({NUMBER.pattern})\s*$"
        at = pc.index(pc.match_substring_regex(column, pattern, ignore_case=True), True).as_py()
        if at >= 0:
            raise self._fault(
                first + at, j, "holds a number, though the first rows have none there"
            )

    def _fault(self, row: int, j: int, problem: str) -> BadFile:
        choice = self.choice
        return BadRow(row, f"{choice.path}, column {choice.names[j]!r}, {problem}")


def _shown(text: Any, at: int) -> str:
    cell: str = text[at].as_buffer().to_pybytes().decode(errors="replace")
    return cell[:40]


def _as_lists(column: Any) -> Any:
    """Lists as they are; text such as "[1, 2]" or "[1 2]" as lists of text."""
    if not is_text(column.type):
        return column
    pc = _compute()
    inside = pc.ascii_trim(column.cast("string"), "[] \t\r\n")
    return pc.split_pattern_regex(inside, r"\s*[,;]\s*|\s+")


def _compute() -> Any:
    return require("pyarrow.compute", "formats")
