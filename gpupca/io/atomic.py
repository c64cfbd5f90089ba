"""Outputs that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gpupca.io.paths import PathLike, located
from gpupca.io.remote import Remote


@contextmanager
def new_file(path: PathLike) -> Iterator[BinaryIO]:
    """A file under a temporary name, which takes the place of `path` if the block succeeds."""
    if isinstance(url := located(path), Remote):
        with url.new_file() as sent:
            yield sent
        return
    target = _file_target(path)
    with _temporary(target) as temporary:
        with temporary.open("xb") as file:
            _copy_access(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)


@contextmanager
def new_folder(path: PathLike, like: Path) -> Iterator[Path]:
    """The same for a folder, where there is none or an empty one. Access to it and to its files
    follows that of `like`."""
    target = _resolved(path)
    with _temporary(target) as temporary:
        temporary.mkdir()
        _copy_access(like, temporary)
        yield temporary
        for name in os.listdir(temporary):
            _copy_access(like / name, temporary / name)
        if target.exists() and os.listdir(target):
            raise FileExistsError(f"{path} was written by another process meanwhile")
        with suppress(FileNotFoundError):
            target.rmdir()
        temporary.rename(target)


def remove_folder(path: Path) -> None:
    with _temporary(path) as hidden:
        path.rename(hidden)


def link_or_copy(old: Path, new: Path) -> None:
    try:
        new.hardlink_to(old)
    except OSError:
        with new_file(new) as file, old.open("rb") as source:
            shutil.copyfileobj(source, file)
        _copy_access(old, new)


def is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(".partial")


def remove_partial(folder: Path) -> None:
    """The parts that killed writers left. Only for a caller who knows that none is at work."""
    for path in folder.glob(".part-*.partial"):
        shutil.rmtree(path, ignore_errors=True)


def check_output(output: PathLike, inputs: Iterable[PathLike], is_folder: bool = False) -> None:
    """Refuse, before any work, an output that would replace an input or cannot be written."""
    if isinstance(url := located(output), Remote):
        if url in list(inputs):
            raise ValueError(f"writing {url} would replace that input; choose another")
        return url.check_writable()
    target = _resolved(output) if is_folder else _file_target(output)
    for source in (source for source in inputs if not isinstance(source, Remote)):
        same = target.exists() and target.samefile(source)
        if same or target in Path(source).resolve().parents:
            raise ValueError(f"writing {output} would replace the input {source}; choose another")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {output}: it is read-only")
    with _temporary(target) as temporary:
        try:
            temporary.touch()
        except OSError as error:
            raise type(error)(f"cannot write {output}: {error.strerror}") from None


def _file_target(path: PathLike) -> Path:
    target = _resolved(path)
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it exists, and is not a plain file")
    return target


def _resolved(path: PathLike) -> Path:
    assert not isinstance(path, Remote)
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {Path(path).parent}")
    return target


def _copy_access(old: Path, new: Path) -> None:
    """Its owner, group and permissions, as far as this user and this file system allow."""
    if not old.exists():
        return
    status = old.stat()
    for owner in (-1, status.st_uid) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
    with suppress(OSError):
        shutil.copymode(old, new)


@contextmanager
def _temporary(target: Path) -> Iterator[Path]:
    """A hidden name beside `target`, so on the same file system; whatever is left is removed."""
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        elif temporary.exists():
            temporary.unlink()
