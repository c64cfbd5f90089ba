"""Moments of rows that are spread over a Dask cluster."""

from typing import Any

from gpupca import inputs
from gpupca.backends import dispatch
from gpupca.base.dtypes import Precision, check_precision
from gpupca.base.extras import require
from gpupca.gather import cluster
from gpupca.gather.moments import Moments
from gpupca.io.dataset import Dataset

__all__ = ["moments"]

require("dask", "dask")


def moments(data: Any, *, device: str = "auto", precision: Precision = "auto") -> Moments:
    """The moments of a Dask array, or of `gpupca.open(...)` with each file read on a worker.

    This runs on the current scheduler. Only O(d²) numbers leave each task, and the order of the
    merges is fixed, so neither timing nor a lost worker changes the result.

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
    if inputs.is_dask(data):
        return cluster.of_array(data, None, device, precision)
    if not isinstance(data, Dataset):
        raise TypeError(f"expected a Dask array or gpupca.open(...), not {type(data).__name__}")
    return cluster.of_files(data.__gpupca_source__(), device, precision)
