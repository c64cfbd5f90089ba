"""`gpupca.open`: the public wrapper of some files."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from gpupca import migrations
from gpupca.base.dtypes import HostArray
from gpupca.inputs import Rows, as_rows
from gpupca.io import kept
from gpupca.io.files import Files, described, open_files
from gpupca.io.paths import Location, PathLike, located
from gpupca.io.readers.choice import Request
from gpupca.io.remote import Remote
from gpupca.io.tables import Entry


class Dataset:
    """The rows of some files, as `gpupca.open` gives them. Each iteration gives all the batches.

    They are NumPy arrays, or SciPy's CSR from a sparse file.

    Attributes
    ----------
    paths : tuple of Path
    shape : (int or None, int)
        The rows are None if they would have to be read to be counted.
    skipped : dict
        With `skip_bad_rows`, the numbers of the rows that the last pass left out, by file.
    """

    __module__ = "gpupca"

    def __init__(self, files: Files) -> None:
        self._files = files

    @property
    def paths(self) -> tuple[Location, ...]:
        return self._files.paths

    @property
    def shape(self) -> tuple[int | None, int]:
        return as_rows(self).shape

    @property
    def skipped(self) -> dict[str, list[int]]:
        return {path: list(rows) for path, rows in self._files.skipped.by_file.items()}

    def columns(self) -> Any:
        """The kept columns as an Arrow table, with a row for each that the last pass gave."""
        if (columns := as_rows(self).kept) is None:
            raise ValueError("this data set has no kept columns; name them with keep=")
        if self._files.request.bad_as_nan and not self._files.skipped.is_whole:
            deque(self, 0)
        return kept.whole(columns)

    def __iter__(self) -> Iterator[HostArray]:
        return (batch.data for batch in as_rows(self).batches())

    def __gpupca_rows__(self) -> Rows:
        return as_rows(self._files)

    def __getstate__(self) -> dict[str, Any]:
        for path in self.paths:
            if isinstance(path, Remote):
                path.check_public()
        files = [(str(path), *rest) for path, *rest in self._files.entries]
        request = self._files.request._asdict()
        return migrations.stamped({"files": files, "key": self._files.key, "request": request})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.current("Dataset", state)
        entries = (Entry(located(path), *rest) for path, *rest in state["files"])
        self._files = Files(entries, state["key"], Request(**state["request"]))

    def __repr__(self) -> str:
        return f"<Dataset of shape {self.shape} in {len(self.paths):,} file(s)>"


def files_of(data: Dataset) -> Files:
    return data._files  # noqa: SLF001


def open_dataset(
    paths: PathLike | Iterable[PathLike],
    key: str | None = None,
    *,
    format: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header_lines: int | None = None,
    encoding: str | None = None,
    keep: str | Iterable[str] = (),
    skip_bad_rows: bool = False,
) -> Dataset:
    """Files of embeddings, to be streamed into `fit`, `transform` and the rest.

    Only headers are read here. Columns that are left out are reported by a warning.

    Parameters
    ----------
    paths : str or path, or several
        Files, folders, globs or Delta tables, here or at a URL.
    key : str, optional
        The column, tensor or data set to read, where a file has several. It may reach into nested
        data, as "doc.vector" does. Columns are listed as "a,b,c"; "*" is all those of numbers, ids
        too, and "*,-a" all but one.
    format : str, optional
        Such as "csv" or "parquet", whatever the files' ending.
    delimiter, decimal : str, optional
        For text: what parts the cells, and whether the decimal mark is "." or ",".
    header_lines : int, optional
        For text: the lines above the data. Like the others, it is found from the file if not given.
    encoding : str, optional
        For text: any of Python's, such as "cp1252". By default it is UTF-8.
    keep : str, or several
        Columns that are no features, but go with their rows to `columns()` or into an `Index`.
    skip_bad_rows : bool
        Leave out rows with NaN, infinity or a bad cell; and zeros, where a length is needed.

    Examples
    --------
    >>> np.save("part1.npy", np.eye(3))
    >>> np.save("part2.npy", np.ones((2, 3)))
    >>> gpupca.open("part*.npy").shape
    (5, 3)
    """
    request = described(format, delimiter, decimal, header_lines, encoding)
    names = tuple(dict.fromkeys([keep] if isinstance(keep, str) else keep))
    return Dataset(
        open_files(paths, key, request._replace(keep=names, bad_as_nan=bool(skip_bad_rows)))
    )
