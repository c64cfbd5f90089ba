"""An index on disk: what a change writes, and what a kill, a full disk or a second writer does."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import gpupca
from gpupca import Index, cli
from tests.support import ROOT
from tests.support.reference import clumped

X = clumped(np.random.default_rng(0), 300, 16)
STEPS = "fsync", "rename", "replace", "unlink", "rmdir", "link", "mkdir"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"id": [f"d{row}" for row in range(300)], "embedding": list(X)})
    table["lang"], table["year"] = ["en", "fr", "de"] * 100, 2000 + np.arange(300) % 7
    table[:200].to_parquet("old.parquet")
    table[190:].to_parquet("new.parquet")
    np.save("q.npy", X[:4])
    run("compress old.parquet --bytes 12 --clusters 8 --keep id,lang,year -o index")


def run(line, status=0):
    assert cli.run(line.split()) == status


def contents(path="index"):
    index = gpupca.load(path)
    return index.columns().to_pydict(), index.search(X[:4], probes=8)[1].tolist()


def saved_after(change):
    def job():
        change(index := gpupca.load("index"))
        index.save("index")

    return job


JOBS = {
    "add": lambda: cli.run(["add", "index", "new.parquet"]),
    "remove": lambda: cli.run(["remove", "index", "--where", "lang=fr"]),
    "save": saved_after(lambda index: index.add(X[:2], ["d7", "new"])),
    "compact": saved_after(lambda index: index.remove("d1") and index.compact()),
    "another": lambda: Index.fit(X[:90], 8, ids=range(90)).save("index"),
}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_step_leaves_the_old_index_or_the_new(monkeypatch, job, fault):
    """A kill leaves what is on the disk at that moment, so that is copied before any clean-up."""
    run("remove index d0")
    shutil.copytree("index", "before")
    JOBS[job]()
    old, new, outcomes = contents("before"), contents(), []
    for fatal in itertools.count():
        shutil.rmtree("index")
        shutil.copytree("before", "index")
        steps = itertools.count()

        def failing(call, fatal=fatal, steps=steps):
            def step(*given, **options):
                if next(steps) != fatal:
                    return call(*given, **options)
                if fault == "kill":
                    shutil.copytree("index", "left")
                    raise Killed
                raise OSError(errno.ENOSPC, "No space left on device")

            return step

        with monkeypatch.context() as patch, suppress(Killed, OSError):
            for name in STEPS:
                patch.setattr(os, name, failing(getattr(os, name)))
            JOBS[job]()
        if os.path.exists("left"):
            shutil.rmtree("index")
            os.rename("left", "index")
        outcomes.append([old, new].index(contents()))
        run("compact index")  # and the next writer can go on
        assert contents() == [old, new][outcomes[-1]]
        assert not [name for name in os.listdir("index") if "part-" in name]
        if next(steps) <= fatal:
            break
    assert set(outcomes) == {0, 1}


def test_a_change_leaves_earlier_files_alone():
    def stamps():
        return {entry.name: entry.stat().st_mtime_ns for entry in os.scandir("index")}

    before = stamps()
    for job in ("add", "remove", "save"):
        JOBS[job]()
    assert before.items() < stamps().items()
    assert np.load("index/part-3/codes.npy").shape == (2, 12)


def test_writers_at_once_lose_nothing():
    for name, rows in zip("abc", np.split(np.arange(200, 290), 3), strict=True):
        table = pd.read_parquet("new.parquet").iloc[rows - 190]
        table.to_parquet(f"{name}.parquet")
    program = (
        "import sys; from gpupca import cli; import pandas, pyarrow.parquet; print(flush=True); "
        "input(); sys.exit(cli.run(['add', 'index', sys.argv[1] + '.parquet']))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", program, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
    assert sorted(gpupca.load("index").ids) == sorted(f"d{row}" for row in range(290))


def test_a_stale_index_is_not_saved_over_anothers_change():
    mine = gpupca.load("index").add(X[:1], ["mine"])
    run("remove index d5")
    with pytest.raises(FileExistsError, match="changed by another writer"):
        mine.save("index")
    assert "d5" not in gpupca.load("index").ids
    mine.save("elsewhere")
    assert len(gpupca.load("elsewhere").columns()) == 201


def test_a_loaded_index_outlives_its_folder():
    index, expected = gpupca.load("index"), contents()
    shutil.rmtree("index")
    index.save("index")
    assert contents() == expected


def test_commands_agree_with_the_library(capsys):
    run("add index new.parquet")
    assert "added 110 rows to index; they replaced 10" in capsys.readouterr().out
    run("remove index d3 d4 nobody")
    assert "1 of these ids" in capsys.readouterr().err
    run("remove index --where year=2000 --where year=2001 --where lang=de")
    index = gpupca.load("index")
    table = index.columns().to_pandas()
    assert len(table) == 298 - sum(row % 7 < 2 and row % 3 == 2 for row in range(300))
    run("search index --queries q.npy --where LANG=fr -o hits.parquet")
    expected = index.search(X[:4], allowed=table.id[table.lang == "fr"], probes=8)[1]
    assert pd.read_parquet("hits.parquet").id.tolist() == expected.ravel().tolist()
    run("decompress index -o rows.parquet")
    assert pd.read_parquet("rows.parquet").id.tolist() == index.ids.tolist()
    before = contents()
    run("compact index")
    assert (contents(), len(np.load("index/codes.npy"))) == (before, len(table))


def test_bad_commands_change_nothing(capsys):
    table, before = pd.read_parquet("new.parquet"), contents()
    pd.concat([table, table[:1]]).to_parquet("twice.parquet", index=False)
    table.drop(columns="lang").to_parquet("lacking.parquet")
    table.assign(embedding=list(X[190:, 1:])).to_parquet("narrow.parquet")
    table.assign(year="soon").to_parquet("odd.parquet")
    for line, message in [
        ("add index twice.parquet", "'d190' is given more than once"),
        ("add index lacking.parquet", "lang"),
        ("add index narrow.parquet", "15 features"),
        ("add index odd.parquet", "'year'"),
        ("add nowhere new.parquet", "nowhere"),
        ("remove index --where tongue=fr", "no kept column 'tongue'"),
        ("remove index --where year=soon", "holds int64"),
        ("search index --queries q.npy --where fr", "column=value"),
    ]:
        run(line, 1)
        assert message in capsys.readouterr().err
    assert contents() == before


@pytest.mark.filterwarnings("default::UserWarning")
def test_replacing_codes_is_said_and_narrow_rows_get_a_size(capsys):
    run("compress new.parquet -o index")
    said = capsys.readouterr()
    assert "replaced the 200 codes" in said.err
    assert "110 codes of 16 bytes" in said.out


def test_a_lost_part_is_noticed():
    run("remove index d0")
    run("remove index d1")
    shutil.rmtree("index/part-1")
    with pytest.raises(FileNotFoundError, match="lost its part-1"):
        gpupca.load("index")


@pytest.mark.parametrize("name", ["v1/compressed", "v1/l2", "v2/ip", "ec0109f/cosine"])
def test_earlier_folders_load_and_grow(name):
    shutil.copytree(ROOT / "tests/fixtures" / name, "earlier")
    index, codes = gpupca.load("earlier"), np.load("earlier/codes.npy")
    rows, has_ids = index.codec.decode(codes), os.path.exists("earlier/columns.parquet")
    if has_ids:
        assert index.columns().to_pandas().equals(pd.read_parquet("earlier/columns.parquet"))
    hits = index.codec.search(rows[:5], codes, 3)[1]
    np.testing.assert_array_equal(index.search(rows[:5], 3)[1], index.ids[hits])
    index.add(rows[:1], ["new"] if has_ids else None).save("earlier")
    assert len(gpupca.load("earlier")) == len(codes) + 1
