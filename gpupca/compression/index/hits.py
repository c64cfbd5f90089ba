"""A search of stored codes, streamed from their files, as a table of hits with kept columns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.base.extras import pa
from gpupca.base.ranges import slices
from gpupca.compression.index.stored import StoredIndex
from gpupca.inputs import as_rows
from gpupca.io import kept
from gpupca.io.atomic import new_file
from gpupca.io.writers import parquet

OWN_COLUMNS = ("query", "rank", "score", "row")
HITS_AT_ONCE = 1 << 18


class HitTable(NamedTuple):
    own: tuple[HostArray, ...]  # as OWN_COLUMNS
    others: list[Any]  # Arrow columns


def search(
    found: StoredIndex, queries: Any, k: int, allowed: HostArray, originals: Any
) -> Iterator[HitTable]:
    first, stores = 0, found.catalogue.stores
    options = {"rerank": originals, "allowed": None if allowed.all() else allowed}
    for batch in as_rows(queries).dense_batches():
        for span in slices(batch.shape[0], HITS_AT_ONCE // k):
            scores, rows = found.codec.search(batch.section(span), found.codes, k, **options)
            query, rank = np.indices(rows.shape).reshape(2, -1)
            own = query + first, rank + 1, scores.ravel().astype(np.float64), rows.ravel()
            first += len(rows)
            yield HitTable(own, kept.of_rows(stores, rows.ravel()).columns if stores else [])


def write(path: Path, hits: Iterator[HitTable], kept_schema: Any) -> int:
    types = pa.int64(), pa.int64(), pa.float64(), pa.int64()
    schema = pa.schema([*zip(OWN_COLUMNS, types, strict=True), *(kept_schema or ())])
    tables = (pa.Table.from_arrays([*own, *others], schema=schema) for own, others in hits)
    with new_file(path) as file:
        return parquet.write_tables(file, schema, tables, "hits")
