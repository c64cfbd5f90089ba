"""Making and changing a stored index from files, without loading its codes."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.compression import later_rows
from gpupca.compression.codec import Codec, encoding_of
from gpupca.compression.index import stored
from gpupca.compression.index.catalogue import Catalogue, id_column, ids_in
from gpupca.compression.index.folder import Folder
from gpupca.inputs import Kept, Matrix, Rows
from gpupca.io import kept


def compress(path: Path, codec: Codec | Path, rows: Rows, device: str) -> int:
    """`codec` was fitted on these rows, or is the file of an earlier one. Returns their number."""
    folder = Folder(path)
    replaced = _count_live(path)
    with folder.replacement(bool(folder.files())) as part:
        if not isinstance(codec, Codec):
            shutil.copyfile(codec, part.codec)
            codec = stored.read_codec(part.codec, device)
            codes = later_rows.encoded(codec, rows)
        else:
            codec.save(part.codec)
            codes = encoding_of(codec).of_batches(rows)
        count = stored.write_codes(part, codes, codec.bytes_per_vector)
        stored.write_columns(part, rows.kept)
    if replaced:
        warnings.warn(
            f"this replaced the {replaced:,} codes that {path} held; `gpupca add` would keep them",
            UserWarning,
            stacklevel=2,
        )
    return count


def add(path: Path, rows: Rows, device: str) -> tuple[int, int]:
    """They keep the columns that the folder does. Returns the rows added, and those replaced."""
    folder = Folder(path)
    with folder.locked():
        codec, _, before = stored.read(path, None, device)
        before, ids, store = before.with_stored_ids(), None, None
        if not rows.shape[1]:
            return 0, 0
        with folder.new_part() as part:
            stored.write_columns(part, _conformed(rows.kept, before, path))
            if before.stores:
                store = kept.ColumnFile.open(part.columns, None)
            if store and before.ids is not None:
                ids = ids_in([store], name := id_column(store.schema) or "")
                if ids is None:
                    raise ValueError(f"a new row has no {name!r}; every row of {path} needs one")
                ids.check_distinct()
            count = stored.write_codes(
                part, later_rows.encoded(codec, rows), codec.bytes_per_vector
            )
            after = before.extended(count, ids, store)
            stored.write_removed(part, before.live, after.live)
    return count, before.count + count - after.count


def remove(path: Path, choose: Callable[[Catalogue], HostArray]) -> tuple[int, int]:
    """Returns the rows removed, and those left."""
    folder = Folder(path)
    with folder.locked():
        before = stored.read(path).catalogue.with_stored_ids()
        after = before.without(choose(before))
        if after.count < before.count:
            with folder.new_part() as part:
                stored.write_removed(part, before.live, after.live)
    return before.count - after.count, after.count


def live_codes(codes: Rows, live: HostArray) -> Iterator[Matrix]:
    for batch in codes.batches():
        own, live = np.split(live, [batch.shape[0]])
        yield batch if own.all() else Matrix(batch.data[own])


def _conformed(columns: Kept | None, catalogue: Catalogue, path: Path) -> Kept | None:
    """With the folder's own names and types."""
    schema = catalogue.schema
    if not (columns and schema) or len(columns.schema) != len(schema):
        kept.check_alike([(path, schema), (Path("the input"), columns and columns.schema)])
        return None

    def conformed(batch: Any) -> Any:
        return batch.from_arrays(list(map(kept.converted, batch.columns, schema)), schema=schema)

    return Kept(schema, lambda: map(conformed, columns.read()))


def _count_live(path: Path) -> int:
    try:
        return stored.read(path).catalogue.count
    except (OSError, ValueError):  # there is none, or what there is may well be replaced
        return 0
