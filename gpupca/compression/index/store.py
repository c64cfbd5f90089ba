"""An index in a folder: files that never change, and one manifest that says which are in force.

A commit writes the files that the folder lacks, replaces the manifest, and then removes what that
no longer names. Writers hold a lock. Readers open every file at once, and need none.
"""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca.base.extras import pa
from gpupca.compression import layouts
from gpupca.compression.codec import Codec, codec_from, layout_of
from gpupca.compression.index import files
from gpupca.compression.index.files import File
from gpupca.compression.index.part import CODES, COLUMNS, RESIDUALS, Part, new_name
from gpupca.compression.index.snapshot import Snapshot
from gpupca.compression.refine import Refinement
from gpupca.inputs import Kept
from gpupca.io import atomic, container, marks
from gpupca.io.index_files import MANIFEST, STORED
from gpupca.io.paths import Location, local
from gpupca.io.remote import Remote
from gpupca.migrations import folders

KIND, VERSION, LOCK = "index", 1, ".lock"
READ_ATTEMPTS = 20
_OR_FORCE = "or replace it with --force or overwrite=True"


class Head(NamedTuple):
    """What a folder holds, as far as a writer must know."""

    identity: str
    revision: str
    files: dict[str, Any]  # the size and checksum of each, with the codec first


def is_folder(path: Location) -> bool:
    """A web server may list no folders, and still serve an index's files."""
    return path.is_dir() or (not path.is_file() and (path / MANIFEST).is_file())


def read(path: Location, device: str = "auto") -> Snapshot:
    """A file that goes while it is read was replaced by a commit, or else is lost."""
    for _ in range(READ_ATTEMPTS):
        manifest = _manifest(path)
        try:
            return _opened(path, manifest, device) if manifest else _migrated(path, device)
        except (OSError, ValueError):
            if ((now := _manifest(path)) and now.settings) == (manifest and manifest.settings):
                raise
    raise OSError(f"{path} kept changing while it was read; try again")


def read_codec(path: Location, device: str) -> Codec:
    """From its file, or from an index."""
    if is_folder(path):
        return read(path, device).codec
    if marks.kind_of(path) not in (None, layouts.KIND):
        raise ValueError(f"{path} is not a codec")
    return codec_from(*layouts.read(container.read(path, {layouts.KIND: layouts.VERSION})), device)


def check_replaceable(path: Location, known: Collection[str], overwrite: bool) -> Head | None:
    """Refuse a place that holds anything but one of the `known` revisions."""
    if isinstance(path, Remote):
        path.check_writable()
        if path.is_file() or path.files():
            raise FileExistsError(
                f"{path} is in use, and a folder at a URL is never replaced; choose a new one"
            )
        return None
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and an index is a folder; choose another")
    head = None
    with suppress(ValueError):  # one that is damaged may be anyone's
        head = _head(path)
    if overwrite or (head and head.revision in known) or not any(path.glob("[!.]*")):
        return head
    if head and head.identity in known:
        raise FileExistsError(
            f"{path} has been changed by another writer since this index was loaded or saved; "
            f"load it again and repeat the changes, {_OR_FORCE}"
        )
    held = "another index, which `add` would keep" if head else "something other than codes"
    raise FileExistsError(f"{path} already holds {held}; choose a new folder, {_OR_FORCE}")


@contextmanager
def locked(path: Location) -> Iterator[Path]:
    """Waits for any other writer. The system frees the lock of one that is killed."""
    from filelock import FileLock

    if isinstance(path, Remote):
        raise ValueError(f"{path} is a URL, where an index is not changed; change a local copy")
    if not path.is_dir():
        raise FileNotFoundError(f"there is no folder {path}")
    with FileLock(path / LOCK):
        yield path


