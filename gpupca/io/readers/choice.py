"""Which of a table's named columns make up its rows, and what the user should know of that."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpupca.base.dtypes import Floats, HostArray
from gpupca.io.paths import Location
from gpupca.io.readers.cells import Kind
from gpupca.io.readers.shard import BadFile, listed, pick

ID_NAME = re.compile(
    r"(?i:(.*[_ .])?(id|idx|index|date|timestamp)|label|row|target|day)|.*[a-z]I[dD]"
)
VECTOR_NAME = re.compile(r"(.*[_ .])?(emb|embeddings?|vec|vectors?|feats?|features)", re.IGNORECASE)
_UNNAMED = re.compile(r"column \d+")
MIN_ID_ROWS = 8
FALSE_ALARMS = 1e-3  # columns in a file that may be in order by chance


class Request(NamedTuple):
    """What is asked of a table, besides its key."""

    keep: Sequence[str] = ()  # columns that travel with the rows, and must exist
    ignore: Sequence[str] = ()  # others that are no features, if they exist
    bad_as_nan: bool = False  # whether a bad cell gives NaN, and not an error
    fills: bool = False  # whether a missing cell does; a bad one then gives infinity
    # What the user says a file is. Each that is None is found from its name or its first rows.
    format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header_lines: int | None = None
    live: HostArray | None = None  # of one file of a Delta table: the rows that are not deleted
    features: Sequence[str] = ()  # the columns to take, if no key is given and it has them all
    needs_length: bool = False  # whether a row of zeros is a bad one

    def named(self, key: str | None) -> list[str]:
        return [*(key.split(",") if key else ()), *self.keep]


@dataclass(frozen=True)
class Choice:
    """One column of vectors, or several of numbers."""

    path: Location
    names: Sequence[str]
    used: Sequence[int]
    is_vector: bool
    kept: Sequence[str]
    unseen: Sequence[int] = ()  # left out for being blank in the sample, so have to stay blank
    left_out: Sequence[str] = ()
    by_key: bool = False
    displaces_numbers: bool = False  # whether vectors were preferred to columns of numbers
    is_base64: bool = False  # of float32

    @classmethod
    def of(
        cls,
        path: Location,
        names: Sequence[str],
        kinds: Sequence[Kind],
        key: str | None,
        request: Request,
    ) -> "Choice":
        """`key` names the column of vectors, or lists columns of numbers between commas."""
        kept = list(dict.fromkeys(pick(path, names, name, "column") for name in request.keep))
        aside = {*kept, *request.ignore}

        def of_kind(*wanted: Kind) -> list[int]:
            return [j for j, kind in enumerate(kinds) if kind in wanted and names[j] not in aside]

        if key is None:
            keys = request.features if {*request.features} <= {*names} else ()
        else:
            keys = [key] if key in names else key.split(",")
        if keys:
            used = [names.index(pick(path, names, part, "column")) for part in keys]
            if both := [names[j] for j in used if names[j] in aside]:
                raise BadFile(f"{listed(both)} of {path} cannot be both kept and a feature")
            if unread := [names[j] for j in used if kinds[j] == "unread"]:
                raise _unread(path, unread)
            if len(used) == 1 and kinds[used[0]] == "opaque":
                return cls(path, names, used, True, kept, by_key=True, is_base64=True)
            is_vector = len(used) == 1 and kinds[used[0]] == "vector"
            if not is_vector and (vectors := [names[j] for j in used if kinds[j] == "vector"]):
                raise BadFile(f"{listed(vectors)} of {path} holds vectors, so must be the only key")
            return cls(path, names, used, is_vector, kept, by_key=True)

        found = of_kind("vector")
        if found:
            pick(path, [names[j] for j in found], None, "column of vectors")
        # Whatever else were fitted in their place would give a wrong answer without a word.
        is_named = [bool(VECTOR_NAME.fullmatch(name)) for name in names]
        if found:
            rivals = [j for j in of_kind("unread") if is_named[j] and not is_named[found[0]]]
        else:
            rivals = of_kind("unread") or [j for j in of_kind("opaque", "blank") if is_named[j]]
        if rivals:
            raise _unread(path, [names[j] for j in rivals])
        # Where cells may be missing, a named column may well start with no others.
        late = [j for j in of_kind("blank") if request.fills and not _UNNAMED.fullmatch(names[j])]
        used = found or sorted(of_kind("number") + late)
        if not used:
            raise BadFile(f"{path} has no column of numbers or vectors among {listed(names)}")
        taken = set(used)
        others = [name for j, name in enumerate(names) if j not in taken and name not in aside]
        if found:
            return cls(path, names, used, True, kept, (), others, False, bool(of_kind("number")))
        return cls(
            path, names, used, False, kept, [j for j in of_kind("blank") if j not in taken], others
        )

    @property
    def used_names(self) -> tuple[str, ...]:
        return tuple(self.names[j] for j in self.used)

    def described(self) -> str:
        if len(self.used) == 1:
            return f"column {listed(self.used_names)}"
        return f"{len(self.used):,} columns, {listed(self.used_names, 6)}"

    def notes(self, sample: Floats | None) -> tuple[str, ...]:
        """`sample` is the first rows, where they are made of columns."""
        notes = [f"columns left out: {listed(self.left_out)}"] if self.left_out else []
        if not (self.by_key or self.is_vector):
            names, flags = self.used_names, like_ids(sample)
            if ids := [
                name for j, name in enumerate(names) if j in flags or ID_NAME.fullmatch(name)
            ]:
                notes.append(
                    f"{listed(ids)} looks like an id or a date, but is used as a feature; "
                    "--key a,b,… chooses columns"
                )
        return tuple(notes)


@np.errstate(all="ignore")
def like_ids(sample: Floats | None) -> set[int]:
    """Columns of whole numbers that only rise or fall, or that dwarf the fractions beside them."""
    if sample is None or len(sample) < MIN_ID_ROWS:
        return set()
    sample = sample.astype(np.float64)
    steps, is_whole, spread = np.diff(sample, axis=0), ~(sample % 1).any(axis=0), sample.std(axis=0)
    in_order = (steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)
    in_order &= np.count_nonzero(steps, axis=0) > 3
    if 2 * int(is_whole.sum()) / math.factorial(len(sample)) > FALSE_ALARMS:
        in_order &= (steps == steps[0]).all(axis=0)  # so many columns, so few rows: only a count
    dwarfs = spread > (10 * spread[~is_whole].max() if 2 * is_whole.sum() < len(spread) else np.inf)
    return set(np.flatnonzero(is_whole & (in_order | dwarfs)).tolist())


def _unread(path: Location, names: Sequence[str]) -> BadFile:
    return BadFile(
        f"column {listed(names)} of {path} seems to hold vectors, in a form that is not read "
        "unasked; --key (key=) can name base64 of float32, a field such as doc.vector, or other "
        "columns. Or save each as a flat list such as [0.1, 0.2]"
    )
