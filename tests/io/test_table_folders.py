"""Delta tables, partitions, splits, nested keys, and files that the user describes."""

import base64
import json
import pickle
import struct
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca import PCA, cli
from gpupca.io.readers import npy

deltalake, pl = map(pytest.importorskip, ("deltalake", "polars"))

X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
TABLE = pa.table({"id": np.arange(60), "lang": ["en", "a b/c", None] * 20, "v": X.tolist()})
pytestmark = pytest.mark.filterwarnings("ignore:.*left out")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything(*given, **options):
    data = pickle.loads(pickle.dumps(gpupca.open(*given, **options)))
    return np.concatenate(list(data))


def kept(line):
    """Checking that each id is still beside its row."""
    (pca := PCA(2).fit(X)).save("model")
    assert cli.run(f"transform model {line} -o out.parquet".split()) == 0
    table = pd.read_parquet("out.parquet")
    ids = table.filter(regex="id$").iloc[:, 0].astype(int)
    np.testing.assert_allclose(np.stack(table["embedding"]), pca.transform(X[ids]), atol=1e-5)
    return table.set_index(ids).sort_index()


def test_a_delta_table_is_what_its_log_says():
    deltalake.write_deltalake("lake/t", TABLE[:9], partition_by="lang")
    deltalake.write_deltalake("lake/t", TABLE, mode="overwrite")
    deltalake.DeltaTable("lake/t").delete("id < 10")
    for place in ("lake/t", "lake", "lake/t/*/*.parquet", "lake/t/**"):
        found = kept(f"{place} --keep lang,id")
        assert found["lang"].fillna("").tolist() == [
            v or "" for v in TABLE["lang"].to_pylist()[10:]
        ]
    assert len(everything("lake/t/lang=en")) == 16
    Path("link").symlink_to("lake/t/lang=en")
    assert len(everything("link")) == len(everything("l*e/**/lang=en/*")) == 16
    with pytest.raises(ValueError, match="no current rows of the Delta table"):
        gpupca.open(list(Path("lake/t/lang=en").iterdir()))
    gpupca.open("link").paths[0].unlink()
    with pytest.raises(FileNotFoundError):
        gpupca.open("lake")


def test_deletion_vectors():
    """The table is written as the Delta protocol gives it, since `deltalake` writes none."""
    features = {"delta.enableDeletionVectors": "true"}
    with_null = TABLE.set_column(2, "v", pa.array([None, *X[1:].tolist()]))
    deltalake.write_deltalake("t", with_null, configuration=features)
    log = Path("t/_delta_log/00000000000000000000.json")
    actions, gone = list(map(json.loads, log.read_text().splitlines())), [0, 7, 8]
    # One 64-bit roaring bitmap, of one array container.
    bitmap = struct.pack("<IQIIIHHI3H", 1681511377, 1, 0, 12346, 1, 0, 2, 16, *gone)
    body = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    Path("t/deleted.bin").write_bytes(body)
    [added] = (action["add"] for action in actions if "add" in action)
    added["deletionVector"] = {"storageType": "p", "offset": 1, "sizeInBytes": len(bitmap)}
    added["deletionVector"] |= {
        "pathOrInlineDv": Path("t/deleted.bin").absolute().as_uri(),
        "cardinality": 3,
    }
    log.write_text("\n".join(map(json.dumps, actions)))
    np.testing.assert_array_equal(everything("t"), np.delete(X, gone, axis=0))
    assert len(kept("t --keep id")) == len(everything(f"t/{added['path']}")) == 57


