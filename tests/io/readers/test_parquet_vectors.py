"""Columns of vectors, which Polars decodes where that is quicker and safe."""

import multiprocessing
import warnings

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca.io.readers import columnar, parquet_vectors

ROWS = np.random.default_rng(0).standard_normal((3000, 8), np.float32)
LISTS = [pa.list_(pa.float32(), 8), pa.list_(pa.float32()), pa.large_list(pa.float64())]

pytestmark = pytest.mark.filterwarnings("ignore:.*columns left out")


@pytest.fixture(autouse=True)
def by_polars(monkeypatch):
    """The rows that Polars has given, in runs. Small files then take the route of large ones."""
    monkeypatch.setattr(parquet_vectors, "LEAST_BYTES", 1)
    monkeypatch.setattr(parquet_vectors, "LEAST_FOOTERS", 0)
    monkeypatch.setattr(columnar, "DECODED_VALUES", 8 * 500)
    runs, read = [], parquet_vectors.read

    def counted(*given):
        runs.append(0 if (found := read(*given)) is None else len(found))
        return found

    monkeypatch.setattr(parquet_vectors, "read", counted)
    return runs


def saved(path, rows=ROWS, kind=LISTS[0], **options):
    columns = {
        "text": ["a"] * len(rows),
        "^.*$": pa.array(list(rows), kind),
        "more": [b""] * len(rows),
    }
    pq.write_table(pa.table(columns), path, **options)
    return path


def rows_of(path):
    return np.concatenate(list(gpupca.open(path)))


@pytest.mark.parametrize("group_rows", [70, 700, 3000])
@pytest.mark.parametrize("kind", LISTS, ids=str)
def test_both_decoders_give_the_same_batches(tmp_path, by_polars, monkeypatch, kind, group_rows):
    path = saved(tmp_path / "a[1].parquet", kind=kind, row_group_size=group_rows)
    found = list(gpupca.open(path))
    monkeypatch.setattr(parquet_vectors, "MOST_BYTES", 100)
    expected = list(gpupca.open(path))
    assert sum(by_polars) == len(ROWS)
    assert [(b.shape, b.dtype) for b in found] == [(b.shape, b.dtype) for b in expected]
    np.testing.assert_array_equal(np.concatenate(found), ROWS)


def test_a_file_that_polars_wrote(tmp_path, by_polars):
    pl.DataFrame({"embedding": ROWS}).write_parquet(path := tmp_path / "a.parquet")
    np.testing.assert_array_equal(rows_of(path), ROWS)
    assert by_polars == [len(ROWS)]


@pytest.mark.parametrize(
    ("row", "problem"), [(None, "is null"), ([1.0], "has 1 values"), ([None] * 8, "is null")]
)
def test_a_bad_row_is_named(tmp_path, by_polars, row, problem):
    rows = [*ROWS[:2345].tolist(), row, *ROWS[2345:].tolist()]
    with pytest.raises(ValueError, match=f"row 2,345 of .*{problem}"):
        rows_of(saved(tmp_path / "a.parquet", rows, LISTS[1], row_group_size=1000))
    assert sum(by_polars) >= 3000


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_page_that_fails_its_checksum_is_refused(tmp_path, version, use_dictionary):
    options = {"data_page_version": version, "use_dictionary": use_dictionary}
    path = saved(tmp_path / "a.parquet", compression="none", write_page_checksum=True, **options)
    np.testing.assert_array_equal(rows_of(path), ROWS)
    path.write_bytes(path.read_bytes().replace(ROWS[2000, 3].tobytes(), b"\0\0\0\0"))
    with pytest.raises(ValueError, match=r"a\.parquet .*checksum"):
        rows_of(path)


def test_a_damaged_page_is_refused(tmp_path, by_polars):
    path = saved(tmp_path / "a.parquet", use_dictionary=False)
    at, raw = pq.read_metadata(path).row_group(0).column(1).data_page_offset, path.read_bytes()
    path.write_bytes(raw[:at] + b"\xff" * 200 + raw[at + 200 :])
    with pytest.raises(ValueError, match=r"a\.parquet is truncated, damaged"):
        rows_of(path)
    assert by_polars == [0]


def test_a_forked_child_reads_after_its_parent(tmp_path, by_polars):
    path = saved(tmp_path / "a.parquet")
    rows_of(path)
    assert by_polars
    with (
        warnings.catch_warnings(action="ignore"),
        multiprocessing.get_context("fork").Pool(1) as pool,
    ):
        np.testing.assert_array_equal(pool.apply_async(rows_of, [path]).get(60), ROWS)
