import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer.main
from matplotlib.figure import Figure

import gpupca
from gpupca import PCA, cli
from tests.support.reference import assert_same_fit, correlated

# Old matplotlib trips deprecations that are UserWarnings too; Python hides those from users.
pytestmark = pytest.mark.filterwarnings(
    "default::UserWarning", "ignore::DeprecationWarning:matplotlib"
)


@pytest.fixture
def X(rng, tmp_path, monkeypatch):
    """Also written as 1.npy and 2.npy, in the working folder."""
    monkeypatch.chdir(tmp_path)
    X = correlated(rng, 900, 16, np.float32, offset=1)
    np.save("1.npy", X[:400])
    np.save("2.npy", X[400:])
    return X


def snapshot():
    return {
        path: path.is_file() and path.read_bytes()
        for path in Path().rglob("*")
        if path.name != ".lock"
    }


def test_fit_then_transform(backend, X, run):
    assert f"({backend.device})" in run("fit 1.npy 2.npy -k 4 -o model")
    pca = gpupca.load("model")
    assert_same_fit(pca, PCA(4).fit(X.astype(np.float64)), 1e-5)
    run("transform model 2.npy 1.npy -o out.npy")
    expected = np.roll(pca.transform(X), -400, axis=0)
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5, strict=True)
    run("transform model 2.npy 1.npy -o out.npy --dtype float16 --normalize --force")
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load("out.npy"), expected.astype("f2"), atol=1e-3, strict=True)


def test_fit_options(X, run):
    flags = "--whiten --standardize --no-center --no-moments --precision DOUBLE"
    run(f"fit *.npy -k 90% -o model {flags}")
    pca = gpupca.load("model")
    options = {"whiten": True, "standardize": True, "center": False, "precision": "double"}
    assert pca.get_params() == PCA(0.9, **options).get_params()
    assert pca.moments_ is None


