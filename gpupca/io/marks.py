"""The marks that gpupca leaves in its outputs. An output replaces only a file of its own kind."""

import json
import re
from typing import IO, Any

from gpupca.base.extras import pq
from gpupca.io.paths import Location, PathLike, located, size_of

PARQUET_KEY = "gpupca.output"
PLOT_MARK = "a plot by gpupca"
_ONNX_START = re.compile(rb"\x08.\x12\x06gpupca", re.DOTALL)  # the IR version, and the producer
_PLOT_STARTS = b"\x89PNG", b"%PDF", b"<?xml"
_MOST_BYTES = 1 << 27  # of a plot, or of a safetensors header
_IN_WORDS = {"pca": "a model", "codec": "a codec", "onnx": "a model's graph", "plot": "a plot"}


def check_replaceable(path: PathLike, kind: str, overwrite: bool) -> None:
    """Refuse to write `kind` in the place of anything else. An empty file loses nothing."""
    file = located(path)
    if overwrite or not file.is_file() or not size_of(file) or kind_of(file) == kind:
        return
    raise FileExistsError(
        f"{file} exists, and may hold something other than {_IN_WORDS.get(kind, kind)} that gpupca "
        "wrote, which would be lost; choose another output, or replace it with --force or "
        "overwrite=True"
    )


def parquet_mark(kind: str, schema: Any, rows: int) -> str:
    """Libraries copy a file's metadata into tables made from it, so the mark says what it is of."""
    return json.dumps([kind, rows, schema.names])


def kind_of(path: Location) -> str | None:
    """What gpupca wrote in this file, if that can be proved. An .npy or CSV file has no mark."""
    try:
        with path.open("rb") as file:
            return _kind_in(file)
    except Exception:  # whatever cannot be read is not ours
        return None


def _kind_in(file: IO[bytes]) -> str | None:
    start = file.read(16)
    if start.startswith(b"PAR1"):
        return _of_parquet(file)
    if _ONNX_START.match(start):
        return "onnx"
    if start.startswith(_PLOT_STARTS):
        return "plot" if PLOT_MARK.encode() in start + file.read(_MOST_BYTES) else None
    if start[8:9] != b"{" or (size := int.from_bytes(start[:8], "little")) > _MOST_BYTES:
        return None
    file.seek(8)
    maker, _, kind = json.loads(file.read(size))["__metadata__"]["format"].partition(".")
    return kind if maker == "gpupca" else None


def _of_parquet(file: IO[bytes]) -> str | None:
    found = pq.ParquetFile(file)
    mark = found.metadata.metadata[PARQUET_KEY.encode()].decode()
    kind: str = json.loads(mark)[0]
    return kind if mark == parquet_mark(kind, found.schema_arrow, found.metadata.num_rows) else None
