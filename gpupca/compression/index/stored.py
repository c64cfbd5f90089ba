"""Reading indexes from their folders, and writing their parts."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.compression import layouts
from gpupca.compression.codec import Codec, codec_from, layout_of
from gpupca.compression.index.catalogue import Catalogue
from gpupca.compression.index.folder import Folder, Part
from gpupca.compression.maps import BYTES
from gpupca.inputs import Kept, Matrix
from gpupca.io import container, kept, marks
from gpupca.io.atomic import new_file
from gpupca.io.files import Files
from gpupca.io.paths import local
from gpupca.io.writers import parquet, write_rows


class StoredIndex(NamedTuple):
    """Only headers have been read, so the catalogue has no ids yet."""

    codec: Codec
    codes: Files
    catalogue: Catalogue


def read_codec(path: Path, device: str) -> Codec:
    """From its file, or from a folder."""
    path = Folder(local(path)).parts()[0].codec if path.is_dir() else path
    if marks.kind_of(path) not in (None, layouts.KIND):
        raise ValueError(f"{path} is a model, not a codec")
    return codec_from(*layouts.read(container.read(path, {layouts.KIND: layouts.VERSION})), device)


def read(
    path: Path, names: Sequence[str] | None = None, device: str = "auto", is_held: bool = False
) -> StoredIndex:
    """With the kept columns of `names`, or all. `is_held` is as in `kept.ColumnFile.open`."""
    parts = Folder(local(path)).parts()
    codec = read_codec(parts[0].codec, device)
    filled = [
        part for part in parts if part is parts[0] or part.codes.exists() or part.columns.exists()
    ]
    counts = [_count_codes(part.codes, codec.bytes_per_vector) for part in filled]
    stores = []
    if any(part.columns.exists() for part in filled):
        stores = [kept.ColumnFile.open(part.columns, names, is_held) for part in filled]
        for part, store, count in zip(filled, stores, counts, strict=True):
            if store.rows != count:
                raise ValueError(
                    f"{part.columns} has {store.rows:,} rows, but not one for each code"
                )
    elif names:
        raise ValueError(f"{path} holds no columns; compress with --keep to store them")
    live = np.ones(sum(counts), bool)
    for part in parts:
        if part.removed.exists():
            live[_read_removed(part.removed, len(live))] = False
    codes = Files([part.codes for part in filled], None)
    return StoredIndex(codec, codes, Catalogue(live, None, tuple(stores)))


def read_joined(paths: Sequence[Path], names: Sequence[str] | None, device: str) -> StoredIndex:
    """Several folders as one, with their rows numbered in turn."""
    found = [read(path, names, device) for path in paths]
    for at, (path, one) in enumerate(zip(paths, found, strict=True)):
        if not layout_of(one.codec).is_same(layout_of(found[0].codec)):
            raise ValueError(
                f"{path} and {paths[0]} were made by different codecs, so their codes cannot be "
                f"compared; compress one again with --codec {paths[0]}"
            )
        if any(local(path).samefile(local(other)) or path == other for other in paths[:at]):
            raise ValueError(f"{path} is given twice, so its rows would be found twice")
    kept.check_alike([(path, one.catalogue.schema) for path, one in zip(paths, found, strict=True)])
    return StoredIndex(
        found[0].codec,
        Files([file for one in found for file in one.codes.paths], None),
        Catalogue(
            np.concatenate([one.catalogue.live for one in found]),
            None,
            tuple(store for one in found for store in one.catalogue.stores),
        ),
    )


def write_codes(part: Part, batches: Iterable[Matrix], size: int) -> int:
    return write_rows(part.codes, (batch.data for batch in batches), size, BYTES)


def write_columns(part: Part, columns: Kept | None) -> None:
    if columns:
        with new_file(part.columns) as file:
            parquet.write_tables(file, columns.schema, columns.read())


def write_removed(part: Part, before: HostArray, after: HostArray) -> None:
    """From the masks of live rows. Rows that are not in `before` yet count as live there."""
    is_gone = ~after
    is_gone[: len(before)] &= before
    if is_gone.any():
        with new_file(part.removed) as file:
            np.save(file, np.flatnonzero(is_gone).astype(np.int64))


def _count_codes(path: Path, size: int) -> int:
    codes = Files([path], None)
    if codes.shape[0] and (codes.shape[1], codes.dtypes()) != (size, {BYTES}):
        raise ValueError(f"{path} does not hold codes of {size} bytes a row, as its codec gives")
    return codes.shape[0] or 0


def _read_removed(path: Path, count: int) -> HostArray:
    try:
        rows: HostArray = np.load(path, mmap_mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy parses the header as Python, with all of its errors
        raise ValueError(f"{path} is damaged: {error}") from None
    if rows.dtype != np.int64 or rows.ndim != 1 or not ((rows >= 0) & (rows < count)).all():
        raise ValueError(f"{path} is damaged: it does not list rows of this index")
    return rows
