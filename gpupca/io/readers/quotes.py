"""A stray quote mark in a table opens a cell that swallows rows, up to the next such mark."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.base.extras import pc
from gpupca.io.paths import Location
from gpupca.io.readers import cells
from gpupca.io.readers.shard import BadFile
from gpupca.io.readers.table import Batches


@dataclass(frozen=True)
class Guard:
    """Text may truly span lines. It is refused only if its lines would be whole rows of numbers."""

    path: Location
    separator: str
    width: int
    used: Sequence[int]

    def check_heading(self, lines: Sequence[str], starts: Container[int]) -> None:
        """The `lines` above the data; `starts` has the numbers of those that begin a record."""
        for at, line in enumerate(lines):
            if at not in starts and self._is_row(line.split(self.separator)):
                raise self._fault("the heading")

    def checked(self, batches: Batches) -> Batches:
        first = 0
        others = sorted(set(range(self.width)).difference(self.used))
        for batch in batches:
            for j in others:
                spans_lines = pc.match_substring_regex(batch[j].view("binary"), r"[\r\n]")
                for row in np.flatnonzero(spans_lines.to_numpy(zero_copy_only=False)).tolist():
                    if self._holds_rows(batch, row, j):
                        raise self._fault(f"row {first + row:,}")
            first += len(batch[0])
            yield batch

    def _holds_rows(self, batch: dict[int, Any], row: int, j: int) -> bool:
        def cell(column: int) -> bytes:
            content: bytes = batch[column][row].as_buffer().to_pybytes()
            return content

        def pieces(line: bytes) -> list[str]:
            return line.decode(errors="replace").split(self.separator)

        opening, *inner, closing = (cell(j) + b".").splitlines()
        if len(pieces(opening)) != self.width - j:
            return False
        own = [cell(column).decode(errors="replace") for column in range(self.width)]
        later = [*map(pieces, inner), pieces(closing[:-1]) + own[j + 1 :]]
        return self._is_row(own[:j] + pieces(opening)) and any(map(self._is_row, later))

    def _is_row(self, row: Sequence[str]) -> bool:
        kinds = (cells.kind_of(row[j].strip(' \t\r\n"')) for j in self.used)
        return len(row) == self.width and all(kind in ("number", "vector") for kind in kinds)

    def _fault(self, where: str) -> BadFile:
        return BadFile(
            f"{where} of {self.path} has a quote mark that opens a cell over the rows below it; "
            'remove the mark, or write it as """"'
        )
