"""Which columns of a table are fitted, and the forms of vector that Arrow has."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import gpupca
from tests.io.readers.test_readers import read
from tests.support.files import write

pytestmark = pytest.mark.filterwarnings("ignore:.*columns left out")
NAMED_AS_IDS = [(name, 0) for name in ("patient_no", "InvoiceNo", "customer_key", "subject", "MRN")]
SPARK = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


@pytest.fixture
def X(rng):
    return rng.standard_normal((30, 4))


@pytest.fixture(params=[".parquet", ".feather"])
def save(request, tmp_path):
    def save(**columns):
        path, table = tmp_path / f"a{request.param}", pa.table(columns)
        (pq.write_table if request.param == ".parquet" else pa.feather.write_feather)(table, path)
        return path

    return save


@pytest.mark.parametrize("kind", [pa.list_view, pa.large_list_view])
def test_list_views(tmp_path, X, kind):
    column = pa.array(X.tolist(), kind(pa.float64())).take(np.arange(30)[::-1])
    pa.feather.write_feather(pa.table({"page": range(30), "v": column}), tmp_path / "a.feather")
    np.testing.assert_array_equal(read(tmp_path / "a.feather"), X[::-1])


def as_spark(row, is_sparse):
    places = np.flatnonzero(row)
    sparse = {"type": 0, "size": len(row), "indices": places, "values": row[places]}
    return sparse if is_sparse else {"type": 1, "values": row}


@pytest.mark.parametrize("sparse_every", [1, 3, 99])
def test_spark_vectors(save, X, sparse_every, monkeypatch):
    monkeypatch.setattr("gpupca.io.readers.columnar.DECODED_VALUES", 28)
    X[X < 0], X[2] = 0, 0
    cells = [as_spark(row, (at + 1) % sparse_every == 0) for at, row in enumerate(X)]
    np.testing.assert_array_equal(read(save(label=range(30), features=pa.array(cells, SPARK))), X)
    cells[17] = None
    with pytest.raises(ValueError, match=r"row 17 of .*, column 'features', is null"):
        read(save(features=pa.array(cells, SPARK)))
    cells[17] = {"type": 0, "size": 4, "indices": [4], "values": [1.0]}
    with pytest.raises(ValueError, match="an index beyond its size"):
        read(save(features=pa.array(cells, SPARK)))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("v", lambda X: pa.array(X[:, None].tolist())),
        ("v", lambda X: pa.array([{"values": row} for row in X.tolist()])),
        ("v", lambda X: pa.array([dict(zip("abcd", row, strict=True)) for row in X])),
        ("v", lambda X: pa.array([[(0, x)] for x in X[:, 0]], pa.map_(pa.int32(), pa.float64()))),
        ("v", lambda X: pa.array([repr(tuple(row)) for row in X.tolist()])),
        ("text_embedding", lambda X: pa.array([row.tobytes() for row in X])),
        ("Vector", lambda X: pa.array(X.astype(str).tolist())),
    ],
)
def test_side_columns_never_stand_in_for_unread_vectors(save, X, name, form):
    path = save(page=X[:, 0], **{name: form(X)})
    with pytest.raises(ValueError, match=f"column '{name}' of .* seems to hold vectors"):
        gpupca.open(path)
    with pytest.raises(ValueError, match=f"column '{name}' of .*(seems to hold|not numbers)"):
        gpupca.open(path, name)
    np.testing.assert_array_equal(read(path, "page"), X[:, :1])


def test_which_of_a_read_and_an_unread_column_is_the_vector(save, X):
    nested = X[:, None].tolist()
    np.testing.assert_array_equal(read(save(embedding=X.tolist(), boxes=nested)), X)
    with pytest.raises(ValueError, match=r"column 'embedding' of .* seems to hold vectors"):
        gpupca.open(save(input_ids=[[1, 2]] * 30, embedding=nested))


def test_a_key_of_another_type_is_named(save, X):
    path = save(x=X[:, 0], day=[datetime.date(2024, 1, 2)] * 30, v=X.tolist())
    with pytest.raises(ValueError, match=r"column 'day' of .* holds date32\[day\], not numbers"):
        gpupca.open(path, "x,day")
    with pytest.raises(ValueError, match=r"'v' of .* holds vectors, so must be the only key"):
        gpupca.open(path, "x,v")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
@pytest.mark.parametrize(
    ("name", "values", "outcome"),
    [
        ("doc_id", np.ones(30), "left out"),
        ("day", np.full(30, 45356), "left out"),
        ("docId", np.ones(30), "left out"),
        ("n", np.arange(30), "left out"),
        ("n", np.full(30, np.nan), "left out"),
        ("n", np.arange(30) + 500, "refused"),
        ("n", np.arange(30) // 4, "refused"),
        ("n", np.arange(30) * 7919 % 1000 * 1.0, "refused"),
        ("n", np.arange(30) * 7 % 30, "refused"),
        ("n", np.arange(30) // 4 + 101, "refused"),
        ("SalePrice", np.arange(30) * 7919 % 1000 * 1000, "used"),
        ("sales to date", np.arange(30) / 7, "used"),
        ("created_at", np.arange(30) % 7 + 1_700_000_000, "left out"),
        ("amount_paid", np.arange(30) % 7, "used"),
        ("thyroid", np.arange(30) % 7, "used"),
        ("lipid", np.arange(30) % 7, "used"),
        ("Id", np.arange(30) / 7, "used"),
        ("reaction_time", np.arange(30) / 7, "used"),
        ("atomic_number", np.arange(30) % 7, "used"),
        ("smoking_no", np.arange(30) % 7, "used"),
        ("heat_index", np.arange(30) % 7, "used"),
    ],
)
def test_an_id_is_no_feature(tmp_path, X, suffix, name, values, outcome):
    path = tmp_path / f"a{suffix}"
    frame = pd.DataFrame(X, columns=[*"abcd"]).assign(rating=np.arange(30) % 5, **{name: values})
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix[1:]}")(path, index=False)
    if outcome == "refused":
        with pytest.raises(ValueError, match=r"column 'n' of .* may be an id .*'\*,-name'"):
            gpupca.open(path)
        assert gpupca.open(path, "*").shape[1] == 6
    else:
        np.testing.assert_allclose(read(path), frame.iloc[:, : 5 + (outcome == "used")], atol=1e-9)
    np.testing.assert_allclose(read(path, f"*,-{name}"), frame.iloc[:, :5], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "step"), [("SEQN", 9001), ("USERID", 5), ("patientid", 0), ("id_x", 0), *NAMED_AS_IDS]
)
def test_an_id_beside_whole_numbers_is_refused(tmp_path, rng, name, step):
    frame = pd.DataFrame(rng.integers(1, 6, (200, 5))).add_prefix("answer")
    frame.assign(**{name: rng.permutation(200) * step}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match=f"column '{name}' of .* may be an id"):
        gpupca.open(tmp_path / "a.csv")


def test_the_row_numbers_that_r_read_back_are_refused_but_a_coordinate_is_not(tmp_path, rng, X):
    frame = pd.DataFrame(np.c_[rng.permutation(150)[:30], X], columns=[*"Xabcd"])
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    with pytest.raises(ValueError, match=r"column 'X' of .* may be an id"):
        gpupca.open(path)
    frame.rename(columns={"a": "Y"}).to_csv(path, index=False)
    assert gpupca.open(path).shape[1] == 5


@pytest.mark.parametrize(("name", "start"), [("ts", 1.7e9), ("epoch_ms", 1.7e12)])
def test_a_unix_time_is_refused(save, X, name, start):
    with pytest.raises(ValueError, match=f"column '{name}' of .* may be an id"):
        gpupca.open(save(a=X[:, 0], b=X[:, 1], **{name: start + 1e4 * X[:, 2]}))


def test_a_short_list_does_not_displace_the_features(save, X):
    columns = {"id": range(30), "a": X[:, 0], "b": X[:, 1]}
    with pytest.raises(ValueError, match="hardly its vectors"):
        gpupca.open(save(**columns, box=X.tolist()))
    np.testing.assert_array_equal(read(save(**columns, box=X.tolist()), "box"), X)
    np.testing.assert_array_equal(read(save(**columns, embedding=X.tolist())), X)


def test_numbers_with_their_errors_are_not_dropped_as_text(save, X):
    with pytest.raises(ValueError, match="not a plain number"):
        read(save(a=X[:, 0], b=[f"{value:.2f} ± 0.1" for value in X[:, 1]]))


def test_among_many_counts_only_a_true_id_is_left_out(tmp_path, rng):
    counts = rng.integers(0, 1000, (8, 500))
    counts[:, 3].sort()  # as some of so many columns are by chance
    counts[:, 7] = np.arange(8)
    pd.DataFrame(counts).add_prefix("gene").to_csv(tmp_path / "a.csv", index=False)
    np.testing.assert_array_equal(read(tmp_path / "a.csv"), np.delete(counts, 7, 1))


@pytest.mark.parametrize(("early", "message"), [(None, "row 0 of"), ("<LOD", "row 299 of")])
def test_numbers_that_start_late_are_not_dropped(save, rng, early, message):
    with pytest.raises(ValueError, match=f"{message} .*column 'b'"):
        read(save(a=rng.random(300), b=[early] * 299 + ["0.5" if early else 0.5]))


def test_a_partition_that_its_files_hold_is_no_feature(tmp_path, X):
    (tmp_path / "a=1" / "k=5").mkdir(parents=True)
    pq.write_table(pa.table({"a": X[:, 0], "k": [5] * 30}), tmp_path / "a=1/k=5/0.parquet")
    np.testing.assert_array_equal(read(tmp_path), X[:, :1])


def test_a_stream_cut_between_batches(tmp_path, X):
    table = pa.table({"v": X.tolist()})
    with (tmp_path / "a.arrow").open("wb") as file, pa.ipc.new_stream(file, table.schema) as out:
        out.write_table(table[:10])
        end = file.tell()
        out.write_table(table[10:])
    (tmp_path / "a.arrow").write_bytes((tmp_path / "a.arrow").read_bytes()[:end])
    with pytest.raises(ValueError, match="no end mark"):
        gpupca.open(tmp_path / "a.arrow")
    write(tmp_path / "a.arrow", X).write_bytes(2 * (tmp_path / "a.arrow").read_bytes())
    with pytest.raises(ValueError, match="more after its stream's end"):
        gpupca.open(tmp_path / "a.arrow")


def test_a_stream_cut_after_a_zero(tmp_path):
    test_a_stream_cut_between_batches(tmp_path, np.zeros((30, 4)))
