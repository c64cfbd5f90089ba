"""Write rows in each format that gpupca reads."""

import gzip
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy


def write(path, X):
    if path.suffix.lower() == ".gz":
        plain = write(path.with_suffix(""), X)
        path.write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
        return path
    suffix, name = path.suffix.lower(), "embedding"
    with path.open("w+b") as file:
        if suffix == ".npy":
            np.save(file, X)
        elif suffix == ".npz":
            np.savez_compressed(file, embedding=X, labels=np.arange(len(X)))
        elif suffix == ".safetensors":
            file.write(safetensors.numpy.save({name: X, "bias": np.ones(3)}))
        elif suffix == ".h5":
            with h5py.File(file, "w") as store:
                store[f"group/{name}"] = X
        elif suffix == ".parquet":
            column = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])
            pq.write_table(pa.table({name: column}), file, row_group_size=7)
        elif suffix in (".arrow", ".feather"):
            column = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])
            table = pa.table({name: column})
            with (pa.ipc.new_stream if suffix == ".arrow" else pa.ipc.new_file)(
                file, table.schema
            ) as out:
                out.write_table(table, 7)
        elif suffix == ".jsonl":
            file.writelines(json.dumps({name: row}).encode() + b"\n" for row in X.tolist())
        elif suffix in (".vec", ".txt"):
            file.write(b"%d %d\n" % X.shape if suffix == ".vec" else b"")
            file.writelines(f"w {' '.join(map(str, row))}\n".encode() for row in X.tolist())
        elif suffix.endswith("vecs"):
            file.writelines(np.int32(len(row)).tobytes() + row.tobytes() for row in X)
        elif suffix.endswith("bin"):
            file.write(np.array(X.shape, np.uint32).tobytes() + X.tobytes())
        else:
            np.savetxt(file, X, "%.17g", delimiter="," if suffix == ".csv" else "\t")
    return path


TEXT = (".csv", ".tsv", ".jsonl", ".vec", ".txt", ".csv.gz", ".jsonl.gz", ".vec.gz")
DTYPES = {
    **dict.fromkeys((".npy", ".npz", ".safetensors", ".h5", ".fvecs", ".fbin"), "f4"),
    **dict.fromkeys((".parquet", ".arrow", ".feather"), "f4"),
    **{".bvecs": "u1", ".f16bin": "f2", ".u8bin": "u1", ".i8bin": "i1"},
    **dict.fromkeys(TEXT, "f8"),
}


def rows_for(suffix, n=40, d=6):
    return np.random.default_rng(n).uniform(1, 100, (n, d)).astype(DTYPES[suffix.lower()])
