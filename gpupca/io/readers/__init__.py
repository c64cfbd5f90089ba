"""One module for each format of data. Each turns a path into a `Shard`."""

from collections.abc import Callable
from functools import partial

from gpupca.io.paths import Location
from gpupca.io.readers import (
    anndata,
    binary,
    delimited,
    ipc,
    json_lines,
    npy,
    parquet,
    tensors,
    words,
)
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import Shard

ARRAY_READERS: dict[str, Callable[[Location, str | None], Shard]] = {
    ".npy": npy.read_npy,
    ".npz": npy.read_npz,
    ".safetensors": tensors.read,
    **{name: partial(binary.read_vecs, dtype) for name, dtype in binary.VECS_DTYPES.items()},
    **{name: partial(binary.read_bin, dtype) for name, dtype in binary.BIN_DTYPES.items()},
}
HDF5_ENDINGS = ".h5", ".hdf5", ".h5ad"
TEXT_READERS = {
    **dict.fromkeys((".csv", ".tsv"), delimited.read),
    **dict.fromkeys((".jsonl", ".ndjson"), json_lines.read),
    ".vec": words.read,
    ".txt": words.read_any_text,
}
# These have named columns.
TABLE_READERS: dict[str, Callable[[Location, str | None, Request], Shard]] = {
    **dict.fromkeys(HDF5_ENDINGS, anndata.read),
    **dict.fromkeys((".parquet", ".pq"), parquet.read),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), ipc.read),
    **TEXT_READERS,
}
ENDINGS = (*ARRAY_READERS, *TABLE_READERS, *(f"{ending}.gz" for ending in TEXT_READERS))
FORMATS = f"{', '.join([*ARRAY_READERS, *TABLE_READERS])}; text may be gzipped, as .csv.gz"
