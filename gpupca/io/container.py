"""The safetensors file that models and codecs are stored in. docs/formats.md describes it."""

import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from gpupca.base.dtypes import HostArray
from gpupca.inputs import Columns
from gpupca.io.atomic import new_file
from gpupca.io.marks import check_replaceable
from gpupca.io.paths import Location, PathLike, local, located

_PREFIX = "gpupca."


@dataclass(frozen=True)
class Contents:
    """A file's settings and tensors, each checked as it is taken."""

    path: Location
    kind: str
    version: int
    settings: dict[str, Any]
    tensors: dict[str, HostArray]

    def damaged(self, reason: str) -> ValueError:
        return _damaged(self.path, reason)

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            raise self.damaged(reason)

    def tensor(
        self, name: str, shape: tuple[int | None, ...], dtype: type = np.float64
    ) -> HostArray:
        """The tensor `name`; None in `shape` stands for any length."""
        self.require(name in self.tensors, f"it has no tensor {name!r}")
        array = self.tensors[name]
        fits = array.ndim == len(shape) and all(
            wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True)
        )
        self.require(fits and array.dtype == dtype, f"{name!r} is {array.dtype} {array.shape}")
        self.require(np.isfinite(array).all(), f"{name!r} is not finite")
        return array

    def group(self, name: str, types: Mapping[str, type]) -> dict[str, Any]:
        """The settings under `name`. Those typed as numbers are sizes: finite and not negative."""
        group: Any = self.settings.get(name)
        self.require(isinstance(group, dict) and set(group) == set(types), f"{name!r} is malformed")
        for key, kind in types.items():
            valid = isinstance(group[key], kind)
            if valid and kind in (int, float):
                valid = 0 <= group[key] < (math.inf if kind is float else 2**63)
            self.require(valid, f"{name}.{key} is malformed")
        return dict(group)

    def columns(self, width: int) -> Columns:
        self.require(width, "it has no columns")
        names = self.settings.get("feature_names")
        if names is None:
            return Columns(width)
        valid = isinstance(names, list) and all(isinstance(name, str) for name in names)
        self.require(valid and len(names) == width, "its feature names are malformed")
        return Columns(width, tuple(names))


def write(
    path: PathLike,
    kind: str,
    version: int,
    settings: dict[str, Any],
    tensors: dict[str, HostArray],
    overwrite: bool = False,
) -> None:
    check_replaceable(path, kind, overwrite)
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    text = json.dumps(settings, default=lambda scalar: scalar.item(), sort_keys=True)
    metadata = {
        "format": _PREFIX + kind,
        "format_version": str(version),
        "settings": text,
        "crc32": _checksum(text, tensors),
    }
    with new_file(path) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


def read(path: PathLike, newest: Mapping[str, int]) -> Contents:
    """`newest` has each known kind of file, and its last format version."""
    path = located(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a model or codec file")
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(local(path), "numpy") as file:
            metadata = file.metadata() or {}
            kind, version = _format(path, metadata, newest)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: odd dtypes
        raise ValueError(f"{path} is damaged, or is not a gpupca file: {error}") from None
    text = metadata.get("settings", "")
    if metadata.get("crc32") != _checksum(text, tensors):
        raise _damaged(path, "its checksum does not match")
    try:
        settings = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise _damaged(path, "its settings are not a JSON object") from None
    return Contents(path, kind, version, settings, tensors)


def _format(path: Location, metadata: dict[str, str], newest: Mapping[str, int]) -> tuple[str, int]:
    if not metadata.get("format", "").startswith(_PREFIX):
        raise ValueError(f"{path} is a safetensors file, but not a gpupca model or codec")
    kind, version = metadata["format"].removeprefix(_PREFIX), metadata.get("format_version", "")
    if kind not in newest:
        raise _damaged(path, f"it holds an unknown kind of thing, {kind!r}")
    if not (version.isdecimal() and len(version) < 10 and int(version) > 0):
        raise _damaged(path, "it has no format version")
    if int(version) > newest[kind]:
        raise ValueError(
            f"{path} has format version {version}, newer than the {newest[kind]} that this "
            "gpupca reads; upgrade gpupca"
        )
    return kind, int(version)


def _damaged(path: Location, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged: {reason}")


def _checksum(text: str, tensors: dict[str, HostArray]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"
