"""Outputs that appear whole or not at all."""

import errno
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
def new_file(path: PathLike, like: Path | None = None) -> Iterator[BinaryIO]:
    """A file under a temporary name, which takes the place of `path` if the block succeeds.

    Access to it follows that of `like`, or of the file that it replaces.
    """
    if isinstance(url := located(path), Remote):
        with url.new_file() as sent:
            yield sent
        return
    target = _file_target(url)
    with _temporary(target) as temporary:
        with temporary.open("xb") as file:
            copy_access(like or target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    _sync(target.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """The same for a folder, where there is none."""
    target = _resolved(path)
    with _temporary(target) as temporary:
        temporary.mkdir()
        yield temporary
        if target.exists():
            raise FileExistsError(f"{path} was written by another process meanwhile")
        temporary.rename(target)
    _sync(target.parent)


def is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(".partial")


def check_output(output: PathLike, inputs: Iterable[PathLike], is_folder: bool = False) -> None:
    """Refuse, before any work, an output that would replace an input or cannot be written."""
    if isinstance(url := located(output), Remote):
        if url in list(inputs):
            raise ValueError(f"writing {url} would replace that input; choose another")
        return url.check_writable()
    target = _resolved(url) if is_folder else _file_target(url)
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


def _sync(folder: Path) -> None:
    """So that a rename outlasts a power cut. Not every system can open a folder, or sync one."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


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


def copy_access(old: Path, new: Path) -> None:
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
