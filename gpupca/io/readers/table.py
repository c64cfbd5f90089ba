"""From the chosen columns, as Arrow arrays, to rows of numbers."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gpupca.base.dtypes import DType, HostArray, result_dtype
from gpupca.base.extras import pa, pc
from gpupca.base.ranges import first_true
from gpupca.inputs.faults import FILLING
from gpupca.io.readers import cells
from gpupca.io.readers.arrow_types import is_number, is_text
from gpupca.io.readers.cells import MISSING, NUMBER
from gpupca.io.readers.choice import Choice, Request
from gpupca.io.readers.shard import BadFile, BadRow

Batches: TypeAlias = Iterable[dict[int, Any]]  # each has columns by their numbers

_WAYS_OUT = f"drop such rows, as --skip-bad-rows (skip_bad_rows=) does, {FILLING}"
_PLAIN_NUMBER = f"^({NUMBER.pattern.replace(',', '')}|nan)$"


@dataclass(frozen=True)
class Table:
    choice: Choice
    request: Request

    def width(self, sample: Any) -> int:
        """The commonest length in a sample of the vectors, so that the odd one out is blamed."""
        lists = self._as_lists(sample)
        if self.choice.is_base64 and not _is_plausible(lists.flatten().to_numpy()):
            raise BadFile(
                f"{self.choice.described()} of {self.choice.path} holds neither numbers nor "
                "base64 of float32"
            )
        lengths = pc.list_value_length(lists).drop_null()
        width = int(pc.mode(lengths)[0]["mode"].as_py()) if len(lengths) else 0
        if width < self.choice.shortest:  # such as tags, or "[1]" for a reference
            raise BadFile(
                f"the lists in {self.choice.described()} of {self.choice.path} start with {width} "
                "value(s) each, so are hardly its vectors; name the columns with --key (key=)"
            )
        return width

    def rows(self, batches: Batches, width: int, dtype: DType) -> Iterator[HostArray]:
        first, used = 0, self.choice.used
        for columns in batches:
            n = len(columns[used[0]])
            for j in self.choice.unseen:
                self._check_blank(columns[j], j, first)
            if self.choice.is_vector:
                yield self._vectors(columns[used[0]], width, first)
            elif (block := self._all_at_once(columns, n)) is not None:
                yield block
            else:
                has_nulls = any(columns[j].null_count for j in used)
                block = np.empty((width, n), result_dtype(dtype) if has_nulls else dtype)
                for place, j in enumerate(used):
                    block[place] = self._numbers(columns[j], j, first, 1)
                yield block.T
            first += n

    def _all_at_once(self, columns: dict[int, Any], n: int) -> HostArray | None:
        """Many short columns of text would take their time in Python. None if one has a fault."""
        used = self.choice.used
        if n > len(used) or {columns[j].type for j in used} != {pa.string()}:
            return None
        with suppress(BadFile):
            joined = pa.concat_arrays([columns[j] for j in used])
            return self._numbers(joined, used[0], 0, 1).reshape(len(used), n).T
        return None

    def _as_lists(self, column: Any) -> Any:
        """Lists as they are; base64 as float32; text such as "[1, 2]" as lists of text."""
        if not is_text(column.type):
            return column
        if self.choice.is_base64:
            return pa.array(map(_from_base64, column.to_pylist()), pa.list_(pa.float32()))
        inside = pc.ascii_trim(column.cast("string"), "[] \t\r\n")
        return pc.split_pattern_regex(inside, r"\s*[,;]\s*|\s+")

    def _vectors(self, column: Any, width: int, first: int) -> HostArray:
        lists, j = self._as_lists(column), self.choice.used[0]
        lengths = pc.list_value_length(lists).fill_null(-1).to_numpy()
        is_whole = lengths == width
        if (row := first_true(~is_whole)) is None:
            return self._numbers(lists.flatten(), j, first, width).reshape(len(lists), width)
        if self.request.bad_as_nan:
            found = self._numbers(lists.filter(is_whole).flatten(), j, first, width)
            block = np.full((len(lists), width), self._bad_value, result_dtype(found.dtype))
            block[is_whole] = found.reshape(-1, width)
            return block
        problem = "is null" if lengths[row] < 0 else f"has {lengths[row]} values, not {width}"
        if lengths[row] in (0, 1) and is_text(column.type):
            problem = f"holds {_shown(column, row)!r}, not a vector of {width} numbers"
        raise self._fault(first + row, j, problem)

    def _numbers(self, values: Any, j: int, first: int, per_row: int) -> HostArray:
        if values.null_count and not (self.request.bad_as_nan or self.request.fills):
            at = pc.index(values.is_null(), True).as_py()
            raise self._fault(first + at // per_row, j, f"is null; {_WAYS_OUT}")
        if is_number(values.type):
            numbers = values.to_numpy(zero_copy_only=False)  # in which nulls are NaN, or None
            return np.asarray(numbers.astype(np.float64) if numbers.dtype == object else numbers)
        text = pc.ascii_trim_whitespace(values.cast(pa.large_string()))
        mark = None if self.choice.is_vector else self.request.decimal
        if mark != "," and (numbers := _parsed(text)) is not None:
            return numbers
        if (numbers := _parsed(text := _respelled(text, mark))) is not None:
            return numbers
        is_plain = pc.match_substring_regex(text, _PLAIN_NUMBER, ignore_case=True)
        is_missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING, pa.large_string()))
        if self.request.fills:
            text, is_plain = pc.if_else(is_missing, "nan", text), pc.or_(is_plain, is_missing)
        if self.request.bad_as_nan or (at := pc.index(is_plain, False).as_py()) < 0:
            text = pc.if_else(is_plain, text, str(self._bad_value))
            return np.asarray(text.cast(pa.float64()).to_numpy(False))
        cell = _shown(values.cast(pa.large_string()), at)
        problem = f"holds {cell!r}, which is not a plain number" if cell.strip() else "is empty"
        if is_missing[at].as_py():
            problem += f"; {_WAYS_OUT}"
        elif cells.is_number(cell.strip()):
            problem += f"; {cells.SAY_THE_MARK}"
        raise self._fault(first + at // per_row, j, problem)

    @property
    def _bad_value(self) -> float:
        return np.inf if self.request.fills else np.nan

    def _check_blank(self, column: Any, j: int, first: int) -> None:
        def numbers(text: Any) -> Any:
            return pc.match_substring_regex(text, rf"^\s*({NUMBER.pattern})\s*$", ignore_case=True)

        if numbers(pc.unique(column := column.cast(pa.large_string()))).true_count:
            problem = "holds a number, though the first rows have none there"
            row = first + pc.index(numbers(column), True).as_py()
            raise self._fault(row, j, f"{problem}; name the features with --key (key=), {FILLING}")

    def _fault(self, row: int, j: int, problem: str) -> BadFile:
        choice = self.choice
        return BadRow(row, f"{choice.path}, column {choice.names[j]!r}, {problem}")


def _shown(text: Any, at: int) -> str:
    cell: str = text[at].as_buffer().to_pybytes().decode(errors="replace")
    return cell[:40]


def _parsed(text: Any) -> HostArray | None:
    try:
        return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None


def _respelled(text: Any, mark: str | None) -> Any:
    """With a decimal point, a hyphen for minus, nothing between the thousands, and 1 for true."""
    if pc.ends_with(text, "e").true_count or pc.ends_with(text, "E").true_count:
        for word, digit in cells.FLAGS.items():
            text = pc.if_else(pc.equal(pc.ascii_lower(text), word), digit, text)
    if mark:
        is_grouped = pc.match_substring_regex(text, f"^({cells.GROUPED[mark].pattern})$")
        if pc.any(is_grouped).as_py():
            bare = pc.replace_substring_regex(text, f"[{cells.THOUSANDS[mark]}]", "")
            text = pc.if_else(is_grouped, bare, text)
    if mark == ",":  # any point that is left is made unreadable
        text = pc.replace_substring(pc.replace_substring(text, ".", "!"), ",", ".")
    return pc.replace_substring(text, "−", "-")


def _from_base64(text: str | None) -> HostArray | None:
    try:
        return None if text is None else np.frombuffer(base64.b64decode(text, validate=True), "<f4")
    except ValueError:
        return np.empty(0, np.float32)


def _is_plausible(values: HostArray) -> bool:
    """Other bytes, read as float32, give values from all over its range."""
    sizes = np.abs(values[np.isfinite(values)])
    return bool(1e-6 < sizes.max(initial=0) < 1e9)
