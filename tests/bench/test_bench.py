import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import sklearn.decomposition
import torch

import gpupca
from gpupca import cli
from gpupca.bench import jobs, peers, results, timing
from gpupca.bench.rows import true_variances, variance_error
from tests.support.reference import correlated

OLD = Path(__file__).with_name("bench-0.3.0.json")  # as that release wrote it


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "PAUSE", 0)
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)

    def run(arguments, status=0):
        assert cli.run(["bench", "--seconds", "0", *arguments.split()]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def few_peers(monkeypatch):
    monkeypatch.setattr(jobs, "find_spec", lambda name: None)


def by_name(printed, field):
    return {line["contender"]: line[field] for line in json.loads(printed.out)["results"]}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "uint8", "int8"])
@pytest.mark.parametrize(
    ("job", "names"),
    [
        ("fit", ["scikit-learn default", "faiss", "PyTorch cpu"]),
        ("stream", ["NumPy", "PyTorch cpu"]),
        ("transform", ["scikit-learn", "PyTorch cpu"]),
    ],
)
def test_every_contender_is_timed_and_checked(bench, job, names, dtype):
    report = json.loads(
        bench(f"--job {job} --rows 600 --columns 20 -k 5 --dtype {dtype} --json").out
    )
    settings = [report[name] for name in ("job", "columns", "dtype", "components")]
    assert settings == [job, 20, dtype, 5]
    assert report["machine"]["packages"]["numpy"] == np.__version__
    assert [line["contender"] for line in report["results"]] == ["gpupca cpu", *names]
    quickest = min(report["results"][1:], key=lambda line: line["seconds"])
    for line in report["results"]:
        assert (line["error"] < 1e-3, line["peer"]) == (True, quickest["contender"])
        assert line["ratio"] == pytest.approx(quickest["seconds"] / line["seconds"])
        assert line["rows_per_second"] == pytest.approx(600 / line["seconds"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 9)])
def test_compress_is_judged_by_neighbours(bench, dtype, size):
    printed = bench(f"--job compress --rows 400 --columns 14 -k {size} --dtype {dtype} --json")
    errors = by_name(printed, "error")
    assert [name.split()[0] for name in errors] == ["gpupca"] * 2 + ["faiss"] * 2
    assert all(0 < error < 0.6 for error in errors.values())
    for name in peers.faiss_codecs(14, size):
        assert peers.import_faiss().index_factory(14, name).sa_code_size() == size


@pytest.mark.parametrize("name", jobs.JOBS)
def test_each_judge_knows_a_wrong_answer(rng, name):
    job = jobs.JOBS[name](X := correlated(rng, 300, 8, np.float32, offset=0), 8)
    answer = job.contenders["gpupca cpu"].run(X)
    wrong = (answer[0], answer[1][::-1]) if name == "compress" else 2 * answer
    assert job.error(answer) < (0.05 if name == "compress" else 1e-5)
    assert job.error(wrong) > 0.9


@pytest.mark.parametrize(("n", "least"), [(64, 1e-1), (64, 1e-5), (8192, 1e-9), (8, 1e-9)])
def test_small_variances_are_judged_by_their_own_size(rng, n, least):
    deviations, d = np.geomspace(1, least, 6), 12
    scores = np.linalg.qr((noise := rng.standard_normal((n, 6))) - noise.mean(axis=0))[0]
    X = scores * deviations @ np.linalg.qr(rng.standard_normal((d, 6)))[0].T
    planted, truth = np.r_[deviations**2 / (n - 1), 0], true_variances(X, 7)
    np.testing.assert_allclose(truth, planted, rtol=1e-5)
    np.testing.assert_allclose(true_variances(X, 6), planted[:6], rtol=1e-5)
    assert variance_error(planted * [1, 1, 1, 1, 1, 22, 1], truth) == pytest.approx(21, rel=1e-4)
    assert variance_error(np.r_[planted[:6], planted[5]], truth) == pytest.approx(1, rel=1e-4)


@pytest.mark.filterwarnings("default:.* is left out")
def test_a_wrong_answer_shows_and_a_failing_peer_is_left_out(bench, monkeypatch):
    monkeypatch.setattr(peers, "by_faiss", lambda k, X: 1.25 * true_variances(X, k))
    monkeypatch.setattr(peers, "by_loop", lambda *_: 1 / 0)
    monkeypatch.setattr(peers, "by_scikit_learn", lambda k, X: np.full(k, np.nan))
    printed = bench("--rows 300 --columns 8 --json")
    assert "PyTorch cpu is left out: ZeroDivisionError" in printed.err
    assert "default is left out: ValueError('its answer is not finite')" in printed.err
    assert by_name(printed, "error") == pytest.approx({"gpupca cpu": 0, "faiss": 0.25}, abs=1e-5)
    monkeypatch.setattr(gpupca.PCA, "fit", lambda *_: 1 / 0)
    assert "gpupca cpu is left out" in bench("--rows 300 --columns 8", status=1).err


