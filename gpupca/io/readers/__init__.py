"""One module for each format of data. Each turns a path into a `Shard`."""

from collections.abc import Callable
from pathlib import Path

from gpupca.io.readers import anndata, binary, delimited, npy, parquet, tensors
from gpupca.io.readers.shard import Shard

# These have named columns, so also take an `Aside`.
TABLE_READERS = {
    **dict.fromkeys((".parquet", ".pq"), parquet.read),
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
}
READERS: dict[str, Callable[[Path, str | None], Shard]] = {
    ".npy": npy.read_npy,
    ".npz": npy.read_npz,
    ".safetensors": tensors.read,
    **dict.fromkeys((".h5", ".hdf5", ".h5ad"), anndata.read),
    **dict.fromkeys(binary.VECS_DTYPES, binary.read_vecs),
    **dict.fromkeys(binary.BIN_DTYPES, binary.read_bin),
    **TABLE_READERS,
}
