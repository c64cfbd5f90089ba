"""AnnData's HDF5 files, of cells by genes."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpupca.base.extras import require
from gpupca.io.readers import hdf5, sparse
from gpupca.io.readers.shard import BadFile, Shard, listed, pick


def read(path: Path, key: str | None) -> Shard:
    """`X`, unless `key` names a layer, an entry of `obsm` or any other matrix.

    An HDF5 file that is not AnnData's is read as such, whatever its name ends in.
    """
    h5py = require("h5py", "formats")
    with h5py.File(path, "r") as file:
        if not (_text(file.attrs.get("encoding-type")) == "anndata" or _has_old_layout(file)):
            return hdf5.read(path, key)
        name = _choose(path, hdf5.candidates(path, file, key, _is_matrix), key)
        item, genes = file[name], _gene_names(file, name)
        if layout := _layout(item):

            @contextmanager
            def opened() -> Any:
                with h5py.File(path, "r") as again:
                    yield again[name]

            shape, values = item.attrs.get("shape", item.attrs.get("h5sparse_shape")), item["data"]
            shard = sparse.shard(path, layout, shape, values.dtype, len(values), opened)
        else:
            shard = hdf5.read(path, name)
    names = genes if genes and len(genes) == shard.width else None
    return replace(shard, names=names, chosen=f"matrix {listed([name])}")


def _has_old_layout(file: Any) -> bool:
    """Before AnnData 0.8, a file did not say what it was."""
    return all(name in file for name in ("X", "obs", "var")) and not _is_matrix(file["obs"])


def _choose(path: Path, names: list[str], key: str | None) -> str:
    if key is None and "X" not in names:
        raise BadFile(f"{path} has no X; choose among {listed(names)} with --key (key=)")
    key = key or "X"
    within = [name for name in (f"layers/{key}", f"obsm/{key}") if name in names]
    if key in names or not within:
        return pick(path, names, key, "matrix")
    return pick(path, within, None, f"matrix named {key!r}")


def _is_matrix(item: Any) -> bool:
    return bool(_layout(item)) or hdf5.is_table(item)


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
