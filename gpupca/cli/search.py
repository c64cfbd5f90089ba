"""search: the nearest compressed rows to some queries."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gpupca.cli import outputs
from gpupca.cli.common import (
    AS_PATH,
    Device,
    Keep,
    Key,
    aligned,
    names_of,
    open_inputs,
)
from gpupca.cli.index_options import (
    Where,
    conditions_of,
)
from gpupca.cli.outputs import Force
from gpupca.compression.index import hits, stored
from gpupca.compression.index.folder import Folder
from gpupca.compression.index.hits import OWN_COLUMNS
from gpupca.io import kept
from gpupca.io.paths import local, located
from gpupca.io.readers.choice import Request
from gpupca.io.writers import PARQUET_ENDINGS


def search(
    folders: Annotated[
        list[Path],
        typer.Argument(parser=located, metavar="FOLDER...", help="What `gpupca compress` wrote."),
    ],
    queries: Annotated[str, typer.Option(help="A file, folder or glob of query vectors.")],
    k: Annotated[int, typer.Option("-k", min=1, max=100_000, help="Hits for each query.")] = 10,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A Parquet file; else they are printed.", **AS_PATH),
    ] = None,
    rerank: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT...", help="The original vectors, in the folders' order."),
    ] = None,
    keep: Keep = None,
    key: Key = None,
    device: Device = "auto",
    where: Where = None,
    force: Force = False,
    *,
    request: Request,
) -> None:
    """Find the nearest compressed rows to each query."""
    if output and output.suffix.lower() not in PARQUET_ENDINGS:
        raise ValueError(f"hits are written as Parquet, so {output} should end in .parquet")
    found = stored.read_joined(folders, names_of(keep), device)
    schema, allowed = found.catalogue.schema, found.catalogue.live
    if schema:
        kept.check_names(schema, OWN_COLUMNS)
    if where:
        allowed = stored.read_joined(folders, None, device).catalogue.where(conditions_of(where))
    asked, names = _open_queries(queries, key, request), schema.names if schema else ()
    originals = open_inputs(rerank, key, request, is_main=False, ignore=names) if rerank else None
    results = hits.search(found, asked, k, allowed, originals)
    if output is None:
        _print(results, names)
        return
    own = [file for path in folders for file in Folder(local(path)).files()]
    read = [*own, *asked.paths, *(originals.paths if originals else ())]
    outputs.check(output, "hits", force, read, [queries, *(rerank or ())])
    print(f"wrote {hits.write(output, results, schema):,} hits to {output}")


def _open_queries(path: str, key: str | None, request: Request) -> Any:
    """One vector saved alone is one query."""
    if Path(path).suffix.lower() == ".npy" and Path(path).is_file():
        with suppress(Exception):  # opening it says what is wrong
            if (vector := np.load(path, mmap_mode="r")).ndim == 1:
                return _OneQuery(Path(path), vector)
    return open_inputs([path], key, request)


class _OneQuery(list[Any]):
    def __init__(self, path: Path, vector: Any) -> None:
        super().__init__([np.asarray(vector)[None]])
        self.paths = (path,)


def _print(results: Iterator[hits.HitTable], stored_names: Sequence[str]) -> None:
    for at, ((query, rank, scores, rows), others) in enumerate(results):
        columns = [query.tolist(), rank.tolist(), [f"{s:.6g}" for s in scores], rows.tolist()]
        columns += [column.to_pylist() for column in others]
        lines = aligned([[*OWN_COLUMNS, *stored_names], *zip(*columns, strict=True)])
        for line in lines[bool(at) :]:
            print(line)
