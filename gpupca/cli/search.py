"""search: the nearest compressed rows to some queries."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gpupca.base.dtypes import result_dtype
from gpupca.base.extras import pa
from gpupca.base.ranges import slices
from gpupca.cli import outputs
from gpupca.cli.common import AS_PATH, Device, Keep, Key, Place, aligned, open_inputs
from gpupca.cli.index_options import Where, kept_among
from gpupca.cli.outputs import Force
from gpupca.cli.where import expression
from gpupca.compression import search as driver
from gpupca.compression.codec import encoding_of, features_of, layout_of, queries_for
from gpupca.compression.index import store
from gpupca.compression.index.index import are_near, checked
from gpupca.compression.index.snapshot import Snapshot
from gpupca.io import kept
from gpupca.io.atomic import new_file
from gpupca.io.paths import Location, located
from gpupca.io.readers.choice import Request
from gpupca.io.writers import PARQUET_ENDINGS, parquet

OWN_COLUMNS = {"query": "int64", "rank": "int64", "score": "float64", "row": "int64"}
HITS_AT_ONCE = 1 << 18


def search(
    folders: Annotated[
        list[Place],
        typer.Argument(parser=located, metavar="FOLDER...", help="What `gpupca compress` wrote."),
    ],
    queries: Annotated[str, typer.Option(help="A file, folder or glob of query vectors.")],
    k: Annotated[int, typer.Option("-k", min=1, max=100_000, help="Hits for each query.")] = 10,
    output: Annotated[
        Place | None,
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
    threshold: Annotated[
        float | None, typer.Option(help="Only hits that score at least this; for l2, at most.")
    ] = None,
    probes: Annotated[
        int | None, typer.Option(min=1, help="Clusters to scan; by default, as a query needs.")
    ] = None,
    force: Force = False,
    *,
    request: Request,
) -> None:
    """Find the nearest compressed rows to each query."""
    if output and output.suffix.lower() not in PARQUET_ENDINGS:
        raise ValueError(f"hits are written as Parquet, so {output} should end in .parquet")
    found, probed = _joined(folders, device), checked(k, probes, threshold)
    names = kept_among(found, keep, folders[0])
    fields = list(map(found.schema.field, names)) if names else []
    if names:
        kept.check_names(pa.schema(fields), list(OWN_COLUMNS))
    allowed = found.allowed(expression(where, found) if where else None)
    request = request._replace(features=features_of(found.codec))
    asked = _open_queries(queries, key, request)
    originals = open_inputs(rerank, key, request, is_main=False, ignore=names) if rerank else None
    rescoring = found.rescoring(originals)

    def hits() -> Iterator[tuple[list[Any], list[Any]]]:
        """Arrays of OWN_COLUMNS, and the kept columns."""
        first = 0
        for batch in encoding_of(found.codec).rows_of(asked).dense_batches():
            for span in slices(batch.shape[0], HITS_AT_ONCE // k):
                points = queries_for(found.codec, batch.section(span))
                scores, rows = driver.search(found.streamed, points, k, allowed, probed, rescoring)
                scores = driver.narrowed(scores, result_dtype(points.dtype))
                query, rank = np.nonzero(are_near(scores, threshold, found.codec.metric))
                own = [
                    query + first,
                    rank + 1,
                    scores[query, rank].astype(float),
                    rows[query, rank],
                ]
                first += len(rows)
                yield own, found.table(own[-1], names).columns if names else []

    if output is None:
        _print(hits(), names)
        return
    read = [*asked.paths, *(originals.paths if originals else ())]
    outputs.check(output, "hits", force, read, [queries, *(rerank or ())])
    schema = pa.schema([*OWN_COLUMNS.items(), *fields])
    tables = (pa.table([*own, *others], schema=schema) for own, others in hits())
    with new_file(output) as file:
        count = parquet.write_tables(file, schema, tables, "hits")
    print(f"wrote {count:,} hits to {output}")


def _joined(paths: Sequence[Location], device: str) -> Snapshot:
    """Several folders as one to search, with their rows numbered in turn."""
    found = [store.read(path, device) for path in paths]
    for at, (path, one) in enumerate(zip(paths, found, strict=True)):
        is_same = layout_of(one.codec).is_same(layout_of(found[0].codec))
        if not is_same or one.refine != found[0].refine:
            raise ValueError(
                f"{path} and {paths[0]} were made by different codecs or --refine, so their codes "
                f"cannot be compared; compress one again with --codec {paths[0]}"
            )
        if one.revision in (other.revision for other in found[:at]):
            raise ValueError(f"{path} is given twice, so its rows would be found twice")
    kept.check_alike([(path, one.schema) for path, one in zip(paths, found, strict=True)])
    parts = tuple(part for one in found for part in one.parts)
    return replace(found[0], parts=parts, live=np.concatenate([one.live for one in found]))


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


def _print(results: Iterator[tuple[list[Any], list[Any]]], stored_names: Sequence[str]) -> None:
    for at, ((query, rank, scores, rows), others) in enumerate(results):
        columns = [query.tolist(), rank.tolist(), [f"{s:.6g}" for s in scores], rows.tolist()]
        columns += [column.to_pylist() for column in others]
        lines = aligned([[*OWN_COLUMNS, *stored_names], *zip(*columns, strict=True)])
        for line in lines[bool(at) :]:
            print(line)
