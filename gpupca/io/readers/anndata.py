"""AnnData's HDF5 files, of cells by genes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray, is_real
from gpupca.base.extras import h5py, pa
from gpupca.base.ranges import slices
from gpupca.inputs import Kept
from gpupca.io.paths import Location, local
from gpupca.io.readers import hdf5, sparse
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import DECODED_VALUES, BadFile, Shard, check_array, listed, pick


def read(path: Location, key: str | None, request: Request) -> Shard:
    """`X`, unless `key` names a layer, an entry of `obsm` or any other matrix.

    An HDF5 file that is not AnnData's is read as such, whatever its name ends in.
    """
    with h5py.File(local(path), "r") as file:
        if not (_text(file.attrs.get("encoding-type")) == "anndata" or _has_old_layout(file)):
            if request.keep:
                raise BadFile(f"{path} has no named columns to keep; only tables and AnnData do")
            return hdf5.read(path, key)
        name = _choose(path, hdf5.candidates(path, file, key, _is_matrix), key)
        item, genes = file[name], _gene_names(file, name)
        if layout := _layout(item):

            @contextmanager
            def opened() -> Any:
                with h5py.File(local(path), "r") as again:
                    yield again[name]

            shape, values = item.attrs.get("shape", item.attrs.get("h5sparse_shape")), item["data"]
            for array in item.values():
                hdf5.check_written(path, array)
            shard = sparse.shard(path, layout, shape, values.dtype, len(values), opened)
        elif _is_frame(item):
            shard = _frame(path, name, item)
            genes = shard.names
        else:
            shard = hdf5.read(path, name)
        kept = _observations(path, file["obs"], request.keep) if request.keep else None
    names = genes if genes and len(genes) == shard.width else None
    return replace(shard, names=names, chosen=f"matrix {listed([name])}", kept=kept)


def _frame(path: Location, name: str, frame: Any) -> Shard:
    names = tuple(map(_text, frame.attrs["column-order"]))
    if odd := [n for n in names if not is_real(getattr(frame[n], "dtype", np.dtype(object)))]:
        raise BadFile(f"column {odd[0]!r} of {name!r} in {path} does not hold plain numbers")
    dtype = np.result_type(bool, *{frame[column].dtype for column in names})
    n, d = check_array(path, (len(frame[names[0]]) if names else 0, len(names)), dtype)

    def batches() -> Iterator[HostArray]:
        with h5py.File(local(path), "r") as file:
            for rows in slices(n, DECODED_VALUES // d):
                yield np.array([file[name][column][rows] for column in names], dtype).T

    return Shard(n, d, dtype, lambda: [batches()], names)


def _observations(path: Location, frame: Any, wanted: Sequence[str]) -> Kept:
    """Columns of `obs`. Its index is `obs_names`, unless it has a name of its own."""
    if not _is_frame(frame):
        raise BadFile(f"the obs of {path} is in an old form; save it with a newer anndata")

    def column(item: Any) -> Any:
        if hasattr(item, "dtype"):
            return pa.array(item.asstr()[:] if item.dtype.kind in "OS" else item[:])
        if "categories" in item:
            codes = item["codes"][:]
            return column(item["categories"]).take(pa.array(codes, mask=codes < 0))
        return pa.array(column(item["values"]).to_numpy(False), mask=item["mask"][:])

    stored = {name: name for name in map(_text, frame.attrs["column-order"])}
    index = _text(frame.attrs["_index"])
    stored = {"obs_names": index} | ({} if index == "_index" else {index: index}) | stored
    names = [pick(path, list(stored), name, "column of obs") for name in wanted]
    table = pa.table({name: column(frame[stored[name]]) for name in names})
    return Kept(table.schema, lambda: iter(table.to_batches()))


def _is_frame(item: Any) -> bool:
    return _text(item.attrs.get("encoding-type")) == "dataframe"


def _has_old_layout(file: Any) -> bool:
    """Before AnnData 0.8, a file did not say what it was."""
    return all(name in file for name in ("X", "obs", "var")) and not _is_matrix(file["obs"])


def _choose(path: Location, names: list[str], key: str | None) -> str:
    if key is None and "X" not in names:
        raise BadFile(f"{path} has no X; choose among {listed(names)} with --key (key=)")
    key = key or "X"
    within = [name for name in (f"layers/{key}", f"obsm/{key}") if name in names]
    if key in names or not within:
        return pick(path, names, key, "matrix")
    return pick(path, within, None, f"matrix named {key!r}")


def _is_matrix(item: Any) -> bool:
    is_scores = _is_frame(item) and item.name.startswith("/obsm/")
    return bool(_layout(item)) or hdf5.is_table(item) or is_scores


def _layout(item: Any) -> str | None:
    kind = _text(item.attrs.get("encoding-type", item.attrs.get("h5sparse_format")))
    return kind[:3] if kind in ("csr_matrix", "csc_matrix", "csr", "csc") else None


def _gene_names(file: Any, name: str) -> tuple[str, ...] | None:
    """With these, a model refuses a file whose genes are in another order."""
    table = "var" if name == "X" or name.startswith("layers/") else {"raw/X": "raw/var"}.get(name)
    if table is None or table not in file or "_index" not in file[table].attrs:
        return None
    index = file[table][_text(file[table].attrs["_index"])]
    index = index if hasattr(index, "dtype") else index.get("values")  # nullable text is a group
    return tuple(index.asstr()[:]) if index is not None and index.dtype.kind in "OS" else None


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
