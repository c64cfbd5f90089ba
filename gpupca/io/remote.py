"""An object at a URL, by fsspec. No message shows a URL's password or query."""

import os
import re
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

from gpupca.base.extras import require
from gpupca.io.ranged import RangedFile

Item = TypeVar("Item")
Result = TypeVar("Result")

PAUSES = 0.1, 0.5, 2.0  # seconds, before each further attempt
AT_ONCE = 16  # objects that are looked up side by side
DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub", "http": "aiohttp"}
VERSION_FIELDS = "ETag", "etag", "blob_id", "generation", "Last-Modified", "mtime"
_SECRETS = re.compile(
    r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*"
)


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: object  # or whatever else tells one version from another


class Remote:
    """As much of `pathlib.Path` as readers use. For a library that needs a local file,
    `os.fspath` downloads a copy, which lasts as long as this object."""

    def __init__(self, url: str) -> None:
        self.url, self._is_http = url, url.startswith(("http://", "https://"))
        self._bare, mark, query = url.partition("?") if self._is_http else (url, "", "")
        self._query, self._lock = mark + query, threading.Lock()
        self._copy: Path | None = None
        own = PurePosixPath(self._bare.partition("://")[2])
        self.name, self.suffix, self.suffixes = own.name, own.suffix, own.suffixes
        self.parts = own.parts

    def __str__(self) -> str:
        return _SECRETS.sub("", self._bare)

    def __repr__(self) -> str:
        return f"<{self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self.url.rstrip("/") == other.url.rstrip("/")

    def __hash__(self) -> int:
        return hash(self.url.rstrip("/"))

    def __lt__(self, other: "Remote") -> bool:
        return self.url < other.url

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.url,)

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self._bare.rstrip('/')}/{name}{self._query}")

    @property
    def parent(self) -> "Remote":
        above = self._bare.rstrip("/").rpartition("/")[0]
        return Remote(above + self._query) if len(self.parts) > 1 else self

    def resolve(self) -> "Remote":
        return self

    absolute = expanduser = resolve

    def is_glob(self) -> bool:
        return any(mark in "/".join(self.parts[1:]) for mark in "*?[")

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        if self.is_glob() or (self._is_http and self._bare.endswith("/")):
            return False
        try:
            return self._info["type"] == "file" and not self._is_web_page()
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        if self.is_glob():
            return False
        try:
            return self._info["type"] == "directory" or self._is_web_page()
        except FileNotFoundError:
            return False

    def stat(self) -> Status:
        """As it was when first asked."""
        return self._status_of(self._info)

    def stat_again(self) -> Status:
        return self._status_of(self._look_up())

    def files(self) -> list["Remote"]:
        """Those that match this glob, or that lie at any depth in this folder."""
        store, key = self._store
        if self.is_glob():
            found = self._tried(lambda: store.glob(key, detail=True))
        else:
            found = self._tried(
                lambda: store.find(key.rstrip("/") + "/" * self._is_http, detail=True)
            )
        keys = (name for name, info in found.items() if info["type"] == "file" and name[-1] != "/")
        scheme = "" if self._is_http else self.url.partition("://")[0] + "://"
        return [Remote(scheme + name) for name in keys]

    def open(self, mode: str = "rb", planned: Sequence[range] | None = None) -> IO[bytes]:
        """`planned` is the bytes that will be read in order, if not all of them."""
        file = RangedFile(self.read_range, self.stat().st_size, planned)
        return BufferedReader(file, 1 << 16 if planned is None else 1)

    def read_bytes(self) -> bytes:
        return Path(self).read_bytes()

    def read_range(self, start: int, stop: int) -> bytes:
        def fetch() -> bytes:
            store, key = self._store
            found: bytes = store.cat_file(key, start=start, end=stop)
            if len(found) not in (stop - start, self.stat().st_size):
                raise OSError(f"it gave {len(found):,} bytes, not {stop - start:,}")
            return found

        if not self._copy and len(found := self._tried(fetch)) == stop - start:
            return found
        with Path(self).open("rb") as file:  # the server knows nothing of ranges
            file.seek(start)
            return file.read(stop - start)

    def __fspath__(self) -> str:
        with self._lock:
            if self._copy is None:
                weakref.finalize(self, _remove, folder := tempfile.mkdtemp(), os.getpid())
                self.download(copy := Path(folder, "copy"))
                self._copy = copy
        return str(self._copy)

    @contextmanager
    def new_file(self) -> Iterator[IO[bytes]]:
        """It is written here and then sent, so it appears whole or not at all."""
        self.check_writable()
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "part")).open("wb") as file:
                yield file
            self.upload(path)

    def check_writable(self) -> None:
        if self._is_http:
            raise PermissionError(f"cannot write {self}: HTTP is only read")

    def upload(self, path: Path) -> None:
        store, key = self._store
        if "file" in store.protocol:
            store.makedirs(store._parent(key), exist_ok=True)  # noqa: SLF001
        self._tried(lambda: store.put_file(str(path), key))
        vars(self).pop("_info", None)
        self._copy = None

    def download(self, to: Path) -> None:
        if self._info["type"] == "directory" or self._is_web_page():
            for file in self.files():
                if ".." not in (within := file.parts[len(self.parts) :]):
                    to.joinpath(*within).parent.mkdir(parents=True, exist_ok=True)
                    file.download(to.joinpath(*within))
            return

        def fetch() -> None:
            store, key = self._store
            store.get_file(key, str(to))
            if self._info.get("size") not in (None, to.stat().st_size):
                raise OSError("it was cut short, or has changed since it was opened")

        self._tried(fetch)

    @cached_property
    def _store(self) -> tuple[Any, str]:
        fsspec, scheme = require("fsspec", "remote"), self.url.partition("://")[0]
        try:
            store, key = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError as error:
            package = DRIVERS.get(scheme.removesuffix("s") if self._is_http else scheme)
            advice = f"run pip install {package}" if package else str(error)
            raise ImportError(f"{self} needs a driver for {scheme}://; {advice}") from None
        return store, key

    @cached_property
    def _info(self) -> dict[str, Any]:
        return self._look_up()

    def _look_up(self) -> dict[str, Any]:
        store, key = self._store
        store.invalidate_cache(key)
        return dict(self._tried(lambda: store.info(key)))

    def _is_web_page(self) -> bool:
        """As a server's list of a folder is."""
        return self._info.get("mimetype") == "text/html"

    def _status_of(self, info: dict[str, Any]) -> Status:
        size = Path(self).stat().st_size if info.get("size") is None else info["size"]
        return Status(size, next(filter(None, map(info.get, VERSION_FIELDS)), None))

    def _tried(self, call: Callable[[], Result]) -> Result:
        for pause in (*PAUSES, None):
            try:
                return call()
            except Exception as error:
                cause = error.__cause__ if self._is_http and error.__cause__ else error
                status, reason = getattr(cause, "status", None), scrubbed(cause)
                if isinstance(cause, FileNotFoundError) or status == 404:
                    raise FileNotFoundError(f"there is no file {self}") from None
                if isinstance(cause, PermissionError) or status in (401, 403):
                    raise PermissionError(f"access to {self} is denied: {reason}") from None
                if pause is None or "Credentials" in type(cause).__name__:
                    raise ConnectionError(f"{self} could not be reached: {reason}") from None
            time.sleep(pause)
        raise AssertionError


def scrubbed(error: BaseException) -> str:
    return _SECRETS.sub("", " ".join(str(error).split()))[:300] or type(error).__name__


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, with the waits for a store overlapped."""
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        with suppress(OSError):
            shutil.rmtree(folder)
