"""Folders that are more than their files: Delta tables, Hive's partitions, and numbered splits."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pa, require
from gpupca.inputs import Kept
from gpupca.io.readers.shard import Shard, ending, listed
from gpupca.io.remote import Remote, scrubbed

DELTA_LOG = "_delta_log"
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)(?:-[\da-f]{16})?(\..*)")


class Entry(NamedTuple):
    """A file, and what its table's log says of it."""

    path: Path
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


def by_their_logs(given: Path, found: list[Path]) -> tuple[list[Entry], list[Path]]:
    """The current files of the Delta tables among `found`; and the files that are in no table."""
    for file in found:
        if file.name.endswith(".metadata.json") and file.parent.name == "metadata":
            raise ValueError(
                f"{file.parent.parent} is an Iceberg table, whose files include deleted rows, and "
                "is not read; write its rows to Parquet with pyiceberg, or pass its scan's batches"
            )
    inner = {file.parent.parent for file in found if file.parent.name == DELTA_LOG}
    has_parquet = any(ending(file) == ".parquet" for file in found)
    outer = table_above(given) if has_parquet and not inner else None
    if outer:
        taken = {file.resolve() for file in found}
        return [entry for entry in _delta(outer) if entry.path.resolve() in taken], []
    others = [f for f in found if not any(f.parts[: len(r.parts)] == r.parts for r in inner)]
    return [entry for root in sorted(inner) for entry in _delta(root)], others


def table_above(path: Path) -> Path | None:
    """The Delta table that a file, a glob or a partition's folder is in."""
    folder = (path if isinstance(path, Remote) else path.absolute()).parent
    while "=" in folder.name or "*" in folder.name:
        folder = folder.parent
    with suppress(OSError):
        if not str(path).startswith("http") and (folder / DELTA_LOG).is_dir():
            return folder
    return None


def _delta(root: Path) -> list[Entry]:
    deltalake = require("deltalake", "delta")
    try:
        table = deltalake.DeltaTable(root.url if isinstance(root, Remote) else root)
        metadata, files = table.metadata(), pa.table(table.get_add_actions(flatten=True))
        has_deletions = "deletionVectors" in (table.protocol().reader_features or ())
        masks = pa.table(table.deletion_vectors()) if has_deletions else None
    except Exception as error:  # its library has many kinds
        raise ValueError(f"the Delta table {root} cannot be read: {scrubbed(error)}") from None
    if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
        raise ValueError(f"the Delta table {root} maps its column names, which is not read")
    live = {
        unquote(uri.as_py()).rpartition("/")[2]: mask.values.to_numpy(zero_copy_only=False)
        for uri, mask in zip(
            *(masks.select(["filepath", "selection_vector"]).columns if masks else ()), strict=True
        )
    }

    def entry(file: dict[str, Any]) -> Entry:
        values = {name: file[f"partition.{name}"] for name in metadata.partition_columns}
        name = unquote(file["path"])
        if "://" in name or ".." in name.split("/") or name.startswith("/"):
            raise ValueError(f"the Delta table {root} has files outside itself, which are not read")
        partition = {k: None if value is None else str(value) for k, value in values.items()}
        return Entry(root / name, partition, live.get(name.rpartition("/")[2]))

    own = [name for name in files.column_names if name == "path" or name.startswith("partition.")]
    in_order = files.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    return list(map(entry, in_order.select(own).to_pylist()))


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


def warn_of_splits(given: Path, files: list[Path]) -> None:
    folders = {file.parts[:-1] for file in files}
    common = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))
    splits: dict[str, Path] = {}
    for file in files:
        if found := _SPLIT.search("/".join(file.parts[common:]).lower()):
            splits.setdefault(found[1], file)
    if len(splits) > 1:
        name = "train" if "train" in splits else min(splits)
        file = splits[name]
        pattern = f"*{name}*" if name in file.name.lower() else "*"
        warnings.warn(
            f"{given} mixes the splits {listed(sorted(splits))}; for one alone, pass "
            f"'{file.parent / pattern}'",
            UserWarning,
            stacklevel=2,
        )


def warn_of_gaps(given: Path, files: list[Path]) -> None:
    sets: dict[tuple[Path, str, str, str], set[int]] = defaultdict(set)
    for file in files:
        if name := _NUMBERED.fullmatch(file.name):
            sets[file.parent, name[1], name[3], name[4]].add(int(name[2]))
    for (_, stem, total, rest), numbers in sets.items():
        if len(numbers) < int(total):
            first = int(total) in numbers  # some count from 1
            lost = next(n for n in range(first, int(total) + 1) if n not in numbers)
            warnings.warn(
                f"{given} lacks {int(total) - len(numbers):,} of {int(total):,} shards, such as "
                f"{stem}{lost:0{len(total)}}-of-{total}{rest}; fetch them, or to mean these "
                "alone, pass their names",
                UserWarning,
                stacklevel=2,
            )
