"""From named columns to rows of numbers: the part that Parquet and CSV share, on Arrow arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca.dtypes import Array, DType
from gpupca.extras import require
from gpupca.io.readers.cells import NUMBER, Kind
from gpupca.io.readers.shard import BadFile, listed, pick
from gpupca.ranges import first_true

ID_NAMES = {"id", "idx", "index", "label", "row", "row_id", "target"}


class Aside(NamedTuple):
    """Columns that are no features: those to keep, which must exist, and others, which may."""

    keep: Sequence[str] = ()
    ignore: Sequence[str] = ()

    def kept(self, path: Path, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(pick(path, names, name, "column") for name in self.keep))


NOTHING_ASIDE = Aside()


@dataclass(frozen=True)
class Table:
    """Which columns of a file make up its rows: one column of vectors, or several of numbers."""

    path: Path
    names: Sequence[str]
    used: Sequence[int]
    is_vector: bool
    unseen: Sequence[int]  # left out for being blank in the sample, so they have to stay blank
    notes: tuple[str, ...]
    decimal_commas: bool = False

    @classmethod
    def choose(
        cls,
        path: Path,
        names: Sequence[str],
        kinds: Sequence[Kind],
        key: str | None,
        aside: Sequence[str],
    ) -> "Table":
        """`key` names the column of vectors, or lists columns of numbers between commas.

        The columns that are set `aside` are neither used nor remarked on.
        """

        def of_kind(*wanted: Kind) -> list[int]:
            return [j for j, kind in enumerate(kinds) if kind in wanted and names[j] not in aside]

        if key is not None:
            keys = [key] if key in names else key.split(",")
            used = [names.index(pick(path, names, part, "column")) for part in keys]
            if both := [names[j] for j in used if names[j] in aside]:
                raise BadFile(f"{listed(both)} of {path} cannot be both kept and a feature")
            return cls(path, names, used, len(used) == 1 and kinds[used[0]] == "vector", (), ())
        if vectors := of_kind("vector"):
            pick(path, [names[j] for j in vectors], None, "column of vectors")
        used = vectors or of_kind("number")
        if not used:
            raise BadFile(f"{path} has no column of numbers or vectors among {listed(names)}")
        notes, taken = [], set(used)
        if others := [name for j, name in enumerate(names) if j not in taken and name not in aside]:
            notes.append(f"columns left out: {listed(others)}")
        if suspects := [names[j] for j in used if names[j].lower() in ID_NAMES]:
            notes.append(f"{listed(suspects)} is used as a feature; --key a,b,… chooses columns")
        return cls(path, names, used, bool(vectors), () if vectors else of_kind("blank"), (*notes,))

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return None if self.is_vector else tuple(self.names[j] for j in self.used)

    def width(self, sample: Any) -> int:
        """The commonest length in a sample of the vectors, so that the odd one out is blamed."""
        if not self.is_vector:
            return len(self.used)
        lengths = _compute().list_value_length(_as_lists(sample)).drop_null()
        return int(_compute().mode(lengths)[0]["mode"].as_py()) if len(lengths) else 0

    def rows(self, batches: Iterable[dict[int, Any]], width: int, dtype: DType) -> Iterator[Array]:
        first = 0
        for columns in batches:
            n = len(columns[self.used[0]])
            for j in self.unseen:
                self._check_blank(columns[j], j, first)
            if self.is_vector:
                yield self._vectors(columns[self.used[0]], width, first).reshape(n, width)
            else:
                block = np.empty((width, n), dtype)
                for place, j in enumerate(self.used):
                    block[place] = self._numbers(columns[j], j, first, 1)
                yield block.T
            first += n

    def _vectors(self, column: Any, width: int, first: int) -> Array:
        lists, j = _as_lists(column), self.used[0]
        lengths = _compute().list_value_length(lists).fill_null(-1).to_numpy()
        if (row := first_true(lengths != width)) is not None:
            problem = "is null" if lengths[row] < 0 else f"has {lengths[row]} values, not {width}"
            if lengths[row] == 1 and is_text(column.type):
                problem = f"holds {column[row].as_py()[:40]!r}, not a vector of {width} numbers"
            raise self._fault(first + row, j, problem)
        return self._numbers(lists.flatten(), j, first, width)

    def _numbers(self, values: Any, j: int, first: int, per_row: int) -> Array:
        pa, pc = require("pyarrow", "formats"), _compute()
        if values.null_count:
            at = pc.index(values.is_null(), True).as_py()
            raise self._fault(first + at // per_row, j, "is null")
        if _is_plain_number(values.type):
            return values.to_numpy(zero_copy_only=False)
        text = pc.ascii_trim_whitespace(values.cast(pa.string()))
        if self.decimal_commas and not self.is_vector:
            # Among decimal commas a point might mark thousands, so it is made unreadable.
            text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
        try:
            return text.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            plain = f"^({NUMBER.pattern.replace(',', '')}|nan)$"
            at = pc.index(pc.match_substring_regex(text, plain, ignore_case=True), False).as_py()
        cell = values.cast(pa.string())[at].as_buffer().to_pybytes().decode(errors="replace")
        problem = (
            f"holds {cell[:40]!r}, which is not a plain number" if cell.strip() else "is empty"
        )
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
        return BadFile(f"row {row:,} of {self.path}, column {self.names[j]!r}, {problem}")


def is_text(arrow_type: Any) -> bool:
    return str(arrow_type) in ("string", "large_string", "string_view")


def _is_plain_number(arrow_type: Any) -> bool:
    types = require("pyarrow", "formats").types
    tests = (types.is_floating, types.is_integer, types.is_boolean)
    return any(test(arrow_type) for test in tests)


def _as_lists(column: Any) -> Any:
    """Lists as they are; text such as "[1, 2]" or "[1 2]" as lists of text."""
    if not is_text(column.type):
        return column
    pc = _compute()
    inside = pc.ascii_trim(column.cast("string"), "[] \t\r\n")
    return pc.split_pattern_regex(inside, r"\s*[,;]\s*|\s+")


def _compute() -> Any:
    return require("pyarrow.compute", "formats")