def save(snapshot: Snapshot, path: Location, known: Collection[str], overwrite: bool) -> None:
    """A new folder appears whole. An object store has neither locks nor renames."""
    if isinstance(path, Remote):
        check_replaceable(path, known, overwrite)
        with tempfile.TemporaryDirectory() as folder:
            for name in commit(snapshot, Path(folder), known):
                (path / name).upload(Path(folder, name))
    elif path.exists():
        if not (path / MANIFEST).exists():  # so that no lock is left in a folder of the user's
            check_replaceable(path, known, overwrite)
        with locked(path):
            commit(snapshot, path, known, overwrite)
    else:
        with atomic.new_folder(path) as new:
            commit(snapshot, new, known)


def commit(
    snapshot: Snapshot, folder: Path, known: Collection[str], overwrite: bool = False
) -> list[str]:
    """The caller holds the lock. Returns the names of the files in force, the manifest last."""
    head, before = check_replaceable(folder, known, overwrite), set(os.listdir(folder))
    old = head.files if head else {}
    like = folder / (MANIFEST if MANIFEST in before else next(iter(old), MANIFEST))
    # What `overwrite` replaces may be damaged, so then nothing is taken on trust.
    trusted = {name: old[name] for name in before.intersection(old) if not overwrite}
    sound = {name: e for name, e in trusted.items() if _is_untouched(folder / name, e, like)}
    try:
        entries = _write_files(snapshot, folder, sound, like)
        _write_manifest(snapshot, folder / MANIFEST, entries)
        atomic.copy_access(like, folder / MANIFEST)
    except BaseException:
        with suppress(OSError, ValueError):  # the manifest may be the new one even so
            named = now.files if (now := _head(folder)) else {}
            for name in filter(STORED.fullmatch, set(os.listdir(folder)) - before - set(named)):
                (folder / name).unlink()
        raise
    left = [*old, *(name for name in before if STORED.fullmatch(name) or atomic.is_partial(name))]
    for file in (folder / name for name in left if name not in entries):
        with suppress(OSError):  # the next commit tries again
            file.rmdir() if file.is_dir() else file.unlink()
    return [*entries, MANIFEST]


def _is_untouched(file: Path, entry: list[int], manifest: Path) -> bool:
    """As far as can be told without reading it."""
    status = file.stat()
    return entry[:1] == [status.st_size] and status.st_mtime_ns <= manifest.stat().st_mtime_ns


def _write_files(
    snapshot: Snapshot, folder: Path, sound: dict[str, Any], like: Path
) -> dict[str, Any]:
    entries = {name: entry for name, entry in sound.items() if name.endswith(_name("", "codec"))}
    if not entries:
        snapshot.codec.save(path := folder / _name(new_name(), "codec"))
        atomic.copy_access(like, path)
        with path.open("rb") as codec:
            entries[path.name] = [path.stat().st_size, File.written(codec).crc]
    for part in snapshot.parts:
        for role, file in part.files.items():
            entries[name := _name(part.name, role)] = [len(file.unchecked), file.crc]
            if name not in sound:
                with atomic.new_file(folder / name, like) as written:
                    written.write(file.data)
    return entries


def _write_manifest(snapshot: Snapshot, path: Path, entries: dict[str, Any]) -> None:
    names = "identity", "revision", "refine", "id_name", "next_row"
    settings = {name: getattr(snapshot, name) for name in names}
    settings["parts"] = [[part.name, part.rows] for part in snapshot.parts]
    settings["files"] = [[name, *entry] for name, entry in entries.items()]
    removed = ~snapshot.live if snapshot.count < len(snapshot.live) else snapshot.live[:0]
    tensors = {
        "schema": np.frombuffer(snapshot.schema.serialize() if snapshot.schema else b"", np.uint8),
        "removed": np.packbits(removed, bitorder="little"),
    }
    container.write(path, KIND, VERSION, settings, tensors, overwrite=True)


def _manifest(path: Location) -> container.Contents | None:
    return container.read(path / MANIFEST, {KIND: VERSION}) if (path / MANIFEST).is_file() else None


