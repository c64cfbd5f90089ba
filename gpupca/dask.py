"""Moments of rows that are spread over a Dask cluster."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.base.dtypes import Precision, check_precision
from gpupca.base.extras import require
from gpupca.dataset import Dataset, files_of
from gpupca.gather import cluster
from gpupca.gather.moments import Moments
from gpupca.inputs import Rows, chunks
from gpupca.io.files import Files
from gpupca.io.paths import Location
from gpupca.io.remote import Remote
from gpupca.io.tables import Entry

__all__ = ["moments"]

require("dask", "dask")

SAMPLED_BYTES = 1 << 14


def moments(data: Any, *, device: str = "auto", precision: Precision = "auto") -> Moments:
    """The moments of a Dask array, or of `gpupca.open(...)` with each file read on a worker.

    This runs on the current scheduler. Only O(d²) numbers leave each task, and the order of the
    merges is fixed, so neither timing nor a lost worker changes the result. URLs with a
    password or a query are read by this process, since a task would show them to the cluster.

    Parameters
    ----------
    data : Dask array of shape (n, d), or what `gpupca.open` gave
    device, precision
        As for `Moments`, on each worker.

    Examples
    --------
    >>> import dask.array
    >>> gpupca.dask.moments(dask.array.ones((100, 3), chunks=(25, 3)), device="cpu")
    <Moments of 100 rows × 3 on cpu>
    """
    check_precision(precision)
    dispatch.check_device(device)
    if not (inputs.is_dask(data) or isinstance(data, Dataset)):
        raise TypeError(f"expected a Dask array or gpupca.open(...), not {type(data).__name__}")
    rows = inputs.as_rows(data)
    if isinstance(data, Dataset) and rows.shape[1] and not any(map(_has_secrets, data.paths)):
        rows = replace(rows, on_workers=partial(_by_file, files_of(data)))
    return cluster.moments(rows, device, precision)


def _has_secrets(path: Location) -> bool:
    return isinstance(path, Remote) and bool(path.secrets)


def _by_file(files: Files, job: Callable[[Rows], Any], join: Callable[..., Any]) -> Any:
    def of_file(entry: Entry, expected: object) -> Any:
        if _fingerprint(entry.path) != expected:
            raise ValueError(
                f"a worker has another file at {entry.path} than this process; put the files where "
                "all see the same ones"
            )
        return job(inputs.as_rows(Files([entry], key, request)))

    key, request, tasks = files.key, files.request, []
    files.check_unchanged()
    for entry in files.entries:
        path = entry.path if isinstance(entry.path, Remote) else entry.path.absolute()
        # A partial, so that Dask does not look inside the arguments for tasks.
        tasks.append(
            chunks.delayed(partial(of_file, entry._replace(path=path), _fingerprint(path)))()
        )
    total = chunks.joined(tasks, join)
    files.check_unchanged()
    return total


def _fingerprint(path: Location) -> object:
    """A copy has another time, and shards have equal sizes, so a few of its bytes are read."""
    if isinstance(path, Remote):
        return path.version()
    size, crc = path.stat().st_size, 0
    with path.open("rb") as file:
        for start in (0, size // 2, max(size - SAMPLED_BYTES, 0)):
            file.seek(start)
            crc = zlib.crc32(file.read(SAMPLED_BYTES), crc)
    return size, crc
