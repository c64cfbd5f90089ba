"""Files, folders and globs as one stream of rows."""

import errno
import io
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gpupca.backends.cpu import threads
from gpupca.base.dtypes import DType, HostArray, result_dtype
from gpupca.inputs import Columns, Kept, Matrix, Needs, Rows, adapt
from gpupca.inputs.matrix import is_sparse
from gpupca.inputs.rows import picked_from
from gpupca.io import kept
from gpupca.io.listing import check_distinct, expand
from gpupca.io.paths import Location, PathLike, each, version_of
from gpupca.io.read_ahead import in_order
from gpupca.io.readers import ARRAY_READERS, ENDINGS, FORMATS, TABLE_READERS
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import BadFile, BadRow, Shard, ending, listed
from gpupca.io.remote import Remote
from gpupca.io.skipping import Skipped
from gpupca.io.tables import Entry, with_constants

SPELLED = {"\\t": "\t", "tab": "\t", "space": " "}  # delimiters
Item = TypeVar("Item")
_Placed: TypeAlias = tuple[int, int, Matrix | None]  # the numbers of a file and a part; a batch


class Files:
    """The rows of some files, in order. Only their headers are read until the batches are."""

    def __init__(
        self,
        files: Iterable[Location | Entry],
        key: str | None,
        request: Request | None = None,
        skipped: Skipped | None = None,
    ) -> None:
        self.entries = tuple(file if isinstance(file, Entry) else Entry(file) for file in files)
        self.paths = tuple(entry.path for entry in self.entries)
        self.key, self.request = key, request or Request()
        self.skipped = skipped or Skipped()
        self._columns = Columns(0)
        self._versions: dict[Location, object] = {}
        self._has_urls = any(isinstance(path, Remote) for path in self.paths)
        shards = each(self._opened, self.entries, self._has_urls)
        self._shards = [pair for pair in zip(self.paths, shards, strict=True) if pair[1].rows != 0]
        for path, shard in self._shards:
            own, first = Columns(shard.width, shard.names), str(self._shards[0][0])
            try:
                self._columns = (self._columns if self._columns.width else own).join(
                    own, first, f"row 0 of {path}"
                )
            except ValueError as error:
                raise BadFile(f"{error}{'; see --key (key=)' * bool(shard.names)}") from None

    def _opened(self, entry: Entry) -> Shard:
        self._versions[entry.path] = version_of(entry.path)
        with _naming(entry.path):
            request = self.request._replace(
                live=entry.live, partitions=[*entry.constants()], is_last=entry is self.entries[-1]
            )
            return _shard(entry, self.key, request)

    def __gpupca_rows__(self) -> Rows:
        return self._rows

    @cached_property
    def _rows(self) -> Rows:
        counts, (n, d) = [shard.entries for _, shard in self._shards], self.shape
        sparse = None not in counts and is_sparse(sum(filter(None, counts)), (n or 0, d))
        pick = None if n is None else self._picked
        rows = Rows(self.batches, (n, d), sparse, kept=self._kept(), pick=pick, reopen=self._suited)
        return self.skipped.from_rows(rows, self.request) if self.request.bad_as_nan else rows

    def _suited(self, needs: Needs) -> Rows:
        old, is_table = self.request, any(shard.chosen for _, shard in self._shards)
        by_name = is_table and needs.features != self._columns.names
        request = old._replace(
            fills=old.fills or (needs.fills and (is_table or old.bad_as_nan)),
            needs_length=old.needs_length or (needs.needs_length and old.bad_as_nan),
            features=(by_name and needs.features) or old.features,
        )
        if request == old:
            return self._rows
        self.check_unchanged()
        return Files(self.entries, self.key, request, self.skipped).__gpupca_rows__()

    def _kept(self) -> Kept | None:
        """The columns to keep, from all the files."""
        parts = [(path, shard.kept) for path, shard in self._shards if shard.kept]
        if not parts:
            return None
        schema = kept.in_common([(path, part.schema) for path, part in parts])

        def read() -> Iterator[Any]:
            for path, part in parts:
                yield from map(partial(kept.typed_as, schema), self._guarded(path, part.read))
            self.check_unchanged()

        return Kept(schema, read)

    def _picked(self, numbers: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
        end = 0
        for path, shard in self._shards:
            first, end = end, end + (shard.rows or 0)
            own = numbers[slice(*np.searchsorted(numbers, [first, end]))]
            if not len(own):
                continue
            for block in self._guarded(path, partial(_picked, shard, own - first)):
                yield own[: len(block)], block
                own = own[len(block) :]
            self.check_unchanged(path)

    @property
    def shape(self) -> tuple[int | None, int]:
        """Rows and columns. The rows are None if text would have to be read to count them."""
        counts = [shard.rows for _, shard in self._shards]
        return None if None in counts else sum(filter(None, counts)), self._columns.width

    def dtypes(self) -> set[DType]:
        return {shard.dtype for _, shard in self._shards}

    def result_dtype(self) -> DType:
        return np.result_type(np.float32, *map(result_dtype, self.dtypes()))

    def first_of(self, field: str) -> list[tuple[Location, Any]]:
        """Each value of this field of their shards, after the first file that has it."""
        first = {getattr(shard, field): path for path, shard in reversed(self._shards)}
        return [(path, value) for value, path in reversed(first.items()) if value]

    def check_unchanged(self, *paths: Location) -> None:
        """Their headers were read at the start, so other contents would be misread or cut short."""

        def check(path: Location) -> None:
            if version_of(path, afresh=True) != self._versions[path]:
                raise BadFile(f"{path} has changed since it was opened; open it again")

        each(check, paths or self.paths, self._has_urls)

    def _glance_at(self, path: Location) -> None:
        """For each batch. An object at a URL is checked only after a pass, since that is slow."""
        if version_of(path) != self._versions[path]:
            self.check_unchanged(path)

    def batches(self) -> Iterator[Matrix]:
        """They are decoded on other threads, while the caller works on earlier ones."""
        for path in self.paths:
            self._glance_at(path)
        workers = threads.available() + self._has_urls  # one may be waiting for the store
        last_file, last_part, part_start, first_row = -1, -1, 0, 0
        try:
            for file, part, batch in in_order(self._parts(), workers, _bytes_of):
                if file != last_file:
                    last_file, first_row = file, 0
                if part != last_part:
                    last_part, part_start = part, first_row
                if batch is not None:
                    self._glance_at(self._shards[file][0])  # it may be a window on the file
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

    def _guarded(self, path: Location, read: Callable[[], Iterable[Item]]) -> Iterator[Item]:
        self._glance_at(path)
        try:
            with _naming(path):
                for item in read():
                    yield item
                    self._glance_at(path)
        except (ValueError, ConnectionError):
            self.check_unchanged(path)  # which would be the cause
            raise


def _by_name(path: Location, shard: Shard, wanted: tuple[str, ...]) -> Shard:
    """With just a model's features, in its order."""
    if not (wanted and shard.names) or shard.names == wanted:
        return shard
    places = {name: at for at, name in enumerate(shard.names)}
    if absent := [name for name in wanted if name not in places]:
        raise BadFile(
            f"the feature names should match those seen before, but {path} has no column of "
            f"numbers named {listed(absent)}"
        )
    if len(places) < shard.width:  # then names cannot say which is which
        return shard
    columns = [places[name] for name in wanted]

    def parts() -> Iterator[Iterator[HostArray]]:
        return ((block[:, columns] for block in part) for part in shard.parts())

    return replace(shard, width=len(wanted), names=wanted, parts=parts, pick=None)


def _picked(shard: Shard, numbers: HostArray) -> Iterator[HostArray]:
    if shard.pick:
        return shard.pick(numbers)
    batches = map(adapt, itertools.chain.from_iterable(shard.parts()))
    return (block for _, block in picked_from(batches, numbers))


def _bytes_of(placed: _Placed) -> int:
    if (batch := placed[2]) is None:
        return 0
    return int(batch.data.nbytes if batch.is_dense else batch.data.nnz * (8 + batch.dtype.itemsize))


def _shard(entry: Entry, key: str | None, request: Request) -> Shard:
    path, names = entry.path, request.keep
    constants = {name: value for name, value in entry.constants().items() if name in names}
    if constants and entry.partition is None:
        with suppress(BadFile):  # a file may hold such columns itself, with their types
            return _shard(entry._replace(partition={}), key, request)
    own = [name for name in names if name not in constants]
    request = request._replace(keep=own, ignore=[*request.ignore, *constants])
    if (kind := request.format or ending(path).removesuffix(".gz")) in TABLE_READERS:
        shard = _by_name(path, TABLE_READERS[kind](path, key, request), tuple(request.features))
    elif own:
        raise BadFile(f"{path} has no named columns to keep; only tables such as Parquet have them")
    else:
        shard = ARRAY_READERS[kind](path, key)
    return with_constants(shard, names, constants) if constants and shard.rows != 0 else shard


def described(
    format: Any, delimiter: Any, decimal: Any, header_lines: Any, encoding: Any
) -> Request:
    """What a user says of some files, checked."""
    if format is not None:
        format = "." + str(format).lower().strip(".").removesuffix(".gz")
        if format not in ENDINGS:
            raise ValueError(f"format must be one of {FORMATS}; not {format[1:]!r}")
    if delimiter is not None:
        delimiter = SPELLED.get(str(delimiter).lower(), str(delimiter))
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
            raise ValueError(f"delimiter must be one character, tab or space; not {delimiter!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    if not (header_lines is None or (isinstance(header_lines, int) and header_lines >= 0)):
        raise ValueError(f"header_lines must be a whole number from 0, not {header_lines!r}")
    try:
        encoding = io.TextIOWrapper(io.BytesIO(), str(encoding or "utf-8")).encoding
    except LookupError:
        raise ValueError(f"encoding must be one of Python's, as cp1252; not {encoding!r}") from None
    layout = Request(format=format, delimiter=delimiter, decimal=decimal, header_lines=header_lines)
    return layout._replace(encoding=encoding)


def open_files(
    paths: PathLike | Iterable[PathLike], key: str | None, request: Request | None = None
) -> Files:
    given = [paths] if isinstance(paths, str | os.PathLike | Remote) else list(paths)
    if not given:
        raise ValueError("no files were given")
    format = request.format if request else None
    files = Files(expand(given, format), key, request)
    check_distinct(files.paths)
    for path, names in files.first_of("left_out"):
        warnings.warn(f"{path}: columns left out: {listed(names)}", stacklevel=3)
    return files


@contextmanager
def _naming(path: Location) -> Iterator[None]:
    """Each format's library has errors of its own, and few of them say which file."""
    try:
        yield
    except (BadFile, ImportError, FileNotFoundError, PermissionError, ConnectionError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise MemoryError(f"reading {path} ran out of memory: {reason}") from error
        if isinstance(error, NotImplementedError):
            raise BadFile(f"{path} uses a type or a feature that is not read: {reason}") from error
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ENOSPC, errno.EMFILE):
            raise OSError(f"reading {path} failed: {reason}") from error
        raise BadFile(
            f"{path} is truncated, damaged or in another format (see --format): {reason}"
        ) from error