def _head(folder: Path) -> Head | None:
    if manifest := _manifest(folder):
        return _head_of(manifest)
    stamp, names = folders.contents(folder)
    return Head(stamp, stamp, {name: [] for name in names}) if names else None


def _head_of(manifest: container.Contents) -> Head:
    with _understood(manifest):
        settings = manifest.settings
        entries = {name: [int(size), int(crc)] for name, size, crc in settings["files"]}
        manifest.require(entries and all(map(STORED.fullmatch, entries)), "it names other files")
        return Head(str(settings["identity"]), str(settings["revision"]), entries)


def _opened(path: Location, manifest: container.Contents, device: str) -> Snapshot:
    head, settings, opened = _head_of(manifest), manifest.settings, {}
    for name, (size, crc) in head.files.items():
        try:
            with local(place := path / name).open("rb") as file:
                opened[name] = File.stored(file, crc, str(place))
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} is damaged: it has lost {name}") from None
        if (found := len(opened[name].unchecked)) != size:
            raise ValueError(f"{place} is damaged: it has {found:,} bytes, not {size:,}")
    codec_name = next(iter(opened))
    codec = opened[codec_name].data and read_codec(path / codec_name, device)
    assert isinstance(codec, Codec)
    stored, removed = (manifest.tensor(name, (None,), np.uint8) for name in ("schema", "removed"))
    with _understood(manifest):
        schema = pa.ipc.read_schema(pa.py_buffer(stored.tobytes())) if len(stored) else None
        refinement = Refinement.of(layout_of(codec), settings["refine"])
        widths = {CODES: codec.bytes_per_vector}
        widths |= {RESIDUALS: refinement.record.itemsize} if refinement else {}
        roles, parts = [*widths, *[COLUMNS] * bool(schema)], []
        for name, rows in settings["parts"]:
            parts.append(Part(rows, {role: opened[_name(name, role)] for role in roles}, name))
            sizes = (len(parts[-1].files[role].unchecked) - rows * widths[role] for role in widths)
            manifest.require(rows > 0 and set(sizes) == {files.HEADER_BYTES}, "a count is wrong")
        is_removed = np.zeros(sum(part.rows for part in parts), bool)
        if len(removed):
            is_removed |= np.unpackbits(removed, bitorder="little")[: len(is_removed)].view(bool)
        id_name, next_row = settings["id_name"], settings["next_row"]
        manifest.require(
            id_name in (None, *(schema.names if schema else ())), "its ids have no column"
        )
        is_number = type(next_row) is int and 0 <= next_row < 2**62
        manifest.require(is_number or next_row is None, "a count is wrong")
    state = tuple(parts), ~is_removed, schema, id_name, next_row, head.identity, head.revision
    return Snapshot(codec, refinement, *state)


def _migrated(path: Location, device: str) -> Snapshot:
    if (old := folders.read(local(path))) is None:
        raise FileNotFoundError(
            f"there is no file {path / MANIFEST}: it is lost, or this is no index"
        )
    codec = read_codec(old.codec, device)
    if any(codes.shape[1] != codec.bytes_per_vector for codes in old.codes):
        raise ValueError(f"{path} is damaged: its codes are not of the size that its codec gives")
    part = Part(*files.of_arrays([CODES], ([codes] for codes in old.codes)))
    part = part.with_columns(old.schema and Kept(old.schema, old.batches))
    state = (part,) if part.rows else (), old.live, part.schema or old.schema, old.id_name
    found = Snapshot(codec, None, *state, None if old.id_name else part.rows)
    return replace(found, identity=old.stamp, revision=old.stamp)


def _name(part: str, role: str) -> str:
    return f"{part}.{role}.{'parquet' if role == COLUMNS else 'safetensors'}"


@contextmanager
def _understood(manifest: container.Contents) -> Iterator[None]:
    """For nonsense under a valid checksum."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise manifest.damaged(
            f"it is malformed ({str(error).rpartition('damaged: ')[2]})"
        ) from None
