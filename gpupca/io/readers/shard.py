"""What every reader gives, and the pieces that they share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

import numpy as np

from gpupca.base.dtypes import FLOAT32, DType, HostArray, is_real
from gpupca.base.ranges import slices
from gpupca.inputs import Kept
from gpupca.io.paths import Location, local
from gpupca.io.remote import Remote

MAX_COLUMNS = 1 << 24
MAPPED_VALUES = 1 << 25  # in a batch that is a window on the file
DECODED_VALUES = 1 << 22  # in a batch that has to be built
END_ROWS, END_VALUES = 16, 32  # so many zeros are no accident


class BadFile(ValueError):
    """A fault whose message already names the file."""


class BadRow(BadFile):
    """A fault in a row, which is counted from the start of its part of the file."""

    def __init__(self, row: int, rest: str) -> None:
        super().__init__(row, rest)
        self.row, self._rest = row, rest

    def __str__(self) -> str:
        return f"row {self.row:,} of {self._rest}"


@dataclass(frozen=True)
class Shard:
    """One file, of which only the header has been read."""

    rows: int | None  # None if it takes a pass to count them
    width: int
    dtype: DType
    # Its batches, in runs that can be decoded side by side. Each opens the file when it starts.
    parts: Callable[[], Iterable[Iterator[HostArray]]]
    names: tuple[str, ...] | None = None
    left_out: tuple[str, ...] = ()  # columns that are neither used nor kept
    entries: int | None = None  # if its batches are SciPy's CSR
    kept: Kept | None = None
    # Blocks of the rows of some rising numbers, if that takes less than reading them all.
    pick: Callable[[HostArray], Iterator[HostArray]] | None = None
    chosen: str | None = None  # the key or columns that are read, where there could be others


EMPTY = Shard(0, 0, FLOAT32, list)


def ending(path: Location) -> str:
    """In lower case, as ".csv" or ".csv.gz"."""
    last = path.suffix.lower()
    return "".join(Path(path.name).suffixes[-2:]).lower() if last == ".gz" else last


def check_array(path: Location, shape: Sequence[int], dtype: DType) -> tuple[int, int]:
    """The rows and columns of an array, if it is a table of numbers."""
    if len(shape) and shape[0] == 0:
        return 0, 0
    if len(shape) != 2 or min(shape) < 0:
        raise BadFile(f"{path} holds an array of shape {tuple(shape)}; expected rows × columns")
    if not is_real(dtype):
        raise BadFile(f"{path} holds {dtype}, not real numbers; save it as float32 or float16")
    if not 0 < shape[1] <= MAX_COLUMNS:
        raise BadFile(f"{path} claims {shape[1]:,} columns; expected 1 to {MAX_COLUMNS:,}")
    return shape[0], shape[1]


def check_length(path: Location, found: int, rows: int, row_bytes: int) -> None:
    """Hold a header's claim against the bytes that follow it, before anything is sized by it."""
    if found < rows * row_bytes:
        raise BadFile(
            f"{path} is truncated: it ends in row {found // row_bytes:,} of the {rows:,} that "
            "its header claims"
        )
    if extra := found - rows * row_bytes:
        raise BadFile(f"{path} has {extra:,} bytes beyond the {rows:,} rows that its header claims")


def preallocated(path: Location, shard: Shard) -> Shard:
    """For formats that are sized first, and give zeros where they were never filled."""

    def checked(blocks: Iterator[HostArray]) -> Iterator[HostArray]:
        last = np.ones((1, 1))
        for block in blocks:
            yield block
            last = block[-END_ROWS:].copy()
        if len(last) > 2 and last.size >= END_VALUES and not last.any():
            first = next(next(iter(shard.parts())))[:END_ROWS]
            if first.any(axis=1).all() and np.mean(first != 0) > 0.25:  # so it is not by chance
                raise BadFile(
                    f"{path} ends in rows of zeros, as when its writer stopped early; cut them "
                    "off, or if they are meant, pass the array itself or save it as safetensors"
                )

    def parts() -> list[Iterator[HostArray]]:
        own = list(shard.parts())
        return [*own[:-1], *map(checked, own[-1:])]

    return replace(shard, parts=parts)


def mapped(
    file: Location | IO[bytes],
    offset: int,
    shape: tuple[int, int],
    dtype: DType,
    order: Literal["C", "F"] = "C",
) -> Iterator[HostArray]:
    """Each batch has a map of its own, so the pages of earlier ones are not held."""
    if isinstance(file, Remote) and order == "C":
        row_bytes = shape[1] * dtype.itemsize
        with file.open(planned=[range(offset, offset + shape[0] * row_bytes)]) as opened:
            opened.seek(offset)
            for rows in slices(shape[0], DECODED_VALUES // shape[1]):
                raw = opened.read((rows.stop - rows.start) * row_bytes)
                yield np.frombuffer(raw, dtype).reshape(-1, shape[1])
        return
    file = local(file) if isinstance(file, Remote) else file
    for rows in slices(shape[0], MAPPED_VALUES // max(shape[1], 1)):
        yield np.asarray(np.memmap(file, dtype, "r", offset, shape, order)[rows])


def pick(path: Location, candidates: Sequence[str], key: str | None, noun: str) -> str:
    """The candidate that `key` names, or the only one. Letter case matters only if it must."""
    if key is None and len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise BadFile(f"{path} has no {noun}")
    if key is None:
        raise BadFile(
            f"{path} has more than one {noun}: {listed(candidates)}; choose with --key (key=)"
        )
    for same in (str, lambda name: name.strip(" /").casefold()):
        matches = [name for name in candidates if same(name) == same(key)]
        if len(matches) == 1:
            return matches[0]
    raise BadFile(f"{path} has no single {noun} named {key!r}; it has {listed(candidates)}")


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more
