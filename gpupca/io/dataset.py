"""`gpupca.open`: the public wrapper of some files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from gpupca.base.dtypes import HostArray
from gpupca.io.files import Files, described, open_files
from gpupca.io.paths import PathLike
from gpupca.io.readers.choice import Request
from gpupca.io.tables import Entry


class Dataset:
    """The rows of some files, in order. Iterating gives batches, as often as you like.

    They are NumPy arrays, or SciPy's CSR from a sparse file.

    Attributes
    ----------
    paths : tuple of Path
    shape : (int or None, int)
        The rows are None if a text file would have to be read to count them.
    """

    def __init__(self, paths: Iterable[Path] | Files, key: str | None) -> None:
        self._files = paths if isinstance(paths, Files) else Files(paths, key)
        self.paths = self._files.paths

    @property
    def shape(self) -> tuple[int | None, int]:
        return self._files.shape

    def __iter__(self) -> Iterator[HostArray]:
        return (batch.data for batch in self._files.batches())

    def __gpupca_source__(self) -> Files:
        return self._files

    def __reduce__(self) -> tuple[object, ...]:
        return _opened_again, (self._files.entries, self._files.key, self._files.request)

    def __repr__(self) -> str:
        return f"<Dataset of shape {self.shape} in {len(self.paths):,} file(s)>"


def _opened_again(entries: Iterable[Entry], key: str | None, request: Request) -> Dataset:
    return Dataset(Files(entries, key, request), key)


def open_dataset(
    paths: PathLike | Iterable[PathLike],
    key: str | None = None,
    *,
    format: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header_lines: int | None = None,
) -> Dataset:
    """Files of embeddings, to be streamed into `fit`, `transform` and the rest.

    Only headers are read here. Columns that are left out are reported by a warning.

    Parameters
    ----------
    paths : str or path, or several
        Files, folders, globs or Delta tables, here or at a URL.
    key : str, optional
        The column, tensor or data set to read, where a file has several. It may reach into nested
        data, as "doc.vector" does.
    format : str, optional
        Such as "csv" or "parquet", whatever the files' ending.
    delimiter, decimal : str, optional
        For text: what parts the cells, and whether the decimal mark is "." or ",".
    header_lines : int, optional
        For text: the lines above the data. Like the others, it is found from the file if not given.

    Examples
    --------
    >>> np.save("part1.npy", np.eye(3))
    >>> np.save("part2.npy", np.ones((2, 3)))
    >>> gpupca.open("part*.npy").shape
    (5, 3)
    """
    request = described(format, delimiter, decimal, header_lines)
    return Dataset(open_files(paths, key, request), key)
