"""Paths as users give them: local ones, or URLs."""

import os
import re
from pathlib import Path
from typing import TypeAlias, cast

from gpupca.io.remote import Remote

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"([a-z][a-z\d+.-]+):/(/?)", re.IGNORECASE)  # `Path` leaves one of the slashes


def located(path: PathLike) -> Path:
    """A URL gives a `Remote`, which stands in for a `Path` as far as this package uses one."""
    if isinstance(path, Remote):
        return cast(Path, path)
    text = os.fspath(path)
    if (url := _URL.match(text)) and (url[2] or not os.path.lexists(text.partition("/")[0])):
        return cast(Path, Remote(f"{url[1].lower()}://{text[url.end() :]}"))
    return Path(text).expanduser()


def is_remote(path: object) -> bool:
    return isinstance(path, Remote)
