"""Which of a table's named columns make up its rows."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpupca.base.dtypes import Floats, HostArray
from gpupca.io.paths import Location
from gpupca.io.readers.cells import Kind
from gpupca.io.readers.shard import BadFile, listed, pick

# Of whole numbers: names that are no features, that may be none, and that are measurements.
ID_NAME = re.compile(
    r"(?i:(.*[-_ .])?(u?u?id|idx)|index|level_0|row|rowid|day|(cre|upd)ated_?at)|.*[a-z]I[dD]"
)
LIKE_ID_NAME = re.compile(
    r"(?i)(?!.*(acid|brid|grid|lipid|paid|quid|roid|valid)$)([a-z]{4,}|doc|img|obj)id"
    r"|id[-_ .].*|(zip|post)_?code|zip|fips|sku|mrn|account|customer|participant|patient|subject"
    r"|user|(account|card|case|customer|employee|invoice|item|order|patient|phone|product|record"
    r"|sample|serial|store|student|subject|ticket|user)[-_ .]?(no|nr|num|number|key|code)"
)
MEASURE_NAME = re.compile(
    r"(.*[-_ .]|.*[a-z](?=[A-Z]))?(?i:age|amount|area|bytes|cases|cost|count|distance|duration|gdp"
    r"|income|length|mileage|population|price|revenue|salary|sales|size|steps|total|value"
    r"|views|volume|weight)"
    r"([-_ .(].*)?"
)
ASIDE_NAME = re.compile(r"(?i)(.*[-_ .])?(?<!to[-_ ])(date|timestamp)|label|target")
CLOCK_NAME = re.compile(r"(?i)(.*[-_ .])?(ts|(date)?time|epoch|unix|(cre|upd)ated)([-_ .].*)?")
VECTOR_NAME = re.compile(r"(.*[_ .])?(emb|embeddings?|vec|vectors?|feats?|features)", re.IGNORECASE)
COUNTED_ROWS, SORTED_ROWS = 8, 12  # too many to count up, or to be in order, by chance
SHORT_LIST = 4  # values, as in a box or a point
REPEATS = 12  # where chance would repeat so many values, having none is a sign
EVERY = "--key '*' (key=) takes all the columns of numbers, and '*,-name' all but one"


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
    encoding: str = "utf-8"
    partitions: Sequence[str] = ()  # of one file: the columns that its folders name
    is_last: bool = True  # of one file: whether no other's rows follow

    def named(self, key: str | None) -> list[str]:
        parts = key.split(",") if key else self.features
        return [*(part.strip().removeprefix("-") for part in parts if part != "*"), *self.keep]


@dataclass(frozen=True)
class Choice:
    """One column of vectors, or several of numbers."""

    path: Location
    names: Sequence[str]
    kinds: Sequence[Kind]
    used: Sequence[int]
    kept: Sequence[int]
    by_key: bool
    unseen: Sequence[int] = ()  # left out for having no number in the sample, so must have none
    shortest: int = 1  # vectors that were preferred to columns of numbers must be so long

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

        def place(name: str) -> int:
            return names.index(pick(path, names, name, "column"))

        def of_kind(*wanted: Kind) -> list[int]:
            return [j for j, kind in enumerate(kinds) if kind in wanted and names[j] not in aside]

        def of_numbers() -> "Choice":
            """Where cells may be missing, a named column may well start with no others."""
            late = [j for j in of_kind("blank") if request.fills and names[j] != f"column {j + 1}"]
            unseen = [j for j in of_kind("blank", "mark") if j not in late]
            return cls(
                path, names, kinds, sorted(of_kind("number") + late), kept, bool(key), unseen
            )

        kept = list(dict.fromkeys(map(place, request.keep)))
        aside = {*(names[j] for j in kept), *request.ignore}
        if key is None:
            keys = request.features if {*request.features} <= {*names} else ()
        else:
            keys = [key] if key in names else key.split(",")
        if keys and keys[0] == "*":
            aside |= {names[place(part.strip().removeprefix("-"))] for part in keys[1:]}
            return of_numbers()
        if keys:
            used = list(map(place, keys))
            if both := [names[j] for j in used if names[j] in aside]:
                raise BadFile(f"{listed(both)} of {path} cannot be both kept and a feature")
            if unread := [names[j] for j in used if kinds[j] == "unread"]:
                raise _unread(path, unread)
            if used[1:] and (vectors := [names[j] for j in used if kinds[j] == "vector"]):
                raise BadFile(f"{listed(vectors)} of {path} holds vectors, so must be the only key")
            return cls(path, names, kinds, used, kept, True)

        # Whatever else were fitted in their place would give a wrong answer without a word.
        is_named = [bool(VECTOR_NAME.fullmatch(name)) for name in names]
        if found := of_kind("vector"):
            pick(path, [names[j] for j in found], None, "column of vectors")
            rivals = [j for j in of_kind("unread") if is_named[j] and not is_named[found[0]]]
        else:
            rivals = of_kind("unread") or [j for j in of_kind("opaque", "blank") if is_named[j]]
        if rivals:
            raise _unread(path, [names[j] for j in rivals])
        if found:
            others = [names[j] for j in of_kind("number")]
            features = [n for n in others if not (ID_NAME.fullmatch(n) or ASIDE_NAME.fullmatch(n))]
            shortest = (
                SHORT_LIST + 1 if features[1:] and not is_named[found[0]] else 1 + bool(others)
            )
            return cls(path, names, kinds, found, kept, False, (), shortest)
        return of_numbers()

    def __post_init__(self) -> None:
        if not self.used:
            raise BadFile(f"{self.path} has no column of features among {listed(self.names)}")

    @property
    def is_base64(self) -> bool:
        """Of float32."""
        return len(self.used) == 1 and self.kinds[self.used[0]] == "opaque"

    @property
    def is_vector(self) -> bool:
        return self.is_base64 or self.kinds[self.used[0]] == "vector"

    @property
    def used_names(self) -> tuple[str, ...]:
        return tuple(self.names[j] for j in self.used)

    def described(self) -> str:
        if len(self.used) == 1:
            return f"column {listed(self.used_names)}"
        return f"{len(self.used):,} columns, {listed(self.used_names, 6)}"

    @np.errstate(all="ignore")
    def of_features(
        self, sample: Floats, partitions: Container[str], empty: Container[int]
    ) -> "Choice":
        """Without what names or numbers the rows. A column that only may do so is refused."""
        n, steps, spread = len(sample), np.diff(sample, axis=0), sample.std(axis=0)
        is_whole = ~(sample % 1 > 0).any(axis=0)
        counts = is_whole & (steps == 1).all(axis=0) & (n >= COUNTED_ROWS)
        from_one = np.isin(sample[0], (0, 1))
        is_sorted = (steps > 0).all(axis=0) | (steps < 0).all(axis=0)
        groups = np.isin(steps, (0, 1)).all(axis=0) & (steps.sum(axis=0) > 3)
        differs = np.diff(np.sort(sample, axis=0), axis=0).all(axis=0)
        others = spread[~differs if is_whole.all() else ~is_whole]
        dwarfs = spread > 100 * (np.nanmax(others, initial=0) or np.inf)
        is_crowded = n * (n - 1) / 2 > REPEATS * np.ptp(sample, axis=0)
        is_odd = is_sorted | groups | (differs & (dwarfs | is_crowded))
        is_odd &= [not MEASURE_NAME.fullmatch(name) for name in self.used_names]
        like_ids = counts | (is_whole & is_odd & (n >= SORTED_ROWS))
        # R's name for row numbers that it wrote and read back; unless it is a coordinate.
        is_from_r = self.used_names[0] in ("X", "X.1") and "Y" not in self.names
        if is_from_r and n > COUNTED_ROWS:
            like_ids[0] |= np.asarray(is_whole & differs)[0]
        like_ids &= 2 * like_ids.sum() <= len(like_ids)  # or else the data is like that
        flags = is_whole, like_ids, like_ids & counts & from_one
        whole, suspects, numbering = (set(np.flatnonzero(flag)) for flag in flags)
        used, doubtful = [], []
        for at, (j, name) in enumerate(zip(self.used, self.used_names, strict=True)):
            is_id = (at in whole and ID_NAME.fullmatch(name)) or ASIDE_NAME.fullmatch(name)
            is_time = CLOCK_NAME.fullmatch(name) and _is_unix_time(sample[:, at])
            is_partition = name in partitions and not steps[:, at].any()
            if not (is_id or is_partition or j in empty or at in numbering):
                used.append(j)
                is_like_id = at in suspects or (at in whole and LIKE_ID_NAME.fullmatch(name))
                doubtful += [name] if is_like_id or is_time else []
        if doubtful:
            raise BadFile(
                f"column {listed(doubtful)} of {self.path} may be an id or a feature; {EVERY}"
            )
        return replace(self, used=used)


def _is_unix_time(values: Floats) -> bool:
    """From 2001 to 2049, in seconds or any thousandth of them."""
    return any(((values > unit) & (values < 2.5 * unit)).all() for unit in (1e9, 1e12, 1e15, 1e18))


def _unread(path: Location, names: Sequence[str]) -> BadFile:
    return BadFile(
        f"column {listed(names)} of {path} seems to hold vectors, in a form that is not read "
        "unasked; --key (key=) can name base64 of float32, a field such as doc.vector, or other "
        "columns. Or save each as a flat list such as [0.1, 0.2]"
    )