def test_merge(backend, X, run):
    run("fit 1.npy -k 2 -o a --precision double")
    run("fit 2.npy -k 3 -o b --precision double")
    run("merge a b -k 5 -o both")
    assert_same_fit(gpupca.load("both"), PCA(5, precision="double").fit(X), 1e-12)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_compress_then_decompress(backend, X, run, metric):
    run("fit *.npy -k 1 -o model")
    run("compress *.npy --bytes 4 -o out")
    run(
        f"compress *.npy --bytes 16 -o out --force --metric {metric}"
        + " --model model" * (metric == "l2")
    )
    assert gpupca.load("out").codec.bytes_per_vector == 16
    run("decompress out -o back")
    expected = X / np.linalg.norm(X, axis=1, keepdims=True) if metric == "cosine" else X
    assert np.linalg.norm(np.load("back") - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("metric", ["cosine", "ip", "l2"])
@pytest.mark.slow
def test_evaluate_agrees_with_a_direct_count(backend, X, run, metric):
    report = json.loads(run(f"evaluate *.npy --bytes 8,2 --metric {metric} --json"))
    assert (report["rows"], report["queries"], report["searched_rows"]) == (900, 90, 810)
    held_out = np.isin(
        np.arange(900), np.random.default_rng(0).choice(900, 900, replace=False)[:90]
    )
    X = X / np.linalg.norm(X, axis=1, keepdims=True) if metric == "cosine" else X
    queries, rows = X[held_out], X[~held_out]
    costs = -queries @ rows.T + (metric == "l2") * (rows**2).sum(axis=1) / 2
    truth = np.argsort(costs, axis=1)[:, :10]
    for result, size in zip(report["results"], (2, 8), strict=True):
        codec = gpupca.Codec.fit(rows, size, metric)
        hits = (
            codec.search(queries, codec.encode(rows), 100)[1][:, :, None] == truth[:, None]
        ).any(2)
        assert (result["bytes_per_vector"], result["total_bytes"]) == (size, 900 * size)
        assert result["recall"] == pytest.approx(hits[:, :10].mean(), abs=0.02)  # codes can tie
        assert result["reranked_recall"] == pytest.approx(hits.sum() / 900, abs=0.02)
    assert 0.98 < result["variance_kept"] < 1


def test_evaluate_suits_its_sizes_to_narrow_rows(X, run):
    results = json.loads(run("evaluate 1.npy --json"))["results"]
    assert [result["bytes_per_vector"] for result in results] == [4, 8, 16]


def test_evaluate_is_not_fooled_by_duplicates(X, run):
    np.savetxt("same.csv", np.tile(X[:5], (60, 1)), delimiter=",")
    lines = run("evaluate same.csv --bytes 8 --max-rows 200").splitlines()
    assert "30 held-out queries against 200 rows" in lines[0]
    assert lines[2].split()[-2:] == ["100.0%", "100.0%"]


def test_info(X, rng, run):
    run("fit *.npy -k 2 -o model")
    counts = [PCA(share).fit(X).n_components_ for share in (0.9, 0.95, 0.99)]
    text = run("info model")
    assert "are correlated" in text
    assert [int(line.split()[5]) for line in text.splitlines() if "takes" in line] == counts
    PCA().fit(rng.standard_normal((500, 4))).save("noise")
    assert "no clear correlation" in run("info noise")
    run("fit *.npy -k 2 -o model --no-moments")
    assert "more than the 2 stored" in run("info model")


@pytest.mark.parametrize("line", ["info model", "evaluate 1.npy --bytes 2,4"])
def test_plot_option(X, run, line):
    run("fit *.npy -k 2 -o model")
    run(f"{line} --plot sheet.PNG")
    assert Path("sheet.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.sliced
def test_doctor(backend, run, monkeypatch):
    monkeypatch.setattr("gpupca.cli.doctor.CHECK_SHAPE", (600, 20))
    text = run("doctor")
    assert f"backend: {backend.device}, since GPUPCA_DEVICE" in text
    assert text.count(", ok") == 3
    assert ("float32: sliced, two planes" in text) or not backend.has_cupy
    monkeypatch.setitem(cli.doctor.LIMITS, "auto", 0)
    run("doctor", status=1)


def test_demo(run, monkeypatch):
    monkeypatch.setattr("gpupca.cli.demo.MADE_UP_SHAPE", (2000, 96))
    text = run("demo")
    assert "variance kept         84.9%" in text
    assert text.count("rows a second") == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit missing.npy -o out", "no file missing.npy"),
        ("fit 1.npy -k 99 -o out", "n_components=99"),
        ("fit 1.npy -k many -o out", "-k takes"),
        ("fit 1.npy -o out --device gpu", "device must be"),
        ("fit 1.npy -o nowhere/out", "no folder"),
        ("fit 1.npy -o folder", "not a plain file"),
        ("fit 1.npy nan.npy -o model", "row 3 of nan.npy holds NaN"),
        ("fit 1.npy narrow.npy -o out", "narrow.npy has 2 features"),
        ("fit 1.npy -o 1.npy", "would replace the input"),
        ("fit 1.npy -o link", "would replace the input"),
        ("transform model 1.npy nan.npy -o 2.npy --force", "row 3 of nan.npy holds NaN"),
        ("transform model narrow.npy -o out", "narrow.npy has 2 features"),
        ("transform model 1.npy -o model", "would replace the input"),
        ("transform model big.npy -o out --dtype float16", "overflow float16"),
        ("transform model 1.npy -o out.TSV", "written as .npy"),
        ("decompress codes -o out.csv", "written as .npy"),
        ("transform codes 1.npy -o out", "an index, not a model"),
        ("transform 1.npy 1.npy -o out", "1.npy is data, but a model"),
        ("transform folder/keep 1.npy -o out", "not a gpupca file"),
        ("merge model model -o out", "given twice"),
        ("merge model bare -o out", "no moments"),
        ("merge model white -o out", "different whiten"),
        ("merge model -o model", "would replace the input"),
        (
            "compress 1.npy nan.npy --bytes 4 --metric l2 --model model -o codes --force",
            "row 3 of nan.npy",
        ),
        ("compress 1.npy --bytes 4 --model model -o out", "unit rows"),
        ("compress 1.npy --bytes 4 -o folder", "other than codes"),
        ("compress 1.npy --bytes 2 -o codes", "holds another index"),
        ("compress 1.npy --bytes 96 -o out", "at most 16 bytes"),
        ("decompress folder -o out", "no file"),
        ("decompress codes -o codes/gpupca-index.safetensors --force", "part of an index"),
        ("evaluate 1.npy --bytes 4,x", "--bytes takes"),
        ("evaluate narrow.npy --bytes 1", "at least 20 rows"),
        ("evaluate 1.npy nan.npy --bytes 4 --metric ip", "row 3 of nan.npy"),
        ("info model --plot out.txt", "--plot takes"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(X, run, line, message):
    for setup in (
        "fit 1.npy -o model",
        "fit 2.npy -o bare --no-moments",
        "fit 2.npy -o white --whiten",
    ):
        run(setup)
    run("compress 1.npy --bytes 4 -o codes")
    np.save("narrow.npy", X[:9, :2])
    np.save("big.npy", X * 1e6)
    X[3, 0] = np.nan
    np.save("nan.npy", X)
    Path("folder").mkdir()
    Path("folder/keep").touch()
    Path("link").symlink_to("1.npy")
    before = snapshot()
    [error] = run(line, status=1).splitlines()
    assert message in error
    assert snapshot() == before


def test_usage_error_gets_one_line(run):
    assert run("fit a.npy", status=2).count("\n") == 1


def in_a_process(line, before="", **options):
    program = f"import gpupca.cli\n{before}\ngpupca.cli.main()"
    environment = os.environ | {
        "PYTHONPATH": str(Path(gpupca.__file__).parents[1]),
        "TERM": "xterm",
    }
    options.setdefault("stderr", subprocess.PIPE)
    return subprocess.run(
        [sys.executable, "-c", program, *line.split()], env=environment, text=True, **options
    )


@pytest.mark.parametrize(
    "line", ["transform model 1.npy -o out", "compress *.npy --bytes 16 -o out"]
)
@pytest.mark.slow
def test_full_disk_leaves_nothing(X, run, line):
    run("fit 1.npy -o model")
    before = snapshot()
    result = in_a_process(
        line, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    )
    assert (result.returncode, result.stderr.count("\n"), snapshot()) == (1, 1, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_kill_leaves_the_old_output(X, run, number):
    run("compress 1.npy --bytes 4 -o out")
    before = snapshot()
    die = f"""
import os
os.fsync = lambda _: os.kill(os.getpid(), {int(number)})"""
    assert in_a_process("compress 2.npy --bytes 8 -o out --force", die).returncode in (-9, 143)
    after = snapshot()
    if number == signal.SIGKILL:  # nothing can clean up, but what is left is hidden
        after = {path: data for path, data in after.items() if ".partial" not in str(path)}
    assert {path: data for path, data in after.items() if path.name != ".lock"} == before


@pytest.mark.slow
def test_progress_shows_only_on_a_terminal(X):
    leader, follower = os.openpty()
    in_a_process("fit 1.npy -o model", stderr=follower, check=True)
    assert b"400 rows" in os.read(leader, 1 << 16)
    os.close(leader)
    os.close(follower)
    assert in_a_process("fit 1.npy -o model", check=True).stderr == ""


@pytest.mark.parametrize("command", ["", *cli.help.EXAMPLES])
def test_help_is_whole_and_its_examples_parse(run, command):
    text = run(f"{command} --help")
    assert not re.search(r"[a-z]\.\.\.|[{}]|<list", text)
    assert (".parquet, .pq" in " ".join(text.split())) or "INPUT... " not in text.split("\n")[0]
    examples = re.findall(r"^ +gpupca (\w+) ?(.*)", text, re.MULTILINE)
    commands = typer.main.get_command(cli.app).commands
    assert [commands[name].make_context(name, words.split()) for name, words in examples]


def test_sheets_leave_out_dead_columns(X, run, monkeypatch):
    def titles_and_labels(_, pictures):
        for picture in pictures:
            picture(ax=(ax := Figure().add_subplot()))
            drawn[ax.get_title()] = ax.get_xlabel()

    X[:, 3], X[:, 9] = 1e-32 * X[:, 0], 2e-32 * X[:, 0]
    np.save("dead.npy", X)
    monkeypatch.setattr(cli.sheet, "save", titles_and_labels)
    drawn = {}
    run("evaluate dead.npy --bytes 4 --dims 2 --plot a.png")
    assert list(drawn) == ["Search of codes", "Search of float32 vectors", "Spectrum"]
    run("fit dead.npy -o model")
    run("info model --plot a.png")
    assert not {"3", "9"} & set(drawn["Variance by direction"].split())
