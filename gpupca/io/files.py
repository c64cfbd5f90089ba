"""Files, folders and globs as one stream of rows."""

import glob
import os
import re
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.dtypes import Array, DType, result_dtype
from gpupca.extras import require
from gpupca.inputs import Columns, Matrix, Source, adapt, picked_from
from gpupca.inputs.matrix import is_thin
from gpupca.io.atomic import PathLike
from gpupca.io.kept import check_alike
from gpupca.io.readers import READERS, TABLE_READERS
from gpupca.io.readers.shard import BadFile, Kept, Shard, listed
from gpupca.io.readers.table import NOTHING_ASIDE, Aside


class Files(Source):
    """The rows of some files, in order. Only their headers are read until the batches are."""

    def __init__(
        self, paths: Iterable[Path], key: str | None, aside: Aside = NOTHING_ASIDE
    ) -> None:
        self.paths = tuple(paths)
        self.key = key
        self._shards: list[tuple[Path, Shard]] = []
        self._columns = Columns(0)
        for path in self.paths:
            with _naming(path):
                shard = _shard(path, key, aside)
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
                with _naming(path):
                    yield from part.read()

        fields = [field.with_nullable(True) for field in parts[0][1].schema] if parts else []
        return Kept(require("pyarrow", "formats").schema(fields), read) if parts else None

    def picked(self, numbers: Array) -> Iterator[tuple[Array, Array]]:
        if self.shape[0] is None:
            yield from picked_from(self._read(), numbers)
            return
        end = 0
        for path, shard in self._shards:
            first, end = end, end + (shard.rows or 0)
            own = numbers[slice(*np.searchsorted(numbers, [first, end]))]
            if not len(own):
                continue
            with _naming(path):
                scanned = (block for _, block in picked_from(map(adapt, shard.read()), own - first))
                for block in shard.pick(own - first) if shard.pick else scanned:
                    yield own[: len(block)], block
                    own = own[len(block) :]

    @property
    def shape(self) -> tuple[int | None, int]:
        """Rows and columns. The rows are None if a CSV file would have to be read to count them."""
        counts = [shard.rows for _, shard in self._shards]
        return None if None in counts else sum(filter(None, counts)), self._columns.width

    @property
    def is_thin(self) -> bool:
        counts = [shard.entries for _, shard in self._shards]
        shape = self.shape[0] or 0, self.shape[1]
        return None not in counts and is_thin(sum(filter(None, counts)), shape)

    def result_dtype(self) -> DType:
        return np.result_type(np.float32, *{result_dtype(s.dtype) for _, s in self._shards})

    def notes(self) -> list[str]:
        """What the user should know, each said once, of the first file that it holds for."""
        first = {note: path for path, shard in reversed(self._shards) for note in shard.notes}
        return [f"{path}: {note}" for note, path in first.items()]

    def batches(self) -> Iterator[Matrix]:
        """Each is read and decoded while the caller works on the one before."""
        with closing(self._read()) as batches, ThreadPoolExecutor(1) as reader:
            coming = reader.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = reader.submit(next, batches, None)
                yield batch

    def _read(self) -> Generator[Matrix, None, None]:
        for path, shard in self._shards:
            first_row = 0
            with _naming(path):
                for block in shard.read():
                    batch = adapt(block)
                    batch.names, batch.source, batch.first_row = shard.names, str(path), first_row
                    first_row += block.shape[0]
                    yield batch


def _shard(path: Path, key: str | None, aside: Aside) -> Shard:
    suffix = path.suffix.lower()
    if suffix in TABLE_READERS:
        return TABLE_READERS[suffix](path, key, aside)
    if aside.keep:
        raise BadFile(f"{path} has no named columns to keep; only Parquet and CSV have them")
    return READERS[suffix](path, key)


def open_files(
    paths: PathLike | Iterable[PathLike],
    key: str | None,
    *,
    keep: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Files:
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise ValueError("no files were given")
    files = Files(
        (file for path in given for file in _expand(os.fspath(path))), key, Aside(keep, ignore)
    )
    for note in files.notes():
        warnings.warn(note, UserWarning, stacklevel=3)
    return files


def _expand(text: str) -> list[Path]:
    path = Path(text).expanduser()
    if path.is_file():
        if path.suffix.lower() not in READERS:
            raise ValueError(f"{path} is of no known format; expected {', '.join(READERS)}")
        return [path]
    if path.is_dir():
        found = [file for file in path.rglob("*") if not _is_hidden(file.relative_to(path))]
    elif not (found := [Path(name) for name in glob.glob(str(path), recursive=True)]):
        raise FileNotFoundError(f"there is no file {text}")
    # A broken link stays, and fails when it is opened: to pass over it would lose a shard.
    files = [file for file in found if file.suffix.lower() in READERS and not file.is_dir()]
    # A folder of other shards opened before AnnData's files were read, and must still.
    others = [file for file in files if file.suffix.lower() != ".h5ad"]
    if 0 < len(others) < len(files):
        warnings.warn(f"{text}: its .h5ad files were passed over", UserWarning, stacklevel=2)
        files = others
    if not files:
        raise ValueError(f"{text} has no files of a known format: {', '.join(READERS)}")
    suffixes = sorted({file.suffix.lower() for file in files})
    if path.is_dir() and len(suffixes) > 1:  # such as labels.csv beside the embeddings
        example = path / f"*{suffixes[0]}"
        raise ValueError(f"{text} has {listed(suffixes)} files; choose with a glob: '{example}'")
    return sorted(files, key=_natural_order)


def _is_hidden(path: Path) -> bool:
    """Dot files, and the `_temporary` folders that Spark leaves."""
    return any(part.startswith((".", "_temporary", "__MACOSX")) for part in path.parts)


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", str(path).casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Each format's library has errors of its own, and few of them say which file."""
    try:
        yield
    except (BadFile, ImportError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise BadFile(f"{path} is truncated, damaged or in another format: {reason}") from error