def test_own_rows_table_and_picture(bench, few_peers, rng, tmp_path):
    np.save("rows.npy", correlated(rng, 500, 12, np.float16))
    table = bench("rows.npy --plot speed.png").out
    assert "fit, k=12, of 12 float16 columns\nthe input's first rows" in table
    assert "500  gpupca cpu" in table
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert "processor: " in table
    table = bench("rows.npy --rows 300,1200").out
    assert "500 rows, repeated" in table
    assert "300  gpupca cpu from files" in table
    assert "1,200  gpupca cpu from files" not in table


def test_made_up_rows_are_what_they_are_said_to_be():
    X, origin = cli.bench._rows(None, "fit", [20_000], 8, None)
    assert "Gaussian about 0, with variances that fall as 1/j" in origin
    assert np.abs(X.mean(axis=0) / X.std(axis=0)).max() < 0.03
    np.testing.assert_allclose(true_variances(X, 8), 1 / np.arange(1, 9), rtol=0.04)


def test_rounds_are_shown_and_one_sample_is_marked(bench, few_peers):
    assert "1 one sample" in bench("--rows 99 --columns 8").out
    printed = bench("--rows 99 --columns 8 --seconds 500 --json")
    assert "one sample" not in printed.err
    assert set(by_name(printed, "rounds").values()) == {7}
    assert min(by_name(printed, "spread").values()) > 0


@pytest.mark.parametrize("shape", [(300, 8), (60, 900), (70, 8), (600, 70), (510, 60)])
@pytest.mark.parametrize("k", [5, 48])
def test_each_solver_of_scikit_learn_is_listed_once(few_peers, rng, shape, k):
    X, k = rng.standard_normal(shape), min(k, *shape)
    _, *found = jobs.fit(X, k).contenders.items()
    default, *others = [own.method or name.split()[1] for name, own in found]
    assert default == sklearn.decomposition.PCA(k).fit(X)._fit_svd_solver
    assert default not in others
    assert {default, *others} - {"randomized"}


def test_a_pinned_blas_is_named(bench, few_peers, monkeypatch):
    assert "flatter" not in bench("--rows 99 --columns 8").out
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    assert "holds the peers to Nehalem, which may flatter" in bench("--rows 99 --columns 8").out


def test_cuml_is_given_columns(simulated, monkeypatch):
    monkeypatch.setattr(jobs, "find_spec", lambda name: name == "cuml")
    X = np.ones((5, 3), np.float16)
    placed = jobs.fit(X, 2, [simulated.gpu]).contenders["cuML"].place(X)
    assert (placed.dtype, placed.flags.f_contiguous) == (np.float32, True)


@pytest.mark.parametrize("job", jobs.JOBS)
def test_each_card_is_timed(bench, card, few_peers, monkeypatch, job):
    monkeypatch.delenv("GPUPCA_DEVICE")
    errors = by_name(bench(f"--job {job} --rows 300 --columns 8 --json"), "error")
    worst = max(errors[f"gpupca {way}"] for way in ("cpu", "cuda:0", "cuda:0 from host"))
    assert worst < (0.05 if job == "compress" else 1e-5)


def edited(report, path, **fields):
    lines = [line | fields for line in report["results"]]
    Path(path).write_text(json.dumps(report | {"results": lines}))


def test_compare_repeats_the_run_and_fails_on_a_slowdown(bench, few_peers):
    old = json.loads(bench("--job stream --rows 99 --columns 8 -k 3 --dtype int8 --json").out)
    edited(old, "slow.json", seconds=1000)
    new = json.loads(bench("--compare slow.json --json").out)
    assert [new[name] for name in ("job", "columns", "components")] == ["stream", 8, 3]
    assert (new["results"][0]["rounds"], new["changes"][0]["verdict"]) == (3, "quicker")
    assert new["differences"] == []
    old["machine"]["packages"]["numpy"], old["machine"]["processor"] = "1.0", "\x1b[2J"
    edited(old, "quick.json", seconds=1e-9)
    table = bench("--compare quick.json", status=1).out
    assert f"numpy: 1.0 → {np.__version__}\n" in table
    assert "processor: ?[2J → " in table
    assert "%: slower" in table
    edited(old, "card.json", contender="gpupca cuda:0")
    assert "none of these lines" in bench("--compare card.json", status=1).err


