"""HDF5."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.base.dtypes import FLOAT64, DType, HostArray, is_real, result_dtype
from gpupca.base.extras import h5py
from gpupca.base.ranges import slices
from gpupca.inputs import stored
from gpupca.io.paths import Location, local
from gpupca.io.readers.hdf5_layout import filters_of, parts_of
from gpupca.io.readers.shard import (
    DECODED_VALUES,
    BadFile,
    Shard,
    check_array,
    listed,
    pick,
    preallocated,
)

# By which netCDF and its kin store a mask.
MISSING_MARKS = ("_FillValue", "missing_value", "FillValue", "fill_value", "nodata")
LEAST_FILL = 999  # a data set's own fill value of this size is a mark; a smaller one may be data
UNPACKING = {"scale_factor": 1, "add_offset": 0}


def read(path: Location, key: str | None) -> Shard:
    @contextmanager
    def opened() -> Iterator[Any]:
        with h5py.File(local(path), "r") as file:
            try:
                yield file[name]
            except OSError:
                _check_filters(path, file[name])
                raise

    with h5py.File(local(path), "r") as file:
        name = pick(path, candidates(path, file, key, is_table), key, "2-D data set")
        data = file[name]
        n, d = check_array(path, data.shape, dtype := data.dtype)
        marks = [mark for kind in MISSING_MARKS for mark in np.ravel(data.attrs.get(kind, []))]
        if abs(float(data.fillvalue)) >= LEAST_FILL:
            marks.append(data.fillvalue)
        low, high = _valid_range(data.attrs, dtype)
        scale, offset = (np.ravel(data.attrs.get(*pair))[0] for pair in UNPACKING.items())
        if not (data.fillvalue in marks or np.isnan(data.fillvalue)):
            check_written(path, data)
        _check_sources(path, data)
        can_pick, stored_parts = not stored.has_tall_chunks(data), parts_of(path, data, opened)

    is_packed = (scale, offset) != (1, 0)
    dtype = FLOAT64 if is_packed else dtype

    def marked(block: HostArray) -> HostArray:
        is_missing = np.isin(block, marks) if marks else np.False_
        if (low, high) != (-np.inf, np.inf):
            is_missing = is_missing | (block < low) | (block > high)
        if is_packed:
            block = block * np.float64(scale) + offset
        if is_missing.any():
            block = np.where(is_missing, np.nan, block.astype(result_dtype(dtype)))
        return block

    def parts() -> Iterator[Iterator[HostArray]]:
        return (map(marked, part) for part in stored_parts())

    def picked(numbers: HostArray) -> Iterator[HostArray]:
        with opened() as data:
            yield from (marked(data[numbers[s]]) for s in slices(len(numbers), DECODED_VALUES // d))

    chosen = f"data set {listed([name])}"
    shard = Shard(n, d, dtype, parts, pick=picked if can_pick else None, chosen=chosen)
    return preallocated(path, shard)


def _valid_range(attributes: Any, dtype: DType) -> tuple[Any, Any]:
    """netCDF takes any other value for missing. Of packed data, one that is not in the stored
    type may be in other units, so is passed over."""
    is_packed = any(name in attributes for name in UNPACKING)

    def bounds(name: str, default: list[float]) -> list[Any]:
        given = np.ravel(attributes.get(name, []))
        suits = given.dtype == dtype and dtype.kind != "f" if is_packed else is_real(given.dtype)
        if not suits or len(given) != len(default):
            return default
        return list(given.astype(dtype) if dtype.kind == "f" else given)

    low, high = bounds(
        "valid_range", bounds("valid_min", [-np.inf]) + bounds("valid_max", [np.inf])
    )
    return (low, high) if low < high else (-np.inf, np.inf)


def is_table(item: Any) -> bool:
    return getattr(item, "ndim", 0) == 2 and is_real(item.dtype)


def candidates(
    path: Location, file: Any, key: str | None, suits: Callable[[Any], bool]
) -> list[str]:
    """The items that suit, and links to other files. A second name counts only as the `key`."""
    external = h5py.ExternalLink
    names: list[str] = []
    file.visititems(lambda name, item: names.append(name) if suits(item) else None)
    links: list[str] = []
    file.visititems_links(
        lambda name, link: links.append(name) if isinstance(link, external) else None
    )
    if wanted := (key or "").strip("/"):
        if file.get(wanted) is None and (link := file.get(wanted, getlink=True)) is not None:
            where = getattr(link, "filename", "the same file")
            raise BadFile(
                f"{wanted!r} of {path} is a link to {link.path} in {where}, which is missing"
            )
        links.append(wanted)
    found = (name for name in links if (item := file.get(name)) is not None and suits(item))
    return list(dict.fromkeys([*names, *found]))


def check_written(path: Location, data: Any) -> None:
    if stored.is_unwritten(data):
        raise BadFile(
            f"parts of {data.name!r} in {path} were never written; write them or resize it, or if "
            f"they are missing values, set its _FillValue to {data.fillvalue}"
        )


def _check_sources(path: Location, data: Any) -> None:
    """HDF5 fills in for the missing parts of a virtual data set, without a word."""
    for source in data.virtual_sources() if data.is_virtual else ():
        name = source.file_name
        places = Path(name), local(path).parent / name, local(path).parent / Path(name).name
        if name != "." and "%" not in name and not any(map(Path.exists, places)):
            raise BadFile(f"some rows of {path} are in {name}, which is missing")


def _check_filters(path: Location, data: Any) -> None:
    for number in filters_of(data):
        if not h5py.h5z.filter_avail(number):
            raise BadFile(
                f"{path} is compressed by HDF5's filter {number}, which is not installed; import "
                "hdf5plugin first, or set HDF5_PLUGIN_PATH"
            ) from None
