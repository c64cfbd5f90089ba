"""From Parquet shards with ids to hits."""

import datetime
import json
import runpy
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import gpupca
from gpupca import cli
from tests.cli.test_cli import snapshot
from tests.compression.test_codec import exact_scores, ranked, unit
from tests.support import ROOT
from tests.support.reference import correlated

pytestmark = pytest.mark.filterwarnings("default::UserWarning")

N = 900
SIDE = pa.table(
    {
        "id": pa.array(np.arange(N, dtype=np.uint64)[::-1] + 2**63),
        "text": [None if row == 5 else f"[red]row\x1b[2J\n{row} ü" for row in range(N)],
        "day": [datetime.date(2024, 1, 1 + row % 28) for row in range(N)],
        "tags": [[row, 1] * (row % 3) for row in range(N)],
        "kind": pa.array([f"kind {row // 250}" for row in range(N)]).dictionary_encode(),
    }
)
KEEP = "--keep id,text,day,tags,kind"


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    """Its first 600 rows are in corpus/, the others in new/, and 20 queries in q.npy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpupca.io.readers.columnar.DECODED_VALUES", 24 * 70)
    monkeypatch.setattr("gpupca.io.readers.columnar.KEPT_ROWS", 111)
    for module in ("files", "part", "snapshot"):
        monkeypatch.setattr(f"gpupca.compression.index.{module}.GROUP_ROWS", 130)
    monkeypatch.setattr("gpupca.io.writers.parquet.GROUP_ROWS", 50)
    monkeypatch.setattr("gpupca.cli.search.HITS_AT_ONCE", 40)
    X = correlated(rng, N, 24, np.float32, offset=1)
    table = SIDE.append_column("vector", pa.array(list(X)))
    for name, rows in {
        "corpus/1": np.s_[:400],
        "corpus/2": np.s_[400:600],
        "new/1": np.s_[600:],
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        pq.write_table(table[rows], f"{name}.parquet", 90)
    np.save("q.npy", X[::45] + 0.1)
    return X


def assert_holds(path, expected):
    found = pq.read_table(path, columns=expected.column_names)
    assert found.to_pylist() == expected.to_pylist()
    assert found.schema.types == pq.read_table("new", columns=expected.column_names).schema.types


def vectors(path):
    return np.concatenate(list(gpupca.open(path, "embedding")))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_transform_to_parquet(X, run, dtype):
    run("fit corpus --key vector -k 4 -o model")
    run(f"transform model corpus new {KEEP} --dtype {dtype} -o out.parquet")
    assert_holds("out.parquet", SIDE)
    assert pq.read_schema("out.parquet").field("embedding").type == pa.list_(
        pa.from_numpy_dtype(dtype), 4
    )
    scores = vectors("out.parquet")
    np.testing.assert_allclose(scores, gpupca.load("model").transform(X), 1e-3, 1e-5)
    if dtype == "float32":
        by_polars = pytest.importorskip("polars").read_parquet("out.parquet")
        np.testing.assert_array_equal(by_polars["embedding"].to_numpy(), scores)
        by_duckdb = pytest.importorskip("duckdb").sql("select id, embedding from 'out.parquet'")
        assert by_duckdb.fetchall() == list(
            zip(SIDE["id"].to_pylist(), scores.tolist(), strict=True)
        )


def test_kept_numbers_are_not_features_and_csv_stays_text(X, run):
    lines = [f"{row:03},{a},{b}" for row, (a, b) in enumerate(X[:50, :2])]
    Path("rows.csv").write_text("\n".join(["Id,a,b", *lines, ",,"]))
    run("compress rows.csv --keep id --bytes 2 --metric l2 -o small")
    run("decompress small -o out.parquet")
    assert pq.read_table("out.parquet")["Id"].to_pylist() == [f"{row:03}" for row in range(50)]
    np.testing.assert_allclose(vectors("out.parquet"), X[:50, :2], atol=0.2)


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_two_weeks_then_search(backend, X, run, metric):
    run(f"compress corpus --bytes 16 --metric {metric} {KEEP} -o week1")
    before = snapshot()
    run(f"compress new --codec week1 {KEEP} -o week2")
    assert before.items() <= snapshot().items()
    codec, queries = gpupca.load("week2").codec, np.load("q.npy")
    codes = codec.encode(X)
    for extra, originals in [("", None), ("--rerank corpus/1.parquet corpus/2.parquet new", X)]:
        assert "140 hits" in run(f"search week1 week2 --queries q.npy {extra} -k 7 -o hits.parquet")
        hits, (scores, rows) = (
            pq.read_table("hits.parquet"),
            codec.search(queries, codes, 7, rerank=originals),
        )
        assert hits.column_names == ["query", "rank", "score", "row", *SIDE.column_names]
        assert hits["query"].to_pylist() == np.arange(20).repeat(7).tolist()
        assert hits["rank"].to_pylist() == [*range(1, 8)] * 20
        assert hits["row"].to_pylist() == rows.ravel().tolist()
        np.testing.assert_allclose(hits["score"], scores.ravel(), 1e-5)
        assert_holds("hits.parquet", SIDE.take(rows.ravel()))
    np.testing.assert_array_equal(rows, ranked(exact_scores(queries, X, metric), metric)[:, :7])
    run("decompress week2 --keep text,id -o back.parquet")
    assert_holds("back.parquet", SIDE[600:].select(["text", "id"]))
    np.testing.assert_allclose(vectors("back.parquet"), codec.decode(codes[600:]), atol=1e-5)


def test_hits_on_the_terminal_are_plain_text(X, run):
    run(f"compress corpus --bytes 24 {KEEP} -o week1")
    np.save("one.npy", X[77])
    header, first, _ = run("search week1 --queries one.npy -k 2 --keep text").splitlines()
    assert header.split() == ["query", "rank", "score", "row", "text"]
    assert first.endswith("[red]row?[2J 77 ü")
    assert len(run("search week1 --queries q.npy").splitlines()) == 201


def test_a_folder_from_the_first_release(X, run):
    old, rows = ROOT / "tests/fixtures/v1/ip", ROOT / "tests/fixtures/v1/rows.npz"
    run(f"compress {rows} --key rows --codec {old} -o again")
    [codes] = map(safetensors.numpy.load_file, Path("again").glob("*.codes.*"))
    np.testing.assert_array_equal(codes["codes"], np.load(old / "codes.npy"))
    lines = run(f"search {old} again --queries {rows} --key other -k 2").splitlines()
    assert int(lines[2].split()[3]) == int(lines[1].split()[3]) + 40
    assert "(format 1)" in run(f"info {old}")


def test_info_on_a_codec_and_a_folder(X, run):
    run("compress corpus --bytes 16 --metric ip --key vector --keep id -o week1")
    text = run("info week1")
    for fact in ("24 values in 16 bytes, for ip (format 2)", "600 rows", "6 times", "id (uint64)"):
        assert fact in text
    gpupca.load("week1").codec.save("codec")
    assert "rows in" not in run("info codec")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("search week1 other --queries q.npy", "different codecs"),
        ("search week1 bare --queries q.npy", "has id as uint64, but bare has none"),
        ("search week1 ./week1 --queries q.npy", "given twice"),
        ("search bare --queries q.npy --keep id", "holds no columns"),
        ("search week1 --queries q.npy --keep nope", "no single column named 'nope'"),
        ("search week1 --queries q.npy --rerank new --key vector", "300 rows, but there are 600"),
        ("search week1 --queries q.npy -o hits.csv", "should end in .parquet"),
        (
            "search week1 --queries q.npy -o week1/0123456789abcdef.columns.parquet",
            "part of an index",
        ),
        ("compress new --codec week1 -o week1 --key vector", "would replace the input"),
        ("compress new --codec week1 --bytes 96 -o out", "fixes the codes at 8 bytes"),
        ("compress new --key vector --bytes 8 -o out.parquet", "writes a folder"),
        ("compress q.npy --keep id --bytes 8 -o out", "no named columns"),
        ("compress new --keep vector --key vector --bytes 8 -o out", "both kept and a feature"),
        ("compress new odd.parquet --keep id --key vector --bytes 8 -o out", "id as string"),
        ("decompress week1 --keep id -o out.npy", "no place for kept columns"),
        ("evaluate new --key vector --recall 95", "--recall takes a share"),
        ("evaluate new --key vector --dims 25", "from 1 to the 24 columns"),
    ],
)
def test_refusals_change_nothing(X, run, line, message):
    run("compress corpus --bytes 8 --key vector --keep id -o week1")
    run("compress new --bytes 8 --key vector --keep id -o other")
    run("compress new --codec week1 --key vector -o bare")
    pq.write_table(pa.table({"id": ["a"], "vector": [X[0]]}), "odd.parquet")
    before = snapshot()
    assert message in run(line, status=1)
    assert snapshot() == before


def test_evaluate_finds_the_fewest_bytes(X, run):
    report = json.loads(run("evaluate corpus --key vector --recall 90% --json"))
    recalls = {result["bytes_per_vector"]: result["recall"] for result in report["results"]}
    assert recalls[report["fewest_bytes"] - 1] < 0.9 <= recalls[report["fewest_bytes"]]
    assert len(recalls) < 12
    assert "no size reaches" in run("evaluate corpus --key vector --recall 1")


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
def test_evaluate_dims_with_real_queries_is_the_documented_recipe(X, run, metric):
    line = f"evaluate corpus --key vector --queries q.npy --dims 12,24 --metric {metric} --json"
    report = json.loads(run(line))
    assert (report["queries"], report["searched_rows"], report["results"]) == (20, 600, [])
    fitting = {"cosine": "--normalize --no-center", "ip": "--no-center", "l2": ""}[metric]
    run(f"fit corpus --key vector -k 12 {fitting} -o model")
    pca, queries = gpupca.load("model"), np.load("q.npy")
    found = ranked(exact_scores(pca.transform(queries), pca.transform(X[:600]), metric), metric)
    truth = ranked(exact_scores(queries, X[:600], metric), metric)
    expected = (found[:, :10, None] == truth[:, None, :10]).sum() / 200
    assert [result["recall"] for result in report["dims"]] == [pytest.approx(expected), 1]


def test_fit_normalize(X, run):
    run("fit corpus --key vector --normalize -o model")
    np.testing.assert_allclose(gpupca.load("model").mean_, unit(X[:600]).mean(axis=0), atol=1e-6)
    run("compress corpus --key vector --model model --bytes 8 -o small")


@pytest.mark.slow
def test_example(capsys):
    runpy.run_path(ROOT / "examples/parquet_to_hits.py")
    assert float(capsys.readouterr().out.split()[-1]) >= 0.9


def test_commands_read_a_codecs_own_columns_and_say_so(rng, run, tmp_path, monkeypatch, capsys):
    """Unasked, `label` would be left out, and `price` refused as what may be an id."""
    monkeypatch.chdir(tmp_path)
    table = np.c_[rng.normal(size=(60, 4)), rng.integers(3, size=60), rng.permutation(60) * 977 + 5]
    np.savetxt("x.csv", table, "%.6g", ",", header="a,b,c,d,label,price", comments="")
    run("compress x.csv --key a,b,c,label,price --bytes 4 -o codes")
    for line in (
        "add codes x.csv",
        "search codes --queries x.csv",
        "compress x.csv --codec codes -o c",
    ):
        assert cli.run(line.split()) == 0
        assert "reading 5 columns, 'a', 'b', 'c', 'label', 'price'" in capsys.readouterr().err
