"""Outputs that would lose data, and bad rows that would lose a fit."""

import json
import os
import signal
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import gpupca
from gpupca import PCA, cli
from gpupca.io.files import Files
from tests.cli.test_cli import in_a_process, snapshot
from tests.support.files import write
from tests.support.reference import assert_same_fit, correlated

pytestmark = pytest.mark.filterwarnings("default::UserWarning")


@pytest.fixture
def X(rng, tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    X = correlated(rng, 300, 8)
    Path("data").mkdir()
    for name in ("data/1.npy", "a.npy", "a.safetensors", "a.parquet", "a.csv.gz"):
        write(Path(name), X)
    run("fit data -o model")
    run("compress data --bytes 4 -o codes")
    return X


def notes(capsys, line):
    assert cli.run(line.split()) == 0
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"fit -o a{e} data", "other than a model") for e in (".npy", ".safetensors", ".csv.gz")),
        ("fit data -o codes/gpupca-index.safetensors", "part of an index"),
        ("merge model -o a.npy", "other than a model"),
        ("decompress codes -o model", "other than rows"),
        ("search codes --queries a.npy -o a.parquet", "other than hits"),
        ("transform model data -o data/out.npy", "read as a part of data"),
        ("transform model data -o codes/../data/out.parquet", "read as a part of data"),
        ("transform model d*/*.npy -o data/out.npy", "read as a part of d*/*.npy"),
        ("search codes --queries a.npy --rerank data -o data/hits.parquet", "read as a part of"),
        ("fit data -o data/model.npz", "read as a part of data"),
        ("fit a.npy -o own/notes.md", "other than a model"),
        ("transform model a.npy -o codes/gpupca-index.safetensors --force", "part of an index"),
        ("compress a.npy --bytes 2 -o own", "other than codes"),
        ("transform model data -o linked/out.npy", "read as a part of data"),
        ("fit data -o data", "not a plain file"),
        ("evaluate data --plot nowhere/a.png", "no folder"),
    ],
)
def test_refused_before_any_work(X, run, monkeypatch, line, message):
    for name in ("own", "linked"):
        Path(name).mkdir()
    Path("data/more").symlink_to("../linked")
    write(Path("own/codes.npy"), X)
    Path("own/notes.md").write_text("Mine.")
    before = snapshot()
    monkeypatch.setattr(Files, "batches", None)
    assert message in run(line, status=1)
    assert snapshot() == before


@pytest.mark.parametrize(
    "line", ["fit data", "compress data", "transform model data", "merge model"]
)
def test_an_unwritable_output_is_found_first(X, run, monkeypatch, line):
    def refuse(path):  # as for a user other than root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Files, "batches", None)
    monkeypatch.setattr(Path, "touch", refuse)
    assert "cannot write out: Permission denied" in run(f"{line} -o out", status=1)
    Path("out").write_bytes(b"")
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)
    assert "cannot write out: it is read-only" in run(f"{line} -o out", status=1)


def test_outputs_replace_their_own_kind_and_are_no_shards(X, run):
    for _ in range(2):
        assert "of 300 × 8" in run("fit data -o data/model.safetensors")
        assert "wrote 300 codes" in run("compress data --bytes 4 -o data/codes --force")
        run("transform model data/*.npy -o data/out.parquet")
        Path("data/out.parquet").unlink()
        run("search codes --queries a.npy -o hits.parquet")


def test_a_model_and_rows_in_each_others_place(X, run, capsys):
    assert "out.npy will hold a model" in notes(capsys, "fit a.npy -o out.npy")
    assert "will hold" not in notes(capsys, "fit a.npy -o out.safetensors")
    run("transform out.npy a.npy -o scores.npy")
    assert "a.npy is data, but a model" in run("transform a.npy model -o scores.npy", 1)


def test_a_replaced_output_keeps_its_permissions(X, run):
    modes = {"model": 0o600, "codes": 0o750, "codes/gpupca-index.safetensors": 0o640}
    for name, mode in modes.items():
        os.chmod(name, mode)
    run("fit data -o model")
    run("compress data --bytes 2 -o codes --force")
    assert {name: stat.S_IMODE(os.stat(name).st_mode) for name in modes} == modes


@pytest.mark.slow
@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_hangup_leaves_nothing_unless_it_is_ignored(X, under_nohup):
    before = snapshot()
    hang_up = f"import os; os.fsync = lambda _: os.kill(os.getpid(), {int(signal.SIGHUP)})"
    start = signal.SIG_IGN if under_nohup else signal.SIG_DFL
    result = in_a_process(
        "transform model data -o out",
        hang_up,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, start),
    )
    left = set(snapshot()) - set(before)
    assert (result.returncode, left) == ((0, {Path("out")}) if under_nohup else (129, set()))


