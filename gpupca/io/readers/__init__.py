"""One module for each format of data. Each turns a path into a `Shard`."""

from collections.abc import Callable
from pathlib import Path

from gpupca.io.readers import anndata, binary, delimited, npy, parquet, tensors
from gpupca.io.readers.shard import Shard

READERS: dict[str, Callable[[Path, str | None], Shard]] = {
    ".npy": npy.read_npy,
    ".npz": npy.read_npz,
    ".safetensors": tensors.read,
    **dict.fromkeys((".parquet", ".pq"), parquet.read),
    **dict.fromkeys((".h5", ".hdf5", ".h5ad"), anndata.read),
    **dict.fromkeys(binary.VECS_DTYPES, binary.read_vecs),
    **dict.fromkeys(binary.BIN_DTYPES, binary.read_bin),
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
}
