"""Files, folders and globs as one stream of rows."""

import errno
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.base.dtypes import DType, HostArray, result_dtype
from gpupca.base.extras import require
from gpupca.inputs import Columns, Matrix, Source, adapt, picked_from
from gpupca.inputs.matrix import is_sparse
from gpupca.io.kept import check_alike
from gpupca.io.listing import expand
from gpupca.io.paths import PathLike
from gpupca.io.read_ahead import in_order
from gpupca.io.readers import ARRAY_READERS, TABLE_READERS
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import BadFile, BadRow, Kept, Shard, ending

Item = TypeVar("Item")
_Placed: TypeAlias = tuple[int, int, Matrix | None]  # the numbers of a file and a part; a batch


class Files(Source):
    """The rows of some files, in order. Only their headers are read until the batches are."""

    def __init__(
        self, paths: Iterable[Path], key: str | None, request: Request | None = None
    ) -> None:
        self.paths = tuple(paths)
        self.key = key
        self._shards: list[tuple[Path, Shard]] = []
        self._columns = Columns(0)
        self._stamps = {path: _stamp(path) for path in self.paths}
        for path in self.paths:
            with _naming(path):
                shard = _shard(path, key, request or Request())
            if shard.rows == 0:
                continue
            columns = Columns(shard.width, shard.names)
            if self._shards:
                columns = self._columns.join(columns, str(self._shards[0][0]), f"row 0 of {path}")
            self._columns = columns
            self._shards.append((path, shard))

    def kept(self) -> Kept | None:
        """The columns to keep, from all the files."""
        parts = [(path, shard.kept) for path, shard in self._shards if shard.kept]
        check_alike([(path, part.schema) for path, part in parts])

        def read() -> Iterator[Any]:
            for path, part in parts:
                yield from self._guarded(path, part.read)

        fields = [field.with_nullable(True) for field in parts[0][1].schema] if parts else []
        return Kept(require("pyarrow", "formats").schema(fields), read) if parts else None

    def picked(self, numbers: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
        if self.shape[0] is None:
            yield from picked_from(self.batches(), numbers)
            return
        end = 0
        for path, shard in self._shards:
            first, end = end, end + (shard.rows or 0)
            own = numbers[slice(*np.searchsorted(numbers, [first, end]))]
            if not len(own):
                continue
            for block in self._guarded(path, partial(_picked, shard, own - first)):
                yield own[: len(block)], block
                own = own[len(block) :]

    @property
    def shape(self) -> tuple[int | None, int]:
        """Rows and columns. The rows are None if text would have to be read to count them."""
        counts = [shard.rows for _, shard in self._shards]
        return None if None in counts else sum(filter(None, counts)), self._columns.width

    @property
    def is_sparse(self) -> bool:
        counts = [shard.entries for _, shard in self._shards]
        shape = self.shape[0] or 0, self.shape[1]
        return None not in counts and is_sparse(sum(filter(None, counts)), shape)

    def dtypes(self) -> set[DType]:
        return {shard.dtype for _, shard in self._shards}

    def result_dtype(self) -> DType:
        return np.result_type(np.float32, *map(result_dtype, self.dtypes()))

    def notes(self) -> list[str]:
        """What the user should know, each said once, of the first file that it holds for."""
        first = {note: path for path, shard in reversed(self._shards) for note in shard.notes}
        return [f"{path}: {note}" for note, path in first.items()]

    def choices(self) -> list[str]:
        """Which key or columns are read, and from the first file that each holds for."""
        first = {shard.chosen: path for path, shard in reversed(self._shards) if shard.chosen}
        return [f"{path}: reading {chosen}" for chosen, path in reversed(first.items())]

    def check_unchanged(self, *paths: Path) -> None:
        """Their headers were read at the start, so other contents would be misread or cut short."""
        for path in paths or self.paths:
            if _stamp(path) != self._stamps[path]:
                raise BadFile(f"{path} has changed since it was opened; open it again")

    def batches(self) -> Iterator[Matrix]:
        """They are decoded on other threads, while the caller works on earlier ones."""
        self.check_unchanged()
        last_file, last_part, part_start, first_row = -1, -1, 0, 0
        try:
            for file, part, batch in in_order(self._parts(), threads.available(), _bytes_of):
                if file != last_file:
                    last_file, first_row = file, 0
                if part != last_part:
                    last_part, part_start = part, first_row
                if batch is not None:
                    self.check_unchanged(self._shards[file][0])  # it may be a window on the file
                    batch.first_row = first_row
                    first_row += batch.shape[0]
                    yield batch
        except BadRow as fault:
            fault.row += part_start
            raise BadFile(str(fault)) from None
        self.check_unchanged()

    def _parts(self) -> Iterator[Iterator[_Placed]]:
        def placed(file: int, part: int, blocks: Iterator[HostArray]) -> Iterator[_Placed]:
            path, shard = self._shards[file]
            yield file, part, None  # so that a fault in its first batch can be placed
            for block in self._guarded(path, lambda: blocks):
                batch = adapt(block)
                batch.names, batch.source = shard.names, str(path)
                yield file, part, batch

        numbers = itertools.count()
        for file, (path, shard) in enumerate(self._shards):
            for blocks in self._guarded(path, shard.parts):
                yield placed(file, next(numbers), blocks)

    def _guarded(self, path: Path, read: Callable[[], Iterable[Item]]) -> Iterator[Item]:
        self.check_unchanged(path)
        try:
            with _naming(path):
                for item in read():
                    yield item
                    self.check_unchanged(path)
        except ValueError:
            self.check_unchanged(path)  # which would be the cause
            raise


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _picked(shard: Shard, numbers: HostArray) -> Iterator[HostArray]:
    if shard.pick:
        return shard.pick(numbers)
    batches = map(adapt, itertools.chain.from_iterable(shard.parts()))
    return (block for _, block in picked_from(batches, numbers))


def _bytes_of(placed: _Placed) -> int:
    if (batch := placed[2]) is None:
        return 0
    return int(batch.data.nbytes if batch.is_dense else batch.data.nnz * (8 + batch.dtype.itemsize))


def _shard(path: Path, key: str | None, request: Request) -> Shard:
    if ending(path) in TABLE_READERS:
        return TABLE_READERS[ending(path)](path, key, request)
    if request.keep:
        raise BadFile(f"{path} has no named columns to keep; only tables such as Parquet have them")
    return ARRAY_READERS[ending(path)](path, key)


def open_files(
    paths: PathLike | Iterable[PathLike], key: str | None, request: Request | None = None
) -> Files:
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise ValueError("no files were given")
    files = Files((file for path in given for file in expand(os.fspath(path))), key, request)
    for note in files.notes():
        warnings.warn(note, UserWarning, stacklevel=3)
    return files


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Each format's library has errors of its own, and few of them say which file."""
    try:
        yield
    except (BadFile, ImportError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        if isinstance(error, NotImplementedError):
            raise BadFile(f"{path} uses a type or a feature that is not read: {reason}") from error
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ENOSPC, errno.EMFILE):
            raise OSError(f"reading {path} failed: {reason}") from error
        raise BadFile(f"{path} is truncated, damaged or in another format: {reason}") from error
