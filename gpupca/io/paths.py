"""Paths as users give them."""

import os
import re
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[a-z][\w+.-]+:/", re.IGNORECASE)  # `Path` leaves only one of the slashes


def missing(path: PathLike, otherwise: str | None = None) -> FileNotFoundError:
    if _URL.match(os.fspath(path)):
        return FileNotFoundError(f"{path} is a URL, but only local files are used; copy it here")
    return FileNotFoundError(otherwise or f"there is no file {path}")
