"""A file or a folder at a URL, by fsspec."""

import glob
import os
import re
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import IO, Any, BinaryIO, Self, TypeVar

from gpupca.base.extras import fsspec
from gpupca.io.ranged import RangedFile

Result = TypeVar("Result")

PAUSES = 0.1, 0.5, 2.0  # seconds, before each further attempt
PATIENCE = 300  # seconds in all that a server may ask one request to wait
VERSION_FIELDS = "ETag", "etag", "blob_id", "generation", "Last-Modified", "mtime"
# What follows a colon is a port, or else a password, in which people leave / and @ unescaped.
PASSWORD = r"[^/:@\[]*:(?!\d*(?:[/?]|$))[^@]*@(?:[^/?]*@)?"


class Remote:
    """Its password and query are set apart here, and go to the store alone."""

    PIECES = re.compile(rf"({PASSWORD})?(.*?)(\?[\w-]+=.*)?", re.DOTALL)  # a lone ? is a glob's

    def __init__(self, url: str) -> None:
        self.url, (self._scheme, _, rest) = url, url.partition("://")
        pieces = self.PIECES.fullmatch(rest)
        assert pieces
        self._user, self._place, self._query = pieces.groups("")
        self.secrets = [piece for piece in (self._user, self._query) if piece]
        own = PurePosixPath(self._place)
        self.name, self.suffix, self.parts = own.name, own.suffix, own.parts
        self._copy: Path | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return f"{self._scheme}://{self._place}"

    def __repr__(self) -> str:
        return f"<{self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self.url.rstrip("/") == other.url.rstrip("/")

    def __hash__(self) -> int:
        return hash(self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_public()
        return type(self), (self.url,)

    def check_public(self) -> None:
        if self.secrets:
            raise TypeError(
                f"{self} has a password or a query, which a pickle would give away; open it "
                "where it is needed"
            )

    def __truediv__(self, name: str) -> Self:
        return self._at(f"{self._place.rstrip('/')}/{name}")

    @property
    def parent(self) -> Self:
        return self._at(self._place.rstrip("/").rpartition("/")[0]) if self.parts[1:] else self

    def is_glob(self) -> bool:
        return any(map(glob.has_magic, self.parts[1:]))

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def files(self) -> list[Self]:
        """Those that match this glob, or that lie at any depth in this folder."""
        folder = self
        while folder.is_glob():
            folder = folder.parent
        return folder.glob("/".join(self.parts[len(folder.parts) :]) or "**")

    def glob(self, pattern: str) -> list[Self]:
        """The files within this folder that match."""
        store, top = self._store[0], self._store[1].rstrip("/") + "/"
        found = self._tried(lambda: store.glob(top + pattern, detail=True))
        names = (name for name, info in found.items() if info["type"] == "file" and name[-1] != "/")
        return [self / name.removeprefix(top) for name in names]

    @property
    def size(self) -> int:
        size: int | None = self._info.get("size")
        return self.download().stat().st_size if size is None else size

    def version(self, afresh: bool = False) -> tuple[object, object]:
        """It differs after a change. Unless `afresh`, it is as when first asked."""
        info = self._look_up() if afresh else self._info
        return info.get("size"), next(filter(None, map(info.get, VERSION_FIELDS)), None)

    def open(self, mode: str = "rb", planned: Sequence[range] | None = None) -> IO[bytes]:
        """`planned` is the bytes that will be read in order, if not all of them."""
        file = RangedFile(self._read_range, self.size, planned)
        return BufferedReader(file, 1 << 16 if planned is None else 1)

    def read_bytes(self) -> bytes:
        return self.download().read_bytes()

    def download(self) -> Path:
        """A copy of this file or folder, which lasts as long as this object."""
        with self._lock:
            if self._copy is None:
                weakref.finalize(self, _remove, folder := tempfile.mkdtemp(), os.getpid())
                copy = Path(folder, "copy")
                for file in self.files() if self.is_dir() else [self]:
                    if ".." not in (within := file.parts[len(self.parts) :]):
                        copy.joinpath(*within).parent.mkdir(parents=True, exist_ok=True)
                        file._fetch(copy.joinpath(*within))  # noqa: SLF001
                self._copy = copy
        return self._copy

    @contextmanager
    def new_file(self) -> Iterator[BinaryIO]:
        """It is written here and then sent, so it appears whole or not at all."""
        self.check_writable()
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "part")).open("wb") as file:
                yield file
            self.upload(path)

    def check_writable(self) -> None:
        """Only a write tells, unless the scheme has none."""

    def upload(self, path: Path) -> None:
        store, key = self._store
        self._tried(lambda: store.put_file(str(path), key))
        vars(self).pop("_info", None)
        self._copy = None

    def reason(self, error: BaseException) -> str:
        """A library's own words may quote the URL, so are given only if that has no secret."""
        return ("" if self.secrets else " ".join(str(error).split())[:300]) or type(error).__name__

    def _at(self, place: str) -> Self:
        return type(self)(f"{self._scheme}://{self._user}{place}{self._query}")

    def _type(self) -> str | None:
        try:
            return None if self.is_glob() else str(self._info["type"])
        except FileNotFoundError:
            return None

    def _read_range(self, start: int, stop: int) -> bytes:
        def fetch() -> bytes:
            found: bytes = self._store[0].cat_file(self._store[1], start=start, end=stop)
            if len(found) != stop - start:
                raise OSError(f"it gave {len(found):,} bytes, not {stop - start:,}")
            return found

        try:
            if not self._copy:
                return self._tried(fetch)
        except NotImplementedError:  # it knows nothing of ranges
            pass
        with self.download().open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def _fetch(self, to: Path) -> None:
        def fetch() -> None:
            self._get(to)
            if size not in (None, to.stat().st_size):
                raise OSError("it was cut short, or has changed since it was opened")

        size = self._info.get("size")
        self._tried(fetch)

    def _get(self, to: Path, **options: Any) -> None:
        store, key = self._store
        store.get_file(key, str(to), **options)

    @cached_property
    def _store(self) -> tuple[Any, str]:
        try:
            store, key = self._connect()
        except ImportError as error:  # fsspec names the package
            raise ImportError(f"{self} needs a driver for {self._scheme}://: {error}") from None
        except FileNotFoundError:  # an archive is opened at once
            raise FileNotFoundError(f"there is no file {self}") from None
        except Exception as error:
            raise ValueError(f"{self} cannot be opened: {self.reason(error)}") from None
        return store, key

    def _connect(self) -> Any:
        return fsspec.url_to_fs(self.url, use_listings_cache=False)

    @cached_property
    def _info(self) -> dict[str, Any]:
        return self._look_up()

    def _look_up(self) -> dict[str, Any]:
        store, key = self._store
        store.invalidate_cache(key)
        return dict(self._tried(lambda: store.info(key)))

    def _fault(self, error: BaseException) -> tuple[BaseException, float]:
        """What went wrong, and the seconds that the server asks to be left alone."""
        return error, 0

    def _tried(self, call: Callable[[], Result]) -> Result:
        pauses, waited = iter(PAUSES), 0.0
        while True:
            try:
                return call()
            except NotImplementedError:
                raise
            except Exception as error:
                cause, asked = self._fault(error)
            if isinstance(cause, FileNotFoundError):
                raise FileNotFoundError(f"there is no file {self}")
            if isinstance(cause, PermissionError) or getattr(cause, "status", None) in (401, 403):
                raise PermissionError(f"access to {self} is denied: {self.reason(cause)}")
            pause, waited = asked or next(pauses, None), waited + asked
            if pause is None or waited > PATIENCE or "Credentials" in type(cause).__name__:
                later = f"; try again in {asked:,.0f} s" if asked else ""
                raise ConnectionError(f"{self} could not be reached: {self.reason(cause)}{later}")
            time.sleep(pause)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
