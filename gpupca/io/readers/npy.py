"""NumPy's .npy and .npz."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO

import numpy as np

from gpupca.base.dtypes import DType, HostArray, is_real
from gpupca.base.ranges import slices
from gpupca.io.paths import Location, local, size_of
from gpupca.io.readers import sparse
from gpupca.io.readers.shard import (
    DECODED_VALUES,
    Shard,
    check_array,
    check_length,
    listed,
    mapped,
    pick,
    preallocated,
)

SPARSE_MEMBERS = {"format.npy", "shape.npy", "data.npy"}


def read_npy(path: Location, key: str | None) -> Shard:
    with path.open("rb") as file:
        shape, by_column, dtype = _header(file)
        start = file.tell()
    n, d = check_array(path, shape, dtype)
    check_length(path, size_of(path) - start, n, d * dtype.itemsize)
    read = partial(mapped, path, start, (n, d), dtype, "F" if by_column else "C")
    return preallocated(path, Shard(n, d, dtype, lambda: [read()]))


def read_npz(path: Location, key: str | None) -> Shard:
    tables = {}
    with zipfile.ZipFile(local(path)) as archive:
        if key is None and set(archive.namelist()) >= SPARSE_MEMBERS:
            return _read_sparse(path, archive)
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    header = _header(file)
                    if len(header[0]) == 2 and is_real(header[2]):
                        tables[member.filename.removesuffix(".npy")] = member, header, file.tell()
    name = pick(path, [*tables], key, "2-D array")
    member, (shape, by_column, dtype), start = tables[name]
    n, d = check_array(path, shape, dtype)
    check_length(path, member.file_size - start, n, d * dtype.itemsize)

    def read() -> Iterator[HostArray]:
        with zipfile.ZipFile(local(path)) as archive, archive.open(member.filename) as file:
            file.read(start)
            if by_column:  # a row's values lie all over the member, so it is unpacked to disk
                with tempfile.TemporaryFile() as unpacked:
                    shutil.copyfileobj(file, unpacked)
                    unpacked.flush()
                    yield from mapped(unpacked, 0, (n, d), dtype, "F")
                return
            for rows in slices(n, DECODED_VALUES // d):
                count = rows.stop - rows.start
                yield np.frombuffer(file.read(count * d * dtype.itemsize), dtype).reshape(count, d)

    return Shard(n, d, dtype, lambda: [read()], chosen=f"array {listed([name])}")


def _read_sparse(path: Location, archive: zipfile.ZipFile) -> Shard:
    """What `scipy.sparse.save_npz` wrote."""
    with ExitStack() as stack:
        layout, shape, values = (
            _Member(archive, name, stack) for name in ("format", "shape", "data")
        )
        name, sizes = layout[0:1].astype(str)[0], shape[0:3]

    @contextmanager
    def opened() -> Iterator[dict[str, "_Member"]]:
        with zipfile.ZipFile(local(path)) as again, ExitStack() as stack:
            names = ("data", "row", "col") if name == "coo" else ("data", "indices", "indptr")
            yield {name: _Member(again, name, stack) for name in names}

    return sparse.shard(path, str(name), sizes, values.dtype, values.size, opened)


class _Member:
    """A 1-D array in an archive, which is unpacked as far as it is sliced."""

    def __init__(self, archive: zipfile.ZipFile, name: str, stack: ExitStack) -> None:
        self._file = stack.enter_context(archive.open(f"{name}.npy"))
        shape, _, self.dtype = _header(self._file)
        self.size, self._start = math.prod(shape), self._file.tell()
        if (
            self.size * self.dtype.itemsize
            != archive.getinfo(f"{name}.npy").file_size - self._start
        ):
            raise ValueError(f"its {name} is not of the size that its header claims")

    def __getitem__(self, span: slice) -> HostArray:
        self._file.seek(self._start + span.start * self.dtype.itemsize)
        count = min(span.stop, self.size) - span.start
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    # NumPy reads as many bytes as the file claims before it checks the claim.
    length = int.from_bytes(file.read(4), "little")
    if length >= 1 << 16:
        raise ValueError(f"its header claims to be {length:,} bytes long")
    file.seek(file.tell() - 4)
    return np.lib.format.read_array_header_2_0(file)
