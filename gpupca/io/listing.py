"""The files that a path, a folder or a glob stands for."""

import fnmatch
import glob
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpupca.io import marks, tables
from gpupca.io.paths import PathLike, is_remote, located
from gpupca.io.readers import ARRAY_READERS, ENDINGS, FORMATS
from gpupca.io.readers.shard import ending, listed
from gpupca.io.remote import Remote
from gpupca.io.tables import Entry

# A folder gives only the files of its first rank. So one that opened before an ending was read, or
# before gpupca wrote there, still gives the same rows.
FIRST = {*ARRAY_READERS, ".h5", ".hdf5", ".parquet", ".pq", ".csv", ".tsv"}
ANNDATA, LATER, TEXT, NO_DATA = range(1, 5)
PART_NAME = re.compile(r"part-([1-9][0-9]*)")  # of a change to an index
_NO_DATA = re.compile(r"(readme|licen[cs]e)\b.*\.txt|cache-[0-9a-f]{16}.*\.arrow", re.IGNORECASE)
_BESIDE = re.compile(r"_.*|readme.*|licen[cs]e.*|.*\.(md|json|ya?ml|crc|log)", re.IGNORECASE)
_NAME_ONE = f"expected {FORMATS}. --format (format=) names one of those, whatever the ending"


def expand(given: PathLike, format: str | None = None) -> list[Entry]:
    """`format` is an ending that the user says the files have, whatever their names."""
    path = located(given)
    if path.is_file():
        if not format and ending(path) not in ENDINGS:
            raise ValueError(f"{path} is of no known format; {_NAME_ONE}")
        if (
            ending(path) == ".parquet"
            and not is_remote(path)
            and (root := tables.table_above(path))
        ):
            message = f"files of the Delta table {root} may hold deleted rows; pass its folder"
            warnings.warn(message, UserWarning, stacklevel=2)
        return [Entry(path)]
    is_folder = path.is_dir()
    if isinstance(path, Remote):
        within = len(path.parts) - path.is_glob()
        found = [f for f in path.files() if not any(map(_is_hidden, f.parts[within:]))]
    else:
        found = list(_files_within(path)) if is_folder else _matches(path)
    if not found and not is_folder:
        raise FileNotFoundError(f"there is no file {path}")
    logged, found = tables.by_their_logs(path, found)
    if logged and not any(ending(file) in ENDINGS for file in found):
        return logged
    return logged + list(map(Entry, _chosen(path, found, is_folder, format)))


def _chosen(path: Path, found: list[Path], is_folder: bool, format: str | None) -> list[Path]:
    # A broken link stays, and fails when it is opened: to pass over it would lose a shard.
    found = [file for file in found if is_remote(file) or not file.is_dir()]
    known = [file for file in found if ending(file) in ENDINGS]
    saved = _hugging_face_shards(known)
    if format:
        named = [file for file in known if ending(file).removesuffix(".gz") == format]
        unknown = [f for f in found if ending(f) not in ENDINGS and not _BESIDE.fullmatch(f.name)]
        known = (named or unknown or known) if is_folder else found
    ranks = {file: 0 if format and not is_folder else _rank(file, saved) for file in known}
    if not ranks:
        raise ValueError(f"{path} has no files of a known format; {_NAME_ONE}")
    best = min(ranks.values())
    files = [file for file, rank in ranks.items() if rank == best]
    passed = {ending(file) for file, rank in ranks.items() if best < rank < NO_DATA}
    passed |= {"".join(file.suffixes[-2:]) for file in found if _is_packed_shard(file)}
    for name in sorted(passed):
        message = f"{path}: its {name} files were passed over; a glob or --format chooses others"
        warnings.warn(message, UserWarning, stacklevel=2)
    if len({file.resolve() for file in files}) < len(files):
        message = f"{path}: links lead to one file more than once, so its rows are repeated"
        warnings.warn(message, UserWarning, stacklevel=2)
    endings = sorted(set(map(ending, files)))
    if is_folder and len(endings) > 1:  # such as labels.csv beside the embeddings
        example = path / f"*{endings[0]}"
        raise ValueError(f"{path} has {listed(endings)} files; choose with a glob: '{example}'")
    if is_folder:
        _check_complete(files, saved)
    tables.warn_of_splits(path, files)
    tables.warn_of_gaps(path, files)
    return sorted(files, key=_natural_order)


