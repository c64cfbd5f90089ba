"""search: the nearest compressed rows to some queries."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gpupca.base.extras import require
from gpupca.base.ranges import slices
from gpupca.cli import outputs
from gpupca.cli.common import Device, Keep, Key, names_of, open_folder, open_inputs, printable
from gpupca.compression.codec import layout_of
from gpupca.compression.folder import Folder
from gpupca.inputs import dense_batches
from gpupca.io import kept
from gpupca.io.atomic import new_file
from gpupca.io.files import Files
from gpupca.io.readers.choice import Request
from gpupca.io.writers import PARQUET_ENDINGS, parquet

OWN_COLUMNS = ("query", "rank", "score", "row")
HITS_AT_ONCE = 1 << 18
MOST_CHARACTERS = 60  # of a cell on the terminal


def search(
    folders: Annotated[
        list[Path], typer.Argument(metavar="FOLDER...", help="What `gpupca compress` wrote.")
    ],
    queries: Annotated[str, typer.Option(help="A file, folder or glob of query vectors.")],
    k: Annotated[int, typer.Option("-k", min=1, max=100_000, help="Hits for each query.")] = 10,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A Parquet file; else they are printed.")
    ] = None,
    rerank: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT...", help="The original vectors, in the folders' order."),
    ] = None,
    keep: Keep = None,
    key: Key = None,
    device: Device = "auto",
) -> None:
    """Find the nearest compressed rows to each query."""
    if output and output.suffix.lower() not in PARQUET_ENDINGS:
        raise ValueError(f"hits are written as Parquet, so {output} should end in .parquet")
    codec, codes, stores = _open_all(list(map(Folder, folders)), names_of(keep), device)
    asked = _open_queries(queries, key)
    stored_names = stores[0].schema.names if stores else ()
    originals = open_inputs(rerank, key, Request(ignore=stored_names)) if rerank else None
    if output:
        own = [file for path in folders for file in Folder(path).files()]
        read = [*own, *asked.paths, *(originals.paths if originals else ())]
        outputs.check_rows(output, [queries, *(rerank or ())], read)
        outputs.check_hits(output, OWN_COLUMNS)

    def hits() -> Any:
        first = 0
        for batch in dense_batches(asked):
            for span in slices(batch.shape[0], HITS_AT_ONCE // k):
                scores, rows = codec.search(batch.section(span), codes, k, rerank=originals)
                query, rank = np.indices(rows.shape).reshape(2, -1)
                found = query + first, rank + 1, scores.ravel().astype(np.float64), rows.ravel()
                first += len(rows)
                yield found, kept.of_rows(stores, rows.ravel()) if stores else None

    if output is None:
        _print(hits(), stored_names)
        return
    pa = require("pyarrow", "formats")
    types = pa.int64(), pa.int64(), pa.float64(), pa.int64()
    schema = pa.schema(
        [*zip(OWN_COLUMNS, types, strict=True), *(stores[0].schema if stores else ())]
    )
    tables = (
        pa.Table.from_arrays([*own, *(others.columns if stores else ())], schema=schema)
        for own, others in hits()
    )
    with new_file(output) as file:
        count = parquet.write_tables(file, schema, tables)
    print(f"wrote {count:,} hits to {output}")


def _open_all(
    folders: list[Folder], names: list[str] | None, device: str
) -> tuple[Any, Files, list[kept.Stored]]:
    """The one codec, all the codes, and each folder's kept columns if they have any."""
    opened = [open_folder(folder, names, device) for folder in folders]
    for at, (folder, (codec, *_)) in enumerate(zip(folders, opened, strict=True)):
        if not layout_of(codec).is_same(layout_of(opened[0][0])):
            raise ValueError(
                f"{folder.path} and {folders[0].path} were made by different codecs, so their "
                f"codes cannot be compared; compress one again with --codec {folders[0].path}"
            )
        if any(folder.path.samefile(other.path) for other in folders[:at]):
            raise ValueError(f"{folder.path} is given twice, so its rows would be found twice")
    columns = [(f.path, store) for f, (*_, store) in zip(folders, opened, strict=True)]
    kept.check_alike([(path, store and store.schema) for path, store in columns])
    stores = [store for _, store in columns if store]
    if stores:
        kept.check_names(stores[0].schema, OWN_COLUMNS)
    return opened[0][0], Files([folder.codes for folder in folders], None), stores


def _open_queries(path: str, key: str | None) -> Any:
    """One vector saved alone is one query."""
    if Path(path).suffix.lower() == ".npy" and Path(path).is_file():
        with suppress(ValueError, EOFError):  # opening it says what is wrong
            if (vector := np.load(path, mmap_mode="r")).ndim == 1:
                return _OneQuery(Path(path), vector)
    return open_inputs([path], key)


class _OneQuery(list[Any]):
    def __init__(self, path: Path, vector: Any) -> None:
        super().__init__([np.asarray(vector)[None]])
        self.paths = (path,)


def _print(hits: Any, stored_names: Any) -> None:
    for at, ((query, rank, scores, rows), others) in enumerate(hits):
        columns = [query.tolist(), rank.tolist(), [f"{s:.6g}" for s in scores], rows.tolist()]
        columns += [column.to_pylist() for column in others.columns] if stored_names else []
        table = [[*OWN_COLUMNS, *stored_names], *zip(*columns, strict=True)]
        cells = [[_cell(value) for value in line] for line in table]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for line in cells[bool(at) :]:
            print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: object) -> str:
    text = printable("" if value is None else str(value)[: 10 * MOST_CHARACTERS])
    return text if len(text) <= MOST_CHARACTERS else f"{text[: MOST_CHARACTERS - 1]}…"
