"""URLs, against an S3 server and an HTTP server on 127.0.0.1. conftest.py keeps clients there."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpupca
from gpupca import PCA, cli
from gpupca.io import remote
from tests.support.files import rows_for, write
from tests.support.reference import assert_same_fit, correlated
from tests.support.server import serving

fsspec = pytest.importorskip("fsspec")

X = correlated(np.random.default_rng(0), 6000, 32, np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:.*left out", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "PAUSES", (0, 0, 0))
    monkeypatch.setattr("gpupca.io.ranged.PIECE_BYTES", (1 << 16, 1 << 17))
    Path("rows").mkdir()
    for number, rows in enumerate(np.split(np.arange(len(X)), 3)):
        texts = [np.random.default_rng(row).bytes(400).hex() for row in rows]
        table = pd.DataFrame({"id": rows, "text": texts, "v": list(X[rows])})
        table.to_parquet(f"rows/{number}.parquet", use_dictionary=False, data_page_size=4096)


@pytest.fixture
def http(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """A new bucket's URL."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_server})
    store, bucket = fsspec.filesystem("s3"), f"b{abs(hash(tmp_path))}"
    store.call_s3("create_bucket", Bucket=bucket)
    store.put("rows", f"{bucket}/rows", recursive=True)
    return f"s3://{bucket}"


def everything(*given, **options):
    return np.concatenate(list(gpupca.open(*given, **options)))


def run(line, status=0):
    assert cli.run(line.split()) == status


def test_no_test_may_reach_another_host():
    with pytest.raises(AssertionError, match="tried to reach"):
        sys.audit("socket.getaddrinfo", "elsewhere.invalid", 80)  # which only tells the hooks


@pytest.mark.slow
class TestS3:
    def test_files_folders_and_globs(self, s3):
        for place in ("rows", "rows/", "rows/*.parquet", "**/?.parquet"):
            np.testing.assert_array_equal(everything(f"{s3}/{place}"), X)
        np.testing.assert_array_equal(everything(Path(f"{s3}/rows/1.parquet")), X[2000:4000])
        with pytest.raises(FileNotFoundError, match=f"no file {s3}/row$"):
            gpupca.open(f"{s3}/row")

    def test_models_outputs_and_codes(self, s3, capsys):
        run(f"fit {s3}/rows -k 3 -o {s3}/model")
        assert_same_fit(pca := gpupca.load(f"{s3}/model"), PCA(3).fit(X), 1e-5)
        run(f"transform {s3}/model {s3}/rows --keep id -o {s3}/scores.parquet")
        np.testing.assert_allclose(everything(f"{s3}/scores.parquet"), pca.transform(X), atol=1e-4)
        run(f"compress {s3}/rows --keep id -o {s3}/codes")
        run(f"compress rows --codec {s3}/codes -o here")
        run(f"search {s3}/codes --queries rows/1.parquet --rerank {s3}/rows -o {s3}/hits.parquet")
        run(f"info {s3}/codes --json")
        run(f"merge {s3}/model -o {s3}/merged")
        gpupca.load(f"{s3}/codes").save(f"{s3}/copy")
        assert gpupca.load(f"{s3}/copy").search(X[77], 1)[1].tolist() == [77]
        for line, message in [
            (f"compress rows -o {s3}/codes", "never replaced"),
            (f"add {s3}/codes rows", "change a local copy"),
            (f"remove {s3}/codes 5", "change a local copy"),
            (f"fit rows -o {s3}/rows/0.parquet", "other than a model"),
            (f"transform {s3}/model {s3}/rows -o {s3}/rows/9.parquet", "read as a part of"),
            (f"transform {s3}/model {s3}/scores.parquet -o {s3}/scores.parquet", "replace"),
        ]:
            run(line, 1)
            assert message in capsys.readouterr().err

    def test_a_delta_table(self, s3):
        import deltalake

        for rows, mode in ((X[:50] + 5, "error"), (X[:90], "overwrite")):
            deltalake.write_deltalake("table", pd.DataFrame({"v": list(rows)}), mode=mode)
        fsspec.filesystem("s3").put("table", f"{s3}/table", recursive=True)
        for place in ("table", "table/*.parquet"):
            np.testing.assert_array_equal(everything(f"{s3}/{place}"), X[:90])


@pytest.mark.parametrize(
    "suffix",
    [".npy", ".npz", ".safetensors", ".fvecs", ".fbin", ".h5", ".arrow", ".csv.gz", ".jsonl"],
)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_every_format(http, suffix, has_ranges):
    http.has_ranges = has_ranges
    write(Path(f"a{suffix}"), rows_for(suffix))
    np.testing.assert_array_equal(everything(f"{http.url}/a{suffix}"), everything(f"a{suffix}"))


def test_only_the_column_is_fetched(http):
    for place in ("rows/", "rows", "rows/*.parquet"):
        data, http.sent = gpupca.open(f"{http.url}/{place}", "v"), 0
        np.testing.assert_array_equal(np.concatenate(list(data)), X)
        assert X.nbytes * 0.8 < http.sent < X.nbytes * 1.1


def test_dask_workers_open_their_own_shards(http):
    data = pickle.loads(pickle.dumps(gpupca.open(f"{http.url}/rows/")))
    np.testing.assert_allclose(gpupca.dask.moments(data).mean, X.mean(0, np.float64), 1e-6)


@pytest.mark.parametrize("name", ["rows/", "a.npy", "a.h5"])
def test_a_dropped_connection_is_retried_and_then_reported(http, name):
    if name != "rows/":
        write(Path(name), X)
    http.cuts = 2
    np.testing.assert_array_equal(everything(f"{http.url}/{name}"), X)
    assert not http.cuts
    http.cuts = 1000
    with pytest.raises(ConnectionError, match="could not be reached"):
        everything(f"{http.url}/{name}")


def test_an_object_that_changes_is_refused(http):
    np.save("a.npy", X)
    data, moments = gpupca.open(f"{http.url}/a.npy"), gpupca.Moments()
    http.on_read = Path("a.npy").touch
    with pytest.raises(ValueError, match="has changed"):
        moments.update(data)
    assert not moments.count


@pytest.mark.parametrize("status", [None, 403, 404, 500])
@pytest.mark.parametrize("user", ["user:secret", "secret"])
def test_credentials_are_never_shown_or_stored(http, capsys, status, user):
    http.status, url = status, http.url.replace("//", f"//{user}@")
    run(f"fit {url}/rows/0.parquet?token=secret -o model", bool(status))
    said = "".join(capsys.readouterr())
    assert f"{http.url}/rows/0.parquet" in said
    assert "secret" not in said
    assert status or b"secret" not in Path("model").read_bytes()


def test_a_missing_driver_is_named(monkeypatch):
    def no_driver(*_, **__):
        raise ImportError

    monkeypatch.setattr(fsspec, "url_to_fs", no_driver)
    with pytest.raises(ImportError, match="pip install gcsfs"):
        gpupca.open("gs://bucket/a.npy")


def test_importing_gpupca_loads_no_such_library():
    program = (
        "import sys, gpupca; print({'fsspec', 'deltalake', 'pyarrow', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"set()"
