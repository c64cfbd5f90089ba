"""Paths as users give them: local ones, or URLs."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias, TypeVar
from urllib.parse import unquote

from gpupca.io.remote import Remote

Item = TypeVar("Item")
Result = TypeVar("Result")
Location: TypeAlias = Path | Remote
PathLike: TypeAlias = str | os.PathLike[str] | Remote

AT_ONCE = 16  # requests to a store
URL = re.compile(r"([a-z][a-z\d+.-]+):/(/?)", re.IGNORECASE)  # `Path` leaves one of the slashes


def located(path: PathLike) -> Location:
    if isinstance(path, Remote):
        return path
    text = os.fspath(path)
    if not (url := URL.match(text)) or (not url[2] and os.path.lexists(text.partition("/")[0])):
        if "://" in text and not os.path.lexists(text):  # which would be quoted, secrets and all
            raise ValueError("a URL has to start with its scheme, as in s3://bucket/name")
        return Path(text).expanduser()
    if (scheme := url[1].lower()) in ("file", "local"):  # which the guards of outputs must see
        return Path(unquote(text[url.end() - (not url[2]) :])).expanduser()
    from gpupca.io.web import Web  # only now, since its imports slow every start

    return (Web if scheme in ("http", "https") else Remote)(f"{scheme}://{text[url.end() :]}")


def local(path: Location) -> Path:
    """For a library that needs a file on disk. A copy lasts as long as its `Remote`."""
    return path.download() if isinstance(path, Remote) else path


def size_of(path: Location) -> int:
    return path.size if isinstance(path, Remote) else path.stat().st_size


def version_of(path: Location, afresh: bool = False) -> tuple[object, object]:
    """It differs after a change. A URL's is as it first was, unless `afresh`."""
    if isinstance(path, Remote):
        return path.version(afresh)
    return (status := path.stat()).st_size, status.st_mtime_ns


def each(function: Callable[[Item], Result], items: Sequence[Item], overlap: bool) -> list[Result]:
    """`map`, with the waits for a store overlapped if so asked."""
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        return list((pool.map if overlap else map)(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def common_folders(files: Sequence[Location]) -> int:
    """How many leading parts they share."""
    return len(os.path.commonprefix([file.parts[:-1] for file in files]))  # noqa: RUF071