@pytest.mark.parametrize(
    ("kind", "mark"),
    [("Iceberg", "metadata/00001-a.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_other_tables_are_refused_however_they_are_reached(kind, mark):
    for name in (mark, "data/k=1/a.parquet"):
        Path("t", name).parent.mkdir(parents=True)
        pq.write_table(TABLE, Path("t", name))
    Path("link.parquet").symlink_to("t/data/k=1/a.parquet")
    for given in ("t", ".", "t/data", "t/data/k=1/a.parquet", "**/a.parquet", "link.parquet"):
        with pytest.raises(ValueError, match=kind):
            gpupca.open(given)


def test_a_deletion_is_of_its_own_file_and_not_of_its_namesake():
    test_deletion_vectors()
    log = Path("t/_delta_log/00000000000000000000.json")
    [added] = (a["add"] for a in map(json.loads, log.read_text().splitlines()) if "add" in a)
    Path("t/b c").mkdir()
    pq.write_table(TABLE, other := Path("t/b c", added["path"]))
    added |= {
        "path": f"b%20c/{added['path']}",
        "size": other.stat().st_size,
        "deletionVector": None,
    }
    log.with_stem(f"{1:020}").write_text(json.dumps({"add": added}))
    assert len(everything("t")) == 57 + 60


def test_hives_partitions_can_be_kept():
    pq.write_to_dataset(TABLE, "t", ["lang"])
    assert kept("t --keep lang,id")["lang"].fillna("")[:3].tolist() == ["en", "a b/c", ""]
    for row in (3, 9):
        Path(f"arrays/id={row}").mkdir(parents=True)
        np.save(f"arrays/id={row}/a.npy", X[row : row + 1])
    assert len(kept("arrays --keep id")) == 2
    Path("own/id=0").mkdir(parents=True)
    pq.write_table(TABLE, "own/id=0/a.parquet")
    assert kept("own --keep id")["id"].tolist() == list(range(60))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00001", "test-00000-of-00001"], r"'test', 'train'.*'d/\*train\*'"),
        (["train/0", "validation/0"], r"'d/train/\*'"),
        (["train-00000-of-00003", "train-00002-of-00003"], "lacks 1 of 3 .*train-00001-of-00003"),
        (["a-00002-of-00002"], "a-00001-of-00002"),
        (["a-00000-of-00001", "a-00000-of-00002", "a-00001-of-00002"], "mixes shards"),
        (["emb_00", "emb_01", "emb_03"], "lacks 1 of 4 .*emb_02"),
        ([f"shard_{n}_emb" for n in (0, 1, 3)], "lacks 1 of 4 .*shard_2_emb"),
        ([f"{n}/emb" for n in (0, 1, 3)], "lacks 1 of 4 .*2/emb"),
        ([f"a-0{n}-of-03_emb" for n in (0, 1)], "a-02-of-03_emb"),
        ([f"part.{n}" for n in (2, 3, 5)], r"part\.4"),
        ([f"month={n}/a" for n in (1, 2, 4)], None),
        ([f"2024/01/0{n}/a" for n in (1, 2, 4)], None),
        ([f"part-0000{n}-3fa85f64-5717-c000" for n in (0, 1, 3)], "1 of 4 parts.*part-00002"),
        ([f"part-0000{n}-3fa85f64-5717-c000" for n in (1, 2)], "part-00000"),
        ([f"part-0000{n}-3fa85f64-5717-c000" for n in (0, 4, 9)], None),
        ([f"k={n % 2}/part-0000{n}-3fa85f64-5717.c000" for n in range(6)], None),
        ([f"part-0000{n}-3fa85f6{n}-5717-c000" for n in (0, 1, 3)], None),
        ([f"2024-02-{n:02}" for n in (5, 6, 8, 9)], "lacks 1 of 5 dates, such as 2024-02-07"),
        ([f"log_{n}_a" for n in (20240228, 20240301, 20240302, 20240303)], "2024-02-29"),
        ([f"year=2024/month=2/day={n}/a" for n in (5, 6, 8, 9)], "2024-02-07"),
        ([f"trips_2023-{n}" for n in ("10", "11", "12")] + ["trips_2024-02"], "2024-01"),
        ([f"2024-01-{n:02}" for n in (1, 8, 22, 29)], "2024-01-15"),
        ([f"2024-02-{n:02}" for n in (5, 6, 7, 8, 9, 12, 13, 14, 15, 16)], None),
        (
            [f"emb_{n}_{n + 30}" for n in (0, 30, 90, 120)],
            "lacks 1 of 5 shards, such as that at 60",
        ),
        ([f"emb_{n}" for n in (0, 1000, 3000, 4000)], "such as that at 2000"),
        ([f"dose_{n}" for n in (0, 10, 20, 30, 50)], None),
        (["AAPL", "ALL", "MSFT"], None),
        (["x_old/a", "x_old/a (1)"], "is a copy of"),
        (["a", "a (1)"], r"a \(1\).npy is a copy of"),
        (["a", "a - Copy"], "is a copy of"),
        (["a", "backup/a"], "is a copy of"),
        (["emb_2048_0", "emb_2048_1", "rows_20000000", "a_2019-20"], None),
        ([f"emb_{year}_{n:02}" for year in (2021, 2022, 2023) for n in range(1, 11)], None),
        ([f"2024-0{month}_{n:02}" for month in (1, 2) for n in range(1, 25)], None),
        ([f"2024-01-{n:02}" for n in range(2, 30) if n % 7 != 1 and n != 17], None),
        ([f"2023-{n:02}-01" for n in (4, 5, 7, 8)], "dates, such as 2023-06"),
        ([f"k=a/part-0000{n}-3fa85f64-5717.c000" for n in (0, 1, 3, 4)], None),
        (["s_0_0", "s_0_1", "s_1_0", "s_2_0", "s_2_1"], None),
        ([f"lr=0.1_2024-05-01/rank{n}_b{b}" for n in (0, 1, 3) for b in (0, 1)], "rank2_b"),
        ([f"2024/{n}" for n in (0, 1, 3)], "2.npy"),
        ([f"2024-02-0{n}" for n in (1, 2, 5, 6)], None),
        ([f"batch_2024010{n}" for n in (4, 5, 8)], None),
        ([f"2024/1/{n}/a" for n in (1, 2, 4)], None),
        ([f"sub-0{n}/x" for n in (1, 2, 4)], None),
        ([f"rank_{n % 2}/batch_{n}" for n in range(8)], None),
        (["img_emb/0", "text_emb/0"], "mixes the splits"),
        (["emb_0", "emb_2", "emb_4"], "lacks 2 of 5 .*emb_1"),
        ([f"emb_2024_0{n}" for n in (0, 1, 3)], "emb_2024_02"),
        (["Xtrain", "Xtest"], "mixes the splits"),
        (["myTrainData", "myTestData"], "mixes the splits"),
        (["sift_base", "sift_query"], "mixes the splits"),
        (["0", "_old/0"], "_old/0.npy, which its leading _"),
        (["a-00001-of-00002", "a-00002-of-00002", "latest", "train"], None),
        (["2019", "2021", "2022", "at/0", "at/1000", "_k=1/0"], None),
    ],
)
def test_splits_and_gaps(names, message):
    for name in names:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"d/{name}.npy", X)
    for given in ("d", "d/**/*.npy"):
        refused = pytest.raises((ValueError, OSError), match=message) if message else nullcontext()
        with refused as error:
            assert gpupca.open(given).shape[0] == len(names) * len(X)
        if error and error.type is FileNotFoundError:
            assert len(gpupca.open(str(error.value).split("'")[-2]).paths) == len(names)
    np.save(f"d/{names[-1]}.npy", -X)  # and so no copy
    assert len(gpupca.open([f"d/{name}.npy" for name in names]).paths) == len(names)