def test_each_command_says_what_it_read(X, capsys):
    pd.DataFrame(X, columns=[*"abcdefgh"]).to_csv("b.csv", index=False)
    write(Path("a.h5"), X)
    for line, said in {
        "fit a.parquet -o out": "a.parquet: reading column 'embedding'",
        "transform model a.safetensors -o b.npy": "reading tensor 'embedding'",
        "compress a.h5 --bytes 2 -o more": "reading data set 'group/embedding'",
        "evaluate b.csv --bytes 2": "reading 8 columns, 'a', 'b', 'c', 'd', 'e', 'f' and 2 more",
        "search codes --queries a.parquet": "a.parquet: reading column 'embedding'",
    }.items():
        assert said in notes(capsys, line)


def with_bad_rows(X, name):
    """Rows 3, 4 and 250 are bad, each in its own way where the format has several."""
    rows, marked = X.tolist(), X.copy()
    marked[[3, 4, 250], 1] = np.nan, np.inf, np.nan
    if name == "rows.npy":
        np.save(name, marked)
    elif name == "sparse.npz":
        scipy.sparse.save_npz(name, scipy.sparse.csr_array(marked))
    elif name == "columns.csv":
        pd.DataFrame(marked, columns=[*"abcdefgh"]).replace(np.inf, "oops").to_csv(
            name, index=False
        )
    elif name == "columns.parquet":
        pd.DataFrame(marked, columns=[*"abcdefgh"]).to_parquet(name)
    elif name == "words.txt":
        rows[3], rows[4], rows[250][1] = rows[3][1:], [0.5, *rows[4]], "x"
        Path(name).write_text("".join(f"w {' '.join(map(str, row))}\n" for row in rows))
    else:
        rows[3], rows[4], rows[250][1] = None, rows[4][1:], None
        if name == "vectors.parquet":
            return pq.write_table(pa.table({"v": rows}), name)
        lines = [json.dumps({"v": row}) for row in rows]
        Path(name).write_text("\n".join([*lines[:3], '{"v": [0.', *lines[4:]]))


@pytest.mark.parametrize(
    "name",
    [
        *("rows.npy", "sparse.npz", "columns.csv", "columns.parquet"),
        *("words.txt", "vectors.parquet", "vectors.jsonl"),
    ],
)
def test_skip_bad_rows(X, run, capsys, name):
    with_bad_rows(X, name)
    assert f"row 3 of {name}" in run(f"fit data {name} -o out", status=1)
    said = notes(capsys, f"fit data {name} -o out --skip-bad-rows")
    assert said.endswith(f"skipped 3 bad row(s)\ngpupca: note: {name}: skipped row 3, 4, 250\n")
    assert_same_fit(gpupca.load("out"), PCA().fit([X, np.delete(X, [3, 4, 250], 0)]), 1e-12)
    assert gpupca.load("out").n_samples_ == 597


def test_skipping_many_or_all_or_rows_with_no_direction(X, run, capsys):
    X[:25] = 0
    np.save("zeros.npy", X)
    assert "skipped 0 bad" in notes(capsys, "fit zeros.npy -o out --skip-bad-rows")
    said = notes(capsys, "fit zeros.npy -o out --skip-bad-rows --normalize")
    assert "skipped row 0, 1, 2, 3, 4, 5, 6, 7, 8, 9 and 15 more" in said
    np.save("none.npy", X * np.nan)
    said = run("fit none.npy -o out --skip-bad-rows", status=1)
    assert ("skipped 300 bad" in said, "there are no rows" in said) == (True, True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.vec", "a.arrow"])
def test_columns_are_kept_from_any_table(X, run, name):
    words = [f'"{at} é' for at in range(300)]
    words = [word if at % 9 == 0 else word.replace(" ", "") for at, word in enumerate(words)]
    frame = pd.DataFrame({"word": words, "v": X.tolist()})
    if name == "a.vec":
        lines = (f"{w} {' '.join(map(str, x))}\n" for w, x in zip(words, X, strict=True))
        Path(name).write_text("".join(lines), "utf-8")
    else:
        frame.to_feather(name) if name == "a.arrow" else frame.to_json(
            name, orient="records", lines=True
        )
    run(f"transform model {name} --keep word -o out.parquet")
    found = pq.read_table("out.parquet").to_pydict()
    assert found["word"] == words
    np.testing.assert_allclose(found["embedding"], PCA().fit_transform(X), atol=1e-8)


def test_kept_json_loses_nothing(X, run):
    def save():
        Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    records = [{"v": x, "m": {"a": 1}, "late": None, "n": 1, "big": 2**63} for x in X.tolist()]
    records[-1] |= {"m": {"a": 1, "b": [2]}, "late": 7}
    save()
    run("transform model a.jsonl --keep m,late,n,big -o out.parquet")
    last = pq.read_table("out.parquet").drop(["embedding"]).to_pylist()[-1]
    assert last == {"m": '{"a": 1, "b": [2]}', "late": "7", "n": 1, "big": str(2**63)}
    records[-1]["n"] = 1.5
    save()
    assert "row 299 of a.jsonl, column 'n', holds '1.5'" in run(
        "transform model a.jsonl --keep n -o out.parquet", status=1
    )
