"""Write rows in each format that gpupca reads."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy


def write(path, X):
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
        elif suffix.endswith("vecs"):
            file.writelines(np.int32(len(row)).tobytes() + row.tobytes() for row in X)
        elif suffix.endswith("bin"):
            file.write(np.array(X.shape, np.uint32).tobytes() + X.tobytes())
        else:
            np.savetxt(file, X, "%.17g", delimiter="," if suffix == ".csv" else "\t")
    return path


DTYPES = {
    **dict.fromkeys((".npy", ".npz", ".safetensors", ".h5", ".parquet", ".fvecs", ".fbin"), "f4"),
    **{".bvecs": "u1", ".f16bin": "f2", ".u8bin": "u1", ".i8bin": "i1", ".csv": "f8", ".tsv": "f8"},
}


def rows_for(suffix, n=40, d=6):
    return np.random.default_rng(n).uniform(1, 100, (n, d)).astype(DTYPES[suffix.lower()])