def test_shards_beside_their_concatenation_are_refused():
    Path("d").mkdir()
    for name, rows in {"0": X[:30], "1": X[30:], "emb_all": X}.items():
        np.save(f"d/{name}.npy", rows)
    with pytest.raises(ValueError, match=r"emb_all\.npy, which may hold the other files' rows"):
        gpupca.open("d")


@pytest.mark.parametrize("given", ["d", "d/*/*.npy"])
def test_sparks_checksums_tell_a_task_without_rows_from_a_lost_part(given):
    Path("d/k=0").mkdir(parents=True)
    names = [f"part-0000{n}-3fa85f64-5717.c000.npy" for n in (0, 1, 3, 4)]
    for name in names:
        np.save(f"d/k=0/{name}", X)
        Path(f"d/k=0/.{name}.crc").touch()
    Path("d/k=0/.part-00002-0000aaaa-5717.c000.npy.crc").touch()  # of an earlier job
    assert len(gpupca.open(given).paths) == 4
    Path("d/k=0", names[-1]).unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks 1 of 4 shards, such as d/k=0/part-00004"):
        gpupca.open(given)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "arrow"])
@pytest.mark.parametrize("encode", [np.ndarray.tolist, lambda x: base64.b64encode(x).decode()])
def test_nested_keys(suffix, encode):
    records = [
        {"meta": {"id": row}, "body": {"data": [{"e": encode(x)}]}} for row, x in enumerate(X)
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    pd.DataFrame(records).to_feather("a.arrow")
    np.testing.assert_array_equal(everything(f"a.{suffix}", "body.data.0.e"), X)
    assert len(kept(f"a.{suffix} --key body.data.0.e --keep meta.id")) == 60
    for key in ("body.data.0.f", "body.data.1.e"):
        with pytest.raises(ValueError, match=r"body\.data"):
            everything(f"a.{suffix}", key)


def test_base64_in_csv_and_of_other_things():
    table = pd.DataFrame({"e": [base64.b64encode(x).decode() for x in X], "n": range(60)})
    table.assign(hash=[x.tobytes().hex() for x in X]).to_csv("a.csv", index=False)
    np.testing.assert_array_equal(everything("a.csv", "e"), X)
    with pytest.raises(ValueError, match="neither numbers nor base64"):
        everything("a.csv", "hash")


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("100,200,300\n1,2,4\n2,1,3\n4,4,1\n", {"header_lines": 0}, [[100, 200, 300], [1, 2, 4]]),
        ("Title\na,b\n1,2\n5,6\n7,9\n", {"header_lines": 3}, [[5, 6], [7, 9]]),
        ("a:b\n1:2\n3:4\n", {"delimiter": ":"}, [[1, 2], [3, 4]]),
        ("a\tb\n1\t2\n3\t4\n", {"delimiter": "tab"}, [[1, 2], [3, 4]]),
        ("a;b\n1,234;2\n3;4\n", {"decimal": ","}, [[1.234, 2], [3, 4]]),
        ("a;b\n1,234;2\n3;4\n", {"decimal": "."}, [[1234, 2], [3, 4]]),
        ("1,5\n2,25\n", {"decimal": ","}, [[1.5], [2.25]]),
        ('a,b\n"2,613.157",−1e−2\n"1,234",4\n', {}, [[2613.157, -0.01], [1234, 4]]),
        ("a;b\n2.613,157;−1,5\n1.234;4\n", {}, [[2613.157, -1.5], [1234, 4]]),
        ("a;b\n2\xa0613,157;1\n1\u202f234\u202f567;4\n", {}, [[2613.157, 1], [1234567, 4]]),
        ("n,a\nx,1\nall,3\n", {}, [[1], [3]]),
        ("# run 3\n# a,b\n1,2\n3,5\n# end of run\n", {}, [[1, 2], [3, 5]]),
    ],
)
def test_text_as_described_or_as_spreadsheets_spell_it(content, options, rows):
    Path("a.dat").write_text(content, "utf-8")
    assert everything("a.dat", format="CSV", **options)[:2].tolist() == rows
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert cli.run(["fit", "a.dat", "--format=csv", *flags, "-o", "model"]) == 0
    np.testing.assert_allclose(
        gpupca.load("model").mean_, everything("a.dat", format="csv", **options).mean(0)
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "100,200,300\n1,2,4\n2,1,3\n4,4,1\n", "header_lines="),
        ("a.csv", "a;b\n1,234;2\n3;4\n", "decimal="),
        ("a.csv", "a:b\n1:2\n", "delimiter="),
        ("a.dat", "1,2\n", "format="),
        (
            "a.txt",
            "".join(f"{row + 9:5} {x[0]:9.3f} {x[1]:9.3f}\n" for row, x in enumerate(X)),
            "'column 1' .* may be an id",
        ),
        ("a.csv", "a,b\n" + "1,x\n" * 300 + "2," + "x" * 9_000_000 + "\n", "line of over 4 MB"),
    ],
    ids=range(6),
)
def test_a_guess_or_a_limit_is_named(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(ValueError, match=message):
        everything(name)


def test_a_format_for_a_folder_and_for_binary_files():
    Path("d").mkdir()
    Path("d/_SUCCESS").touch()
    for name, rows in {"d/part-0": X[:9], "d/part-1": X[9:]}.items():
        Path(name).write_bytes(np.array(rows.shape, "<u4").tobytes() + rows.tobytes())
    np.testing.assert_array_equal(everything("d", format="fbin"), X)
    for options in (
        {"format": "xls"},
        {"delimiter": "ab"},
        {"decimal": ";"},
        {"header_lines": -1},
        {"encoding": "zip"},
    ):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            gpupca.open("d", **options)


def test_numpys_comments_and_a_very_wide_table():
    np.savetxt("a.txt", X, header="run 3\nsettings: a b", footer="end of run")
    np.savetxt("b.txt", X, footer="end of run")
    np.savetxt(
        "wide.csv",
        wide := np.resize(X, (3, 5001)),
        delimiter=",",
        header=",".join(f"x{j}" for j in [0, *range(5000)]),
    )
    for name, rows in {"a.txt": X, "b.txt": X, "wide.csv": wide}.items():
        np.testing.assert_array_equal(everything(name), rows)


def test_absurd_sizes_and_short_memory_are_called_so(monkeypatch):
    empty = dict.fromkeys(("row", "col", "data"), np.zeros(1, np.int64))
    np.savez("a.npz", format=b"coo", shape=[2**40, 3], **empty)
    with pytest.raises(ValueError, match="the limit is 16,777,216 rows"):
        gpupca.open("a.npz")
    np.save("a.npy", X)
    monkeypatch.setattr(npy, "mapped", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(MemoryError, match=r"reading a\.npy ran out of memory"):
        everything("a.npy")


def test_polars_categories_beside_the_vectors():
    kinds = pl.Series(["a", None] * 30, dtype=pl.Categorical)
    pl.DataFrame({"id": range(60), "kind": kinds, "v": X}).write_ipc("a.arrow")
    np.testing.assert_array_equal(everything("a.arrow"), X)


def test_a_delta_table_is_known_under_any_name_or_ending():
    for rows in (TABLE, TABLE[:20]):
        deltalake.write_deltalake("env=prod", rows, mode="overwrite")
    assert len(everything("env=prod", format="pq")) == 20
    assert len(everything(Path("env=prod").absolute().as_uri())) == 20