def test_a_slower_peer_is_no_failure(bench, few_peers):
    old = json.loads(bench("--rows 99 --columns 8 --json").out)
    old["results"][0]["seconds"], old["results"][1]["seconds"] = 1000, 1e-9
    edited(old, "old.json")
    assert "%: slower" in bench("--compare old.json").out


@pytest.mark.parametrize(
    ("seconds", "spread", "rounds", "noise", "verdict"),
    [
        (1.25, 0.1, 7, 0.2, "slower"),
        (1.15, 0.1, 7, 0.2, "within noise"),
        (1.25, 0.5, 7, 0.4, "within noise"),
        (0.80, 0.1, 7, 0.2, "quicker"),
        (1.60, None, 1, 0.65, "within noise"),
        (1.70, 0.01, 2, 0.65, "slower"),
    ],
)
def test_noise(seconds, spread, rounds, noise, verdict):
    def run(**figures):
        return json.loads(OLD.read_text()) | {"results": [{"rows": 9, "contender": "x"} | figures]}

    old, new = (
        run(seconds=1, spread=spread, rounds=rounds),
        run(seconds=seconds, spread=0.1, rounds=7),
    )
    (change,) = results.compared(old, new)["changes"]
    assert (change["time_ratio"], change["verdict"]) == (seconds, verdict)
    assert change["noise"] == pytest.approx(noise)


def test_a_report_of_release_0_3_is_compared(bench, few_peers):
    edited(json.loads(OLD.read_text()), "old.json", seconds=1000)
    table = bench("--compare old.json").out
    assert "data: made-up rows → made-up rows: Gaussian about 0" in table
    assert table.count("%: quicker") == 2


@pytest.mark.parametrize(
    "change",
    [
        *({"results": lines} for lines in ([], None, [{}], "text")),
        *({"job": "other"}, {"columns": "8"}, {"dtype": "text"}, {"machine": {}}),
        *({"seconds": value} for value in (0, float("nan"), "1")),
        *({"spread": float("inf")}, {"rows": 1}, {"contender": None}),
    ],
    ids=str,
)
def test_a_damaged_report_is_refused(bench, change):
    old = json.loads(OLD.read_text())
    lines = [line | change for line in old["results"]]
    Path("old.json").write_text(json.dumps(old | {"results": lines} | change))
    assert "old.json is not a report that" in bench("--compare old.json", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rows 100,000", "without separators"),
        ("--rows 1", "at least 2 rows"),
        ("--rows 1000000000000", "would need"),
        ("rows.npy --columns 3", "an input has its own"),
        ("rows.npy --dtype uint8", "values that uint8 cannot"),
        ("rows.npy --job compress --rows 500", "copies would be their neighbours"),
        ("bad.npy", "row 1 of bad.npy holds NaN"),
        ("--plot nowhere/speed.png", "no folder"),
        ("--compare rows.npy", "rows.npy is not a report"),
        ("--compare old.json --job stream", "is of {'job': 'fit'"),
        ("--compare old.json --rows 77", "rows [300]; not"),
    ],
)
def test_refusals(bench, arguments, message):
    np.save("rows.npy", [[0.5, 1], [2, 3]])
    np.save("bad.npy", [[0.5, 1], [2, np.nan]])
    Path("old.json").write_text(OLD.read_text())
    assert message in bench(arguments, status=1).err


def test_doctor_gives_its_report_as_data_even_if_a_fit_fails(simulated, monkeypatch, capsys):
    monkeypatch.setattr("gpupca.cli.doctor.CHECK_SHAPE", (600, 20))
    assert cli.run(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["backend"], report["card"]["model"]) == ("cuda:0", "simulated card")
    assert [check["error"] <= check["limit"] for check in report["checks"]] == [True] * 3
    monkeypatch.setattr(gpupca.PCA, "fit", lambda *_: 1 / 0)
    assert cli.run(["doctor", "--json"]) == 1
    check = json.loads(capsys.readouterr().out)["checks"][0]
    assert (check["passed"], check["error"], check["note"][:12]) == (False, None, "ZeroDivision")


def test_slow_libraries_are_imported_only_when_used(tmp_path):
    safetensors.torch.save_file({"x": torch.eye(3).bfloat16()}, tmp_path / "x.safetensors")
    program = """
import sys, gpupca, gpupca.cli
def slow():
    return sorted({"sklearn", "scipy", "ml_dtypes", "torch"} & set(sys.modules))
gpupca.cli.run(["--help"])
gpupca.covariance([[1.0, 2.0], [3.0, 5.0]])
assert slow() == [], slow()
assert gpupca.Moments().update(gpupca.open("x.safetensors")).count == 3
assert slow() == ["ml_dtypes"], slow()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
