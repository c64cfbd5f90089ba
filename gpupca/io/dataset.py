"""`gpupca.open`: the public wrapper of some files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from gpupca.base.dtypes import HostArray
from gpupca.io.files import Files, open_files
from gpupca.io.paths import PathLike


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

    def __reduce__(self) -> tuple[type["Dataset"], tuple[object, ...]]:
        return Dataset, (self.paths, self._files.key)

    def __repr__(self) -> str:
        return f"<Dataset of shape {self.shape} in {len(self.paths):,} file(s)>"


def open_dataset(paths: PathLike | Iterable[PathLike], key: str | None = None) -> Dataset:
    """Files of embeddings, to be streamed into `fit`, `transform` and the rest.

    Only headers are read here. Columns that are left out are reported by a warning.

    Parameters
    ----------
    paths : str or path, or several
        Files, folders or globs.
    key : str, optional
        The column, tensor or data set to read, where a file has several.

    Examples
    --------
    >>> np.save("part1.npy", np.eye(3))
    >>> np.save("part2.npy", np.ones((2, 3)))
    >>> gpupca.open("part*.npy").shape
    (5, 3)
    """
    return Dataset(open_files(paths, key), key)