def would_take(text: str, output: Path) -> bool:
    """Whether `expand` would find a file of rows that was written to `output`."""
    path = located(text)
    if is_remote(path) or is_remote(output):
        pattern = str(path) if glob.has_magic(str(path)) else f"{str(path).rstrip('/')}/*"
        return ending(output) in ENDINGS and fnmatch.fnmatch(str(output), pattern)
    output = output.expanduser().absolute()
    if ending(output) not in ENDINGS or path.is_file():
        return False
    if path.is_dir():
        folders, pattern = [folder for folder, _ in _walk(path)], "*"
    else:
        folders, pattern = _matches(path.parent), path.name
    is_within = output.parent.resolve() in map(Path.resolve, folders)
    return is_within and fnmatch.fnmatch(output.name, pattern) and not _is_hidden(output.name)


def is_own(file: Path) -> bool:
    """A model, a codec, or part of what `compress` wrote."""
    if is_remote(file):  # to look inside would be to download it
        return False
    if file.name in ("codes.npy", "columns.parquet", "removed.npy"):
        is_in_part = PART_NAME.fullmatch(file.parent.name) and is_own(
            file.parent.parent / file.name
        )
        return bool(is_in_part) or is_own(file.with_name("codec.safetensors"))
    return ending(file) == ".safetensors" and marks.kind_of(file) is not None


def _rank(file: Path, saved: dict[Path, set[Path]]) -> int:
    if _NO_DATA.fullmatch(file.name) or is_own(file) or _is_left_over(file, saved):
        return NO_DATA
    if ending(file) in FIRST:
        return 0
    return {".h5ad": ANNDATA, ".txt": TEXT, ".txt.gz": TEXT}.get(ending(file), LATER)


def _is_left_over(file: Path, saved: dict[Path, set[Path]]) -> bool:
    """Hugging Face leaves caches and earlier shards beside those that it lists."""
    return ending(file) == ".arrow" and file.parent in saved and file not in saved[file.parent]


def _check_complete(files: list[Path], saved: dict[Path, set[Path]]) -> None:
    for folder in _arrow_folders(files):
        for shard in sorted(saved.get(folder, ())):
            if not shard.exists():
                raise FileNotFoundError(
                    f"{shard} is missing, though the state.json beside it lists it; to read the "
                    "others alone, name them or use a glob"
                )


def _hugging_face_shards(files: list[Path]) -> dict[Path, set[Path]]:
    """What each folder's state.json lists, where it has one."""
    saved = {}
    for folder in _arrow_folders(files):
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads((folder / "state.json").read_bytes())
            saved[folder] = {folder / entry["filename"] for entry in state["_data_files"]}
    return saved


def _arrow_folders(files: list[Path]) -> list[Path]:
    return sorted({file.parent for file in files if ending(file) == ".arrow"})


def _is_packed_shard(file: Path) -> bool:
    is_packed = file.suffix.lower() in (".bz2", ".gz", ".lz4", ".xz", ".zip", ".zst")
    return (
        is_packed and ending(file) not in ENDINGS and ending(Path(Path(file.name).stem)) in ENDINGS
    )


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with its files. Links come last, so that a folder goes by its own name."""
    seen, tops = set(root.resolve().parents), [root]
    for top in tops:
        for folder, folders, names in os.walk(top, onerror=_unreadable):
            if (real := Path(folder).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            tops += [Path(folder, name) for name in folders if Path(folder, name).is_symlink()]
            yield Path(folder), [name for name in names if not _is_hidden(name)]


def _files_within(root: Path) -> Iterator[Path]:
    for file in (folder / name for folder, names in _walk(root) for name in names):
        if not file.suffix and not file.exists():  # it may be a folder on a lost disk
            warnings.warn(f"{file} is a broken link", UserWarning, stacklevel=2)
        yield file


def _matches(pattern: Path) -> list[Path]:
    """As `glob`, which would pass over unreadable folders, and follow a loop of links for ever."""
    if not glob.has_magic(str(pattern)):
        return [pattern] if os.path.lexists(pattern) else []
    found: list[Path] = []
    for folder in filter(Path.is_dir, _matches(pattern.parent)):
        if pattern.name == "**":
            found += [
                path for at, names in _walk(folder) for path in (at, *(at / n for n in names))
            ]
        elif os.access(folder, os.R_OK | os.X_OK if glob.has_magic(pattern.name) else os.X_OK):
            found += [folder / name for name in glob.glob(pattern.name, root_dir=folder)]
        elif not _is_hidden(folder.name):
            _unreadable(PermissionError(None, "Permission denied", os.fspath(folder)))
    return found


def _unreadable(error: OSError) -> None:
    raise type(error)(
        f"cannot read the folder {error.filename} ({error.strerror}), so its rows would be missed"
    )


def _is_hidden(name: str) -> bool:
    """Dot files, and the folders that Spark, macOS and fsck leave."""
    return name.startswith((".", "_temporary", "__MACOSX", "lost+found"))


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", str(path).casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)
