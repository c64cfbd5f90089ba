"""The files that a path, a folder or a glob stands for."""

import fnmatch
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from gpupca.io import container
from gpupca.io.paths import missing
from gpupca.io.readers import ARRAY_READERS, ENDINGS, FORMATS
from gpupca.io.readers.shard import ending, listed

# A folder gives only the files of its first rank. So one that opened before an ending was read, or
# before gpupca wrote there, still gives the same rows.
FIRST = {*ARRAY_READERS, ".parquet", ".pq", ".csv", ".tsv"} - {".h5ad"}
ANNDATA, LATER, TEXT, NO_DATA = range(1, 5)
_NO_DATA = re.compile(r"(readme|licen[cs]e)\b.*\.txt|cache-[0-9a-f]{16}.*\.arrow", re.IGNORECASE)


def expand(text: str) -> list[Path]:
    path = Path(text).expanduser()
    if path.is_file():
        if ending(path) not in ENDINGS:
            raise ValueError(f"{path} is of no known format; expected {FORMATS}")
        return [path]
    found = list(_walk(path)) if path.is_dir() else _matches(path)
    if not found and not path.is_dir():
        raise missing(text)
    # A broken link stays, and fails when it is opened: to pass over it would lose a shard.
    ranks = {file: _rank(file) for file in found if ending(file) in ENDINGS and not file.is_dir()}
    if not ranks:
        raise ValueError(f"{text} has no files of a known format: {FORMATS}")
    best = min(ranks.values())
    files = [file for file, rank in ranks.items() if rank == best]
    for passed in sorted({ending(file) for file, rank in ranks.items() if best < rank < TEXT}):
        warnings.warn(f"{text}: its {passed} files were passed over", UserWarning, stacklevel=2)
    endings = sorted(set(map(ending, files)))
    if path.is_dir() and len(endings) > 1:  # such as labels.csv beside the embeddings
        example = path / f"*{endings[0]}"
        raise ValueError(f"{text} has {listed(endings)} files; choose with a glob: '{example}'")
    return sorted(files, key=_natural_order)


def would_take(text: str, output: Path) -> bool:
    """Whether `expand` would find a file of rows that was written to `output`."""
    path = Path(text).expanduser()
    output = output.expanduser().absolute()
    if ending(output) not in ENDINGS or path.is_file():
        return False
    if path.is_dir():
        folder, output = path.resolve(), output.parent.resolve() / output.name
        return folder in output.parents and not any(
            map(_is_hidden, output.relative_to(folder).parts)
        )
    parents = glob.glob(f"{path.parent}{os.sep}", recursive=True)
    is_within = any(Path(parent).resolve() == output.parent.resolve() for parent in parents)
    return is_within and fnmatch.fnmatch(output.name, path.name) and not _is_hidden(output.name)


def _rank(file: Path) -> int:
    if _NO_DATA.fullmatch(file.name) or _is_own(file):
        return NO_DATA
    if ending(file) in FIRST:
        return 0
    return {".h5ad": ANNDATA, ".txt": TEXT, ".txt.gz": TEXT}.get(ending(file), LATER)


def _is_own(file: Path) -> bool:
    """A model, a codec, or part of what `compress` wrote."""
    if file.name in ("codes.npy", "columns.parquet"):
        file = file.with_name("codec.safetensors")
    return ending(file) == ".safetensors" and container.kind_of(file) is not None


def _walk(root: Path) -> Iterator[Path]:
    """Linked folders come last, so that one which is also there itself is read once, as itself."""
    seen, tops = set(root.resolve().parents), [root]
    for top in tops:
        for folder, folders, names in os.walk(top, onerror=_unreadable):
            if (real := Path(folder).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            tops += [Path(folder, name) for name in folders if Path(folder, name).is_symlink()]
            for file in (Path(folder, name) for name in names if not _is_hidden(name)):
                if not file.suffix and not file.exists():  # it may be a folder on a lost disk
                    warnings.warn(f"{file} is a broken link", UserWarning, stacklevel=2)
                yield file


def _matches(pattern: Path) -> list[Path]:
    """`glob`, which by itself passes over the folders that it cannot read."""
    for level in (pattern, *pattern.parents):
        if glob.has_magic(str(level)):
            for folder in glob.glob(f"{level.parent}{os.sep}", recursive=True):
                needed = os.R_OK | os.X_OK if glob.has_magic(level.name) else os.X_OK
                if not (os.access(folder, needed) or _is_hidden(Path(folder).name)):
                    _unreadable(PermissionError(None, "Permission denied", folder))
    return [Path(name) for name in glob.glob(str(pattern), recursive=True)]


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
