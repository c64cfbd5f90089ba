"""An index on disk: what a change writes, and what a kill, a full disk, damage or a rival does."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import gpupca
from gpupca import Index, cli
from gpupca.compression.index import store
from gpupca.io.index_files import MANIFEST, is_index_file
from tests.support import ROOT
from tests.support.reference import clumped

pytestmark = pytest.mark.filterwarnings("ignore:.*columns left out")

X = clumped(np.random.default_rng(0), 300, 16)
STEPS = "fsync", "rename", "replace", "unlink", "rmdir", "mkdir"


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"id": [f"d{row}" for row in range(300)], "embedding": list(X)})
    table["lang"], table["year"] = ["en", "fr", "de"] * 100, 2000 + np.arange(300) % 7
    table[:200].to_parquet("old.parquet")
    table[190:].to_parquet("new.parquet")
    np.save("q.npy", X[:4])
    run("compress old.parquet --bytes 12 --clusters 8 --keep id,lang,year --refine int8 -o index")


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
    "another": lambda: Index.fit(X[:90], 8, ids=range(90)).save("index", overwrite=True),
}


class Killed(BaseException):
    pass


@contextmanager
def fault_at(fatal, fault, folder="index"):
    """At that call to the system. A kill leaves what is on the disk then, with no clean-up."""
    steps = itertools.count()

    def failing(call):
        def step(*given, **options):
            if next(steps) != fatal:
                return call(*given, **options)
            if fault == "full disk":
                raise OSError(errno.ENOSPC, "No space left on device")
            shutil.copytree(folder, "left") if os.path.exists(folder) else None
            raise Killed

        return step

    with pytest.MonkeyPatch.context() as patch, suppress(Killed, OSError):
        for name in STEPS:
            patch.setattr(os, name, failing(getattr(os, name)))
        yield steps
    if os.path.exists("left"):
        shutil.rmtree(folder)
        os.rename("left", folder)


def stored_files(folder="index"):
    return sorted(path for path in Path(folder).iterdir() if path.name != store.LOCK)


@pytest.mark.slow
@pytest.mark.parametrize("job", [*JOBS, "upgrade"])
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_step_leaves_the_old_index_or_the_new(job, fault):
    run("remove index d0")
    shutil.copytree(ROOT / "tests/fixtures/v3/l2" if job == "upgrade" else "index", "before")
    change = JOBS.get(job, saved_after(lambda index: index.remove("row 5")))
    old, seen = contents("before"), []
    for fatal in itertools.count():
        shutil.rmtree("index")
        shutil.copytree("before", "index")
        with fault_at(fatal, fault) as steps:
            change()
        seen.append(contents())
        run("compact index")  # and the next writer can go on, and tidies up
        assert contents() == seen[-1]
        own = [path for path in stored_files() if job != "upgrade" or is_index_file(path.name)]
        assert len(own) == 4 + (gpupca.load("index").refine is not None)
        if next(steps) <= fatal:
            break
    assert old in seen
    assert old != seen[-1]
    assert all(found in (old, seen[-1]) for found in seen)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]
)
def test_any_changes_and_faults_against_a_dictionary(seed):
    """The model has each id's row of X and its tag. A fault gives the old, the new or an error."""
    random, codec = np.random.default_rng(seed), gpupca.load("index").codec
    name, refine = [str, int][seed % 2], [None, "int8"][seed // 2 % 2]
    whole = Index(codec, refine=refine).add(X).vectors(range(len(X)))
    index, model, saved = Index(codec, refine=refine), {}, {}
    index.save("random")

    def held(index):
        ids = index.ids.tolist()
        tags = index.columns()["tag"].to_pylist() if ids else []
        rows = [np.abs(whole - vector).max(axis=1).argmin() for vector in index.vectors(ids)]
        return list(zip(ids, zip(rows, tags, strict=True), strict=True))

    for turn in range(24):
        ids = list(map(name, random.choice(60, random.integers(1, 25), replace=False)))
        action = random.choice(
            ["add", "add", "replace", "remove", "compact", "save", "fault", "damage"]
        )
        if action == "add" or (action == "replace" and model):
            rows = random.choice(len(X), len(ids))
            tags = [turn if action == "add" else model.get(id, (0, None))[1] for id in ids]
            index.add(X[rows], ids, columns={"tag": tags} if action == "add" else None)
            model = {id: own for id, own in model.items() if id not in ids}
            model |= dict(zip(ids, zip(rows, tags, strict=True), strict=True))
        elif action == "remove":
            assert index.remove(ids) == sum(model.pop(id, None) is not None for id in ids)
        elif action == "compact":
            index.compact()
        elif action == "save":
            index.save("random")
            index, saved = gpupca.load("random"), dict(model)
        elif action == "fault":
            with fault_at(random.integers(12), random.choice(["kill", "full disk"]), "random"):
                index.save("random")
            found = held(gpupca.load("random"))
            assert found in ([*saved.items()], [*model.items()])
            saved = dict(found)
        elif action == "damage":
            shutil.copytree("random", copy := Path(f"copy{turn}"))
            data = bytearray((file := random.choice(stored_files(copy))).read_bytes() or b" ")
            data[random.integers(len(data))] ^= 1 << random.integers(8)
            file.write_bytes(data) if random.integers(2) else file.unlink()
            try:
                assert held(gpupca.load(copy)) == [*saved.items()]
            except (ValueError, FileNotFoundError) as error:
                assert file.name in str(error)  # noqa: PT017
        assert held(index) == [*model.items()]
        if even := [id for id, (_, tag) in model.items() if tag is not None and tag % 2 == 0]:
            found = index.search(X[turn], 3, where=pc.field("tag").isin(range(0, 24, 2)), probes=8)
            gaps = whole[[model[id][0] for id in even]] - X[turn] / np.linalg.norm(X[turn])
            scores = 1 - np.vecdot(gaps, gaps) / 2
            np.testing.assert_allclose(found[0], np.sort(scores)[::-1][:3], atol=1e-5)
            assert set(found[1].tolist()) <= set(even)


def test_damage_to_any_file_is_refused_by_its_name(capsys):
    JOBS["save"]()
    for file in stored_files():
        whole = file.read_bytes()
        for damaged in (whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises((ValueError, FileNotFoundError), match=file.name):
                gpupca.load("index")
            run("search index --queries q.npy -k 300", 1)
            assert file.name in capsys.readouterr().err
        file.write_bytes(whole)


def test_a_save_restores_what_was_lost_or_changed_since_the_load():
    index, expected = gpupca.load("index"), contents()
    changed, *lost, manifest = stored_files()
    for file in lost:
        file.unlink()
    changed.write_bytes(changed.read_bytes()[::-1])
    os.utime(changed, ns=(0, manifest.stat().st_mtime_ns + 10**9))
    index.save("index")
    assert contents() == expected


def test_a_commit_syncs_its_files_and_their_folder_before_the_manifest(monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino))
    monkeypatch.setattr(
        os, "replace", lambda old, new: events.append(new.name) or replace(old, new)
    )
    before = stored_files()
    JOBS["save"]()
    folder, manifest = os.stat("index").st_ino, Path("index", MANIFEST).stat().st_ino
    assert events[-4:] == [folder, manifest, MANIFEST, folder]
    new = {file.stat().st_ino for file in stored_files() if file not in before}
    assert (len(new), new <= set(events[:-4])) == (3, True)


def test_a_change_leaves_earlier_files_alone_and_small_parts_are_merged():
    before = {file: file.stat().st_mtime_ns for file in stored_files()[:-1]}
    index = gpupca.load("index")
    for row in range(13):
        index.add(X[row], f"new{row}", columns={"year": 1990}).save("index")
    assert before == {file: file.stat().st_mtime_ns for file in before}
    codes = [safetensors.numpy.load_file(f)["codes"] for f in Path("index").glob("*.codes.*")]
    assert sorted(map(len, codes)) == [13, 200]
    np.testing.assert_array_equal(min(codes, key=len), index.codec.encode(X[:13]))


def test_large_files_are_mapped(monkeypatch):
    for limit in ("MOST_IN_MEMORY", "LEAST_MAPPED"):
        monkeypatch.setattr(store.files, limit, 100)
    index, expected = gpupca.load("index"), contents()
    assert not any(type(file.data) is bytes for file in index._snapshot.parts[0].files.values())
    shutil.rmtree("index")
    index.add(X[:200], index.ids).compact().save("index")
    assert contents() == expected


def test_a_reader_that_a_commit_overtakes_reads_again(monkeypatch):
    opened, rivals = store._opened, [JOBS["compact"]]

    def late(*given):
        rivals and rivals.pop()()
        return opened(*given)

    monkeypatch.setattr(store, "_opened", late)
    assert len(gpupca.load("index")) == 199


@pytest.mark.slow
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


def test_only_an_earlier_version_is_replaced_unless_forced(capsys):
    other, before = Index.fit(X[:50], 8), contents()
    Path("own").mkdir()
    np.save("own/codes.npy", X)
    shutil.copytree(ROOT / "tests/fixtures/v3/l2", "earlier")
    for folder, held in [("index", "another index"), ("earlier", "another"), ("own", "something")]:
        with pytest.raises(FileExistsError, match=f"holds {held}"):
            other.save(folder)
        run(f"compress new.parquet -o {folder}", 1)
        assert "--force" in capsys.readouterr().err
    assert (contents(), os.listdir("own")) == (before, ["codes.npy"])
    Path("index/notes.txt").write_text("Mine.")
    for folder in ("index", "earlier", "own"):
        run(f"compress new.parquet -o {folder} --force")
        assert len(gpupca.load(folder)) == 110
    assert [len(stored_files(name)) for name in ("index", "earlier", "own")] == [4, 3, 4]


def test_new_files_are_as_private_as_the_manifest():
    Path("index", MANIFEST).chmod(0o600)
    run("compress new.parquet -o index --force")
    assert {file.stat().st_mode & 0o777 for file in stored_files()} == {0o600}


@pytest.mark.parametrize(
    ("conditions", "removed"),
    [
        ("year=2020", "ab"),
        ("year>999 year<=2020.0", "ab"),
        ("year=999 year=2021", "cd"),
        ("zip=007", "a"),
        ("zip=7", "b"),
        ("version=1.1", "a"),
        ("day>=2024-02-01", "cd"),
        ("id=a')|True", ""),
    ],
)
def test_where_on_text_from_csv(conditions, removed):
    kept = {
        "id": [*"abcd"],
        "year": ["2020.0", "2020", "999", "2021"],
        "zip": ["007", "7", "x", ""],
    }
    kept |= {
        "version": ["1.1", "1.10", "2", "3"],
        "day": ["2024-01-31", "2023-12-01", "2024-02-01", "2025-01-01"],
    }
    pd.DataFrame(kept).join(pd.DataFrame(X[:4]).add_prefix("x")).to_csv("rows.csv", index=False)
    run(f"compress rows.csv --keep {','.join(kept)} -o small")
    run("remove small --where " + " --where ".join(conditions.split()))
    assert "".join(id for id in "abcd" if id not in gpupca.load("small")) == removed


def test_commands_agree_with_the_library(capsys):
    run("add index new.parquet")
    assert "added 110 rows to index; they replaced 10" in capsys.readouterr().out
    run("remove index d3 d4 nobody")
    assert "1 of these ids" in capsys.readouterr().err
    run("remove index --where year=2000 --where year=2001 --where lang=de")
    index = gpupca.load("index")
    table = index.columns().to_pandas()
    assert len(table) == 298 - sum(row % 7 < 2 and row % 3 == 2 for row in range(300))
    for flags, options in {
        "--where LANG=fr --where year>2002": {"allowed": table.query("lang=='fr' & year>2002").id},
        "--probes 1 -k 30": {"probes": 1, "k": 30},
        "--threshold 0.9": {"threshold": 0.9},
    }.items():
        run(f"search index --queries q.npy {flags} -o hits.parquet")
        expected = np.concatenate(index.search(np.load("q.npy"), **options)[1])
        assert pd.read_parquet("hits.parquet").id.tolist() == expected.tolist()
    run("decompress index -o rows.parquet")
    back = pd.read_parquet("rows.parquet")
    assert back.id.tolist() == index.ids.tolist()
    np.testing.assert_allclose(np.stack(back.embedding), index.vectors(index.ids), atol=1e-6)
    before = contents()
    run("compact index")
    assert (contents(), len(store.read(Path("index")).live)) == (before, len(table))


def test_bad_commands_change_nothing(capsys):
    table, before = pd.read_parquet("new.parquet"), contents()
    pd.concat([table, table[:1]]).to_parquet("twice.parquet", index=False)
    table.drop(columns="lang").to_parquet("lacking.parquet")
    table.assign(embedding=list(X[190:, 1:])).to_parquet("narrow.parquet")
    table.assign(year="soon").to_parquet("odd.parquet")
    table.assign(id=[None, *table.id[1:]]).to_parquet("gaps.parquet")
    for line, message in [
        ("add index twice.parquet", "'d190' is given more than once"),
        ("compress twice.parquet --keep id -o index --force", "'d190' is given more than once"),
        ("compress gaps.parquet --keep id -o index --force", "one is None"),
        ("remove index --where lang>3", "which is no number"),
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


def test_an_earlier_folders_lost_part_is_noticed():
    shutil.copytree(ROOT / "tests/fixtures/v3/l2", "earlier", ignore=lambda *_: ["part-1"])
    with pytest.raises(FileNotFoundError, match="lost its part-1"):
        gpupca.load("earlier")


def test_an_earlier_folder_that_was_left_half_replaced():
    """A part with a codec of its own took the place of all before it."""
    shutil.copytree(ROOT / "tests/fixtures/v3/l2", "earlier")
    shutil.copytree(ROOT / "tests/fixtures/v1/ip", "earlier/part-3")
    assert gpupca.load("earlier").ids.tolist() == list(range(40))
    run("compact earlier")
    assert (len(gpupca.load("earlier")), len(stored_files("earlier"))) == (40, 3)


def test_an_earlier_folder_that_was_emptied_takes_ids_of_either_kind():
    shutil.copytree(ROOT / "tests/fixtures/v1/ip", "earlier")
    np.save("earlier/codes.npy", (codes := np.load("earlier/codes.npy"))[:0])
    pq.write_table(pa.table({"id": pa.array([], pa.int64())}), "earlier/columns.parquet")
    for id in ("007", 7):
        index = gpupca.load("earlier")
        assert index.add(index.codec.decode(codes[:1]), id).ids.tolist() == [id]


def test_earlier_ids_with_gaps_or_twins(capsys):
    """0.3's `compress` stored any column named id."""
    shutil.copytree(ROOT / "tests/fixtures/v1/ip", "earlier")
    pq.write_table(pa.table({"id": [None, *range(39)]}), "earlier/columns.parquet")
    assert gpupca.load("earlier").columns()["id"].to_pylist() == [None, *range(39)]
    run("remove earlier 5", 1)
    assert "has gaps" in capsys.readouterr().err
    pq.write_table(pa.table({"id": [5, *range(39)]}), "earlier/columns.parquet")
    run("remove earlier 5")
    assert gpupca.load("earlier").ids.tolist() == [id for id in range(39) if id != 5]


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
    assert all(is_index_file(file.name) for file in stored_files("earlier"))
