"""Folders that are more than their files: lakehouse tables, and Hive's partitions."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import deltalake, pa
from gpupca.inputs import Kept
from gpupca.io.paths import Location, each
from gpupca.io.readers.shard import Shard
from gpupca.io.remote import Remote

# A table's folder has a subfolder with such files. Delta is first, since it may pose as the others.
MARKS = {
    "Delta": ("_delta_log", "*.json"),
    "Iceberg": ("metadata", "*.metadata.json*"),
    "Hudi": (".hoodie", "hoodie.properties"),
}


class Entry(NamedTuple):
    """A file, and what its table's log says of it."""

    path: Location
    partition: dict[str, str | None] | None = None
    live: HostArray | None = None

    def constants(self) -> dict[str, str | None]:
        """The columns that its folders stand for, as in lang=en/."""
        if self.partition is not None:
            return self.partition
        pairs = (part.split("=", 1) for part in self.path.parts[:-1] if "=" in part[1:])
        return {
            unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs
        }


def current(
    given: Location, files: Sequence[Location], logs: dict[Location, list[Entry] | None]
) -> tuple[list[Entry], list[Location]]:
    """Of these Parquet files, those that a table's log lists; and those that are in no table.

    `logs` holds what is known of each folder, so that none is asked twice.
    """
    resolved = functools.cache(Path.resolve)
    real = {file: _real(file, resolved) for file in files}
    above = {folder: list(_folders(folder)) for folder in {file.parent for file in real.values()}}
    unknown = list({folder for chain in above.values() for folder in chain} - logs.keys())
    logs |= zip(unknown, each(_log, unknown, isinstance(given, Remote)), strict=True)
    by_root: dict[Location | None, dict[tuple[str, ...], Location]] = defaultdict(dict)
    for file, place in real.items():
        root = next((folder for folder in above[place.parent] if logs[folder] is not None), None)
        by_root[root][place.parts if root else file.parts] = file
    top, entries = _real(given, resolved).parts, []
    for root in sorted(filter(None, by_root), key=str):
        found = by_root[root]
        own = [  # one that is listed, but lost, fails when it is opened
            entry._replace(path=found.get(parts, entry.path))
            for entry in logs[root] or ()
            if (parts := entry.path.parts) in found or parts[: len(top)] == top
        ]
        if not own and len(top) > len(root.parts):
            raise ValueError(
                f"{given} holds no current rows of the Delta table {root}; pass the table's folder"
            )
        entries += own
    return entries, list(by_root[None].values())


def _real(path: Location, resolved: Callable[[Path], Path]) -> Location:
    """Where a link leads, unless it only lends the table a file, as a cache of downloads does."""
    if isinstance(path, Remote):
        return path
    is_moved = path.is_dir() or (path.is_symlink() and path.resolve().suffix == path.suffix)
    return path.resolve() if is_moved else resolved(path.parent) / path.name


def _folders(folder: Location) -> Iterator[Location]:
    """This one and those above it."""
    yield folder
    if folder.parent != folder:
        yield from _folders(folder.parent)


def _log(folder: Location) -> list[Entry] | None:
    """The current files, if this is a table."""

    def has(name: str, pattern: str) -> bool:
        with suppress(FileNotFoundError, PermissionError, NotImplementedError):
            return any((folder / name).glob(pattern))
        return False

    kind = next((kind for kind, mark in MARKS.items() if has(*mark)), None)
    if kind in ("Iceberg", "Hudi"):
        raise ValueError(
            f"{folder} is a table of {kind}'s, whose files include old and deleted rows, and is "
            "not read; write its rows to Parquet, or pass the batches of a scan"
        )
    return _delta(folder) if kind else None


def _delta(root: Location) -> list[Entry]:
    opened = deltalake.DeltaTable
    try:
        table = opened(root.url if isinstance(root, Remote) else root)
        metadata, files = table.metadata(), pa.table(table.get_add_actions(flatten=True))
        has_deletions = "deletionVectors" in (table.protocol().reader_features or ())
        masks = pa.table(table.deletion_vectors()) if has_deletions else None
    except Exception as error:  # its library has many kinds
        reason = root.reason(error) if isinstance(root, Remote) else error
        advice = "; from a plain web server, download it first" * str(root).startswith("http")
        raise ValueError(f"the Delta table {root} cannot be read: {reason}{advice}") from None
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        raise ValueError(f"the Delta table {root} maps its column names, which is not read")
    top = unquote(table.table_uri).rstrip("/") + "/"
    live = {
        unquote(uri.as_py()).removeprefix(top): mask.values.to_numpy(zero_copy_only=False)
        for uri, mask in (
            zip(masks["filepath"], masks["selection_vector"], strict=True) if masks else ()
        )
    }

    def entry(file: dict[str, Any]) -> Entry:
        values = {name: file[f"partition.{name}"] for name in metadata.partition_columns}
        name = unquote(file["path"])
        if "://" in name or ".." in name.split("/") or name.startswith("/"):
            raise ValueError(f"the Delta table {root} has files outside itself, which are not read")
        partition = {k: None if value is None else str(value) for k, value in values.items()}
        return Entry(root / name, partition, live.pop(name, None))

    own = [name for name in files.column_names if name == "path" or name.startswith("partition.")]
    in_order = files.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    entries = list(map(entry, in_order.select(own).to_pylist()))
    if live:
        raise ValueError(f"the Delta table {root} has deletions that match none of its files")
    return entries


def with_constants(shard: Shard, names: Sequence[str], constants: dict[str, str | None]) -> Shard:
    """With kept columns in the order of `names`, of which `constants` are not in the file."""
    own = shard.kept
    fields = iter(own.schema if own else ())
    schema = pa.schema(pa.field(n, pa.string()) if n in constants else next(fields) for n in names)

    def read() -> Iterator[Any]:
        blocks = (block for part in shard.parts() for block in part)
        counts = (block.shape[0] for block in blocks) if shard.rows is None else [shard.rows]
        for batch in own.read() if own else map(pa.nulls, counts):
            columns = iter(batch.columns if own else ())
            same = {
                n: pa.repeat(pa.scalar(v, pa.string()), len(batch)) for n, v in constants.items()
            }
            yield pa.record_batch(
                [same[n] if n in same else next(columns) for n in names], schema=schema
            )

    return replace(shard, kept=Kept(schema, read))
