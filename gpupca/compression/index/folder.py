"""The folder that holds an index, and changes to it that happen whole or not at all.

The folder itself is the first part. Each change is a later part, `part-1` and so on, which
appears by one rename. A part with a codec of its own takes the place of all before it.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gpupca.io import atomic
from gpupca.io.listing import PART_NAME
from gpupca.io.paths import Location
from gpupca.io.remote import Remote

CODEC, CODES, COLUMNS, REMOVED = "codec.safetensors", "codes.npy", "columns.parquet", "removed.npy"
NAMES, LOCK = (CODEC, CODES, COLUMNS, REMOVED), ".lock"


@dataclass(frozen=True)
class Part:
    """Any of its files may be absent."""

    path: Path

    @property
    def codec(self) -> Path:
        return self.path / CODEC

    @property
    def codes(self) -> Path:
        return self.path / CODES

    @property
    def columns(self) -> Path:
        return self.path / COLUMNS

    @property
    def removed(self) -> Path:
        """The numbers of the rows that this change removed or replaced."""
        return self.path / REMOVED

    def files(self) -> list[Path]:
        return [self.path / name for name in NAMES if (self.path / name).exists()]


@dataclass(frozen=True)
class Folder:
    path: Path

    def parts(self) -> list[Part]:
        """Those in force. The first has the codec."""
        numbered = self._numbered()
        first = max((n for n, part in numbered.items() if part.codec.exists()), default=0)
        numbers = range(first, min(max(numbered), first + len(numbered)) + 1)
        if lost := [number for number in numbers if number not in numbered]:
            raise FileNotFoundError(f"{self.path} is damaged: it has lost its part-{lost[0]}")
        return [numbered[number] for number in numbers]

    def files(self) -> list[Path]:
        return [file for part in self._numbered().values() for file in part.files()]

    def version(self) -> tuple[object, ...]:
        """It differs after any change."""
        found: list[object] = []
        for file in sorted(self.files()):
            with suppress(FileNotFoundError):
                status = file.stat()
                found.append((file.relative_to(self.path), status.st_ino, status.st_mtime_ns))
        return tuple(found)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for any other writer. The system frees the lock of one that is killed."""
        check_local(self.path)
        if not self.path.is_dir():
            raise FileNotFoundError(f"there is no folder {self.path}")
        with self._lock:
            atomic.remove_partial(self.path)
            yield

    @contextmanager
    def new_part(self) -> Iterator[Part]:
        with self.locked():
            target = self.path / f"part-{max(self._numbered()) + 1}"
            with atomic.new_folder(target, like=self.path) as path:
                yield Part(path)

    @contextmanager
    def replacement(self, exists: bool) -> Iterator[Part]:
        """A part to give a codec. It ends as all that the folder holds.

        If the caller found no index there, one that has appeared since is not replaced.
        """
        self.check_replaceable()
        if not exists:
            with atomic.new_folder(self.path, like=self.path) as path:
                yield Part(path)
            return
        with self.locked():
            with self.new_part() as part:
                yield part
            with suppress(OSError):  # the index is whole at every step of this
                self._make_plain()

    def check_replaceable(self) -> None:
        def is_own(name: str) -> bool:
            if PART_NAME.fullmatch(name) and (self.path / name).is_dir():
                return set(os.listdir(self.path / name)) <= set(NAMES)
            return name in (*NAMES, LOCK) or atomic.is_partial(name)

        if not self.path.exists():
            return
        is_ours = self.path.is_dir() and all(map(is_own, os.listdir(self.path)))
        if not is_ours or (self.files() and not any(file.name == CODEC for file in self.files())):
            raise FileExistsError(
                f"{self.path} holds something other than codes and their codec, which would be "
                "lost; choose a new folder"
            )

    def _make_plain(self) -> None:
        """Move the last part, which stands for the whole, up into the folder itself."""
        *dead, last = (part for number, part in sorted(self._numbered().items()) if number)
        for part in dead:
            shutil.rmtree(part.path)
        for name in NAMES:
            (self.path / name).unlink(missing_ok=True)
            if (last.path / name).exists():
                atomic.link_or_copy(last.path / name, self.path / name)
        atomic.remove_folder(last.path)

    def _numbered(self) -> dict[int, Part]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        found = filter(None, map(PART_NAME.fullmatch, names))
        return {0: Part(self.path)} | {int(name[1]): Part(self.path / name[0]) for name in found}

    @cached_property
    def _lock(self) -> Any:
        from filelock import FileLock

        return FileLock(self.path / LOCK)


@contextmanager
def written_here(path: Location) -> Iterator[Path]:
    """`path`; or for a URL a new local folder, which is then sent, with its codec last.

    A store has neither locks nor renames, so nothing there is ever replaced.
    """
    if not isinstance(path, Remote):
        yield path
        return
    check_unused(path)
    with tempfile.TemporaryDirectory() as folder:
        yield (local := Path(folder, "index"))
        for file in reversed(Part(local).files()):
            (path / file.name).upload(file)


def check_unused(url: Remote) -> None:
    url.check_writable()
    if url.is_file() or url.files():
        raise FileExistsError(
            f"{url} is in use, and a folder at a URL is never replaced; choose a new one"
        )


def check_local(path: Path) -> None:
    if isinstance(path, Remote):
        raise ValueError(f"{path} is a URL, where an index is not changed; change a local copy")
