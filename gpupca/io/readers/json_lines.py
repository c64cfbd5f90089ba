"""JSON Lines: an object on each line, or a bare list. Arrow parses; a sample gives the types."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from gpupca.base.extras import arrow_json, pa
from gpupca.inputs.faults import FILLING
from gpupca.io.paths import Location
from gpupca.io.readers import columnar, nested, text
from gpupca.io.readers.cells import NUMBER, VECTOR, Kind, kind_of_column
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import EMPTY, BadFile, Shard

# A name with a number, or a list of them, at any depth.
_NUMERIC = re.compile(r'"([^"]*)"\s*:\s*(?:[-\d]|\[\s*[-\d]|"-?[\d.]+")')


def read(path: Location, key: str | None, request: Request) -> Shard:
    if not (lines := next(text.blocks(path, request.encoding), [])):
        return EMPTY
    is_bare = lines[0].lstrip().startswith("[")
    tops = [name for record in map(_record, lines) for name in record]
    paths = nested.paths_in(request.named(key), tops)

    def flat(lines: list[str]) -> list[str]:
        lines = [f'{{"vector":{line.strip()}}}\n' for line in lines] if is_bare else lines
        return list(map(nested.flattener(paths), lines)) if paths else lines

    records = list(filter(None, map(_record, map(_strict, flat(lines)))))
    if 2 * len(records) < len(lines):
        raise BadFile(f"{path} is not JSON Lines, which has one whole object on each line")
    for name in request._replace(keep=()).named(key):  # it may first appear further on
        if name not in paths and all(record.get(name) is None for record in records):
            later = (_record(x) for x in text.lines(path, request.encoding) if f'"{name}"' in x)
            records += itertools.islice((r for r in later if r.get(name) is not None), 1)
    names = list(dict.fromkeys(name for record in records for name in record))
    values = {name: [r[name] for r in records if r.get(name) is not None] for name in names}
    if absent := [name for name in paths if not values[name]]:
        raise BadFile(f"none of the first rows of {path} has {absent[0]!r}")
    kinds = [_kind(values[name]) for name in names]
    keep = {name.strip().casefold() for name in request.keep}
    schema = pa.schema(
        (name, _kept_type(values[name]) if name.casefold() in keep else _type(values[name], kind))
        for name, kind in zip(names, kinds, strict=True)
    )
    known = {
        *request.keep,
        *request.ignore,
        *(n for n in names if any(map(_is_numeric, values[n]))),
    }
    sampled = pa.schema(
        field if values[field.name] else field.with_type(pa.null()) for field in schema
    )
    is_open = key.startswith("*") if key else not (request.features or "vector" in kinds)

    def batches(wanted: Sequence[str], size: int) -> Iterator[Any]:
        fields, first = columnar.fields_of(schema, wanted), 0
        for block in map(flat, text.blocks(path, request.encoding)):
            if wanted[0].casefold() in keep:
                table = _kept(path, block, fields, first)
            else:
                block = list(map(_strict, block))
                table = _as_sampled(path, block, sampled, known, first) if is_open else None
                table = table or _parsed(path, block, fields, first, request.bad_as_nan)
            yield from columnar.split_batches(table.combine_chunks().to_batches(), size)
            first += len(table)

    file = columnar.Columnar(schema, None, lambda wanted, size: [batches(wanted, size)])
    return columnar.shard(path, file, key, request, kinds)


def _as_sampled(path: Location, lines: list[str], schema: Any, known: set[str], first: int) -> Any:
    """A table, if all its fields are as in the sample. That chose the features, so else None, or
    an error if another field turns out to have numbers."""
    with suppress(pa.ArrowInvalid):
        return _by_arrow(lines, schema, "error")
    for row, line in enumerate(lines if {*_NUMERIC.findall("".join(lines))} - known else (), first):
        if late := [
            n for n, value in _record(line).items() if n not in known and _is_numeric(value)
        ]:
            raise BadFile(
                f"row {row:,} of {path} has numbers in {late[0]!r}, though the first rows have "
                f"none there; name the features with --key (key=), {FILLING}"
            )
    return None


def _by_arrow(lines: list[str], schema: Any, if_other: str) -> Any:
    data = "".join(lines).encode()
    return arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(schema, unexpected_field_behavior=if_other),
    )


def _is_numeric(value: Any) -> bool:
    cell = value if isinstance(value, str) else json.dumps(value)
    return bool(NUMBER.fullmatch(cell) or VECTOR.fullmatch(cell))


def _strict(line: str) -> str:
    """With null for the NaN and Infinity that Python writes, which are not JSON."""
    if "NaN" in line or "Infinity" in line:
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(line, parse_constant=lambda _: None)) + "\n"
    return line


def _record(line: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}


def _kind(values: list[Any]) -> Kind:
    kind = kind_of_column([v.strip() if isinstance(v, str) else json.dumps(v) for v in values])
    if kind in ("text", "mark", "opaque") and any(map(_has_list_of_floats, values[:5])):
        return "unread"
    if kind == "mark" and not all(isinstance(value, str) for value in values):
        return "text"
    return "opaque" if kind == "blank" else kind


def _has_list_of_floats(value: Any) -> bool:
    inside = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(inside, list):
        return False
    is_vector = inside is value and sum(isinstance(item, float) for item in inside) >= 3
    return is_vector or any(map(_has_list_of_floats, inside))


def _type(values: list[Any], kind: Kind) -> Any:
    """A feature is a float, since 1 may be followed by 1.5."""
    usual = Counter(map(type, values)).most_common(1)[0][0] if values else str
    if usual is bool:
        return pa.bool_()
    if usual is not str and kind in ("number", "vector"):
        return pa.list_(pa.float64()) if usual is list else pa.float64()
    return pa.string() if usual is str else pa.null()


def _kept_type(values: list[Any]) -> Any:
    """Text, unless the first rows are all of one plainer type."""
    found = set(map(type, values))
    if found == {int} and all(abs(value) < 2**63 for value in values):
        return pa.int64()
    if float in found and found <= {int, float}:
        return pa.float64()
    return pa.bool_() if found == {bool} else pa.string()


def _kept(path: Location, lines: list[str], schema: Any, first: int) -> Any:
    """Not by Arrow, which would drop the members that an object gains later. Those stay JSON."""
    allowed = {pa.int64(): (int,), pa.float64(): (int, float), pa.bool_(): (bool,)}
    columns: dict[str, list[Any]] = {name: [] for name in schema.names}
    for row, line in enumerate(lines, first):
        try:
            record = dict(json.loads(line))
        except (ValueError, TypeError):
            raise BadFile(f"row {row:,} of {path} is not one whole object") from None
        for field in schema:
            value = record.get(field.name)
            if value is not None and type(value) not in allowed.get(field.type, (str,)):
                if field.type in allowed:
                    raise BadFile(
                        f"row {row:,} of {path}, column {field.name!r}, holds {str(value)[:40]!r}, "
                        f"but is kept as {field.type} since the first rows are"
                    )
                value = json.dumps(value, ensure_ascii=False)
            columns[field.name].append(value)
    return pa.table(columns, schema)


def _parsed(path: Location, lines: list[str], schema: Any, first: int, bad_as_null: bool) -> Any:
    """A table of the lines. A bad one is found by halving."""
    try:
        return _by_arrow(lines, schema, "ignore")
    except pa.ArrowInvalid as error:
        reason = str(error).removeprefix("JSON parse error: ").removesuffix(" in row 0")
    texts = {field.name for field in schema if field.type == pa.string()}
    if texts and (mended := [_with_text(line, texts) for line in lines]) != lines:
        return _parsed(path, mended, schema, first, bad_as_null)
    if half := len(lines) // 2:
        halves = (lines[:half], first), (lines[half:], first + half)
        return pa.concat_tables(_parsed(path, part, schema, at, bad_as_null) for part, at in halves)
    if not bad_as_null:
        if not _record(lines[0]):
            reason = f"it is not one whole object: {lines[0].strip()[:40]!r}"
        raise BadFile(f"row {first:,} of {path} is not JSON like the other rows: {reason}")
    return pa.Table.from_pylist([{}], schema)


def _with_text(line: str, names: set[str]) -> str:
    """Any value can be read as text, as where ids are "a7" and then 8."""
    record = _record(line)
    odd = {n: json.dumps(record[n]) for n in names if not isinstance(record.get(n), str | None)}
    return json.dumps(record | odd) + "\n" if odd else line
