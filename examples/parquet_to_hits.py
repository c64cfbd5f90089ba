"""From Parquet shards to search hits, by the command line: compress, add more rows, and search."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits


def gpupca(line):
    print(f"$ gpupca {line}", flush=True)
    subprocess.run([sys.executable, "-m", "gpupca", *line.split()], cwd=folder, check=True)


digits = load_digits()  # 8 × 8 pictures stand in for embeddings
vectors = digits.data.astype(np.float32)
ids = [f"picture-{row}" for row in range(len(vectors))]
table = pa.table({"id": ids, "digit": digits.target, "embedding": vectors.tolist()})

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    pq.write_table(table[100:1200], folder / "corpus.parquet")
    pq.write_table(table[1200:], folder / "new.parquet")
    np.save(folder / "queries.npy", vectors[:100])

    gpupca("compress corpus.parquet --bytes 16 --keep id,digit -o week1")
    gpupca("compress new.parquet --codec week1 --keep id,digit -o week2")
    gpupca("search week1 week2 --queries queries.npy -k 1 -o hits.parquet")
    hits = pq.read_table(folder / "hits.parquet")

print(hits.slice(0, 3).to_pylist())
print("share of queries whose nearest hit is the same digit:")
print(np.mean(hits["digit"].to_numpy() == digits.target[:100]))
