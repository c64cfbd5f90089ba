"""URLs, against an S3 server and an HTTP server on 127.0.0.1. conftest.py keeps clients there."""

import base64
import email.utils
import gzip
import pickle
import subprocess
import sys
import time
import traceback
import zlib
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import gpupca
from gpupca import PCA, cli
from gpupca.io import remote
from gpupca.io.paths import located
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
        fsspec.filesystem("s3").put("table", f"{s3}/t=1", recursive=True)
        for place in ("t=1", "t=1/*.parquet", "t*/**/*.parquet"):
            np.testing.assert_array_equal(everything(f"{s3}/{place}"), X[:90])
        with pytest.raises(ValueError, match="no current rows"):
            gpupca.open([f"{s3}/t=1/{file.name}" for file in Path("table").glob("*.parquet")])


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


@pytest.mark.parametrize(
    "form",
    [
        "me:a secret@{}/no.npy",
        "me:a/secret@{}/no.npy",
        "me:a@secret@{}/no.npy",
        "{}/no.npy?secret",
        "{}/no.npy#secret",
        "{}/no/*.npy?a=secret",
        "me:secret@{}x/no.npy",
    ],
)
def test_a_token_of_any_form_is_in_no_traceback(http, capsys, form):
    url = "http://" + form.format(http.url.removeprefix("http://"))
    with pytest.raises(OSError, match=r"127\.0\.0\.1:\d+x?/no") as caught:
        gpupca.open(url)
    assert "secret" not in "".join(traceback.format_exception(caught.value))
    for misplaced in (
        ["fit", "rows", "-o", "m", "-k", url],
        ["info", "m", url],
        [f"--version={url}"],
    ):
        assert cli.run(misplaced)
        assert "secret" not in capsys.readouterr().err


def test_a_password_reaches_the_server_but_no_pickle_or_task(http):
    import dask

    def schedule(graph, keys, **_):
        pytest.fail("a task would hold the URL")

    wanted = "Basic " + base64.b64encode(b"me:a b/c@d").decode()
    http.answer = lambda request: request.headers["Authorization"] != wanted and (401, {}, b"")
    data = gpupca.open(http.url.replace("//", "//me:a b/c@d@") + "/rows/")
    with dask.config.set(scheduler=schedule):
        assert gpupca.dask.moments(data).count == len(X)
    for holder in (data, data.paths):
        with pytest.raises(TypeError, match="a pickle would give away"):
            pickle.dumps(holder)


@pytest.mark.parametrize("status", [403, 404])
def test_an_archive_that_cannot_be_had_gives_no_password_away(http, status):
    http.answer = lambda _: (status, {}, b"")
    with pytest.raises((OSError, ValueError)) as caught:
        gpupca.open("zip://a.npy::" + http.url.replace("//", "//me:secret@") + "/no.zip")
    assert "secret" not in str(caught.value)


def test_a_mistyped_url_is_not_quoted(http):
    for start in (" ", "simplecache::"):
        with pytest.raises(ValueError, match=r"^a URL has to start with its scheme[^?]*$"):
            gpupca.open(f"{start}{http.url}/a.npy?secret")


def test_a_url_is_no_path_and_is_never_downloaded_as_one(http):
    [url] = gpupca.open(f"{http.url}/rows/0.parquet").paths
    with pytest.raises(TypeError):
        Path(url)


def test_a_signature_is_sent_unchanged_even_through_a_redirect(http):
    def answer(request):
        if request.path == "/to.npy?id=a%2fb%7E":
            return 302, {"Location": signed}, b""
        return request.path != signed and (403, {}, b"")

    np.save("a~ é.npy", X)
    signed, http.answer = "/a%7E%20%C3%A9.npy?key=a%2Fb&sum=c%3d+", answer
    for path in (signed, signed.replace("%20%C3%A9", " é"), "/to.npy?id=a%2fb%7E"):
        np.testing.assert_array_equal(everything(http.url + path), X)


@pytest.mark.parametrize("as_date", [False, True])
def test_a_busy_server_is_left_alone_as_long_as_it_asks(http, monkeypatch, as_date):
    def answer(_):
        after = email.utils.formatdate(time.time() + seconds) if as_date else seconds
        return sum(slept) < 40 and (503, {"Retry-After": after}, b"")

    slept, seconds, http.answer = [], 9, answer
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=slept.append))
    assert len(everything(f"{http.url}/rows/0.parquet")) == 2000
    assert 7 < min(slept) <= max(slept) <= 9
    slept[:], seconds = [], 3000
    with pytest.raises(ConnectionError, match=r"HTTP 503; try again in [23],\d+ s"):
        gpupca.open(f"{http.url}/rows/0.parquet")
    assert not slept


@pytest.mark.parametrize("name", ["a.npy", "a.parquet", "a.csv"])
def test_content_encoding_is_undone(http, name):
    packed = gzip.compress(write(Path(name), X[:50]).read_bytes())
    http.answer = lambda _: (200, {"Content-Encoding": "gzip"}, packed)
    np.testing.assert_array_equal(everything(f"{http.url}/{name}"), X[:50])


def test_other_encodings_are_undone_and_a_cut_one_is_refused(http, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", ())
    plain, packer = write(Path("a.csv"), X[:50]).read_bytes(), zlib.compressobj(wbits=31)
    http.answer = lambda _: (200, {"Content-Encoding": "deflate"}, zlib.compress(plain))
    np.testing.assert_array_equal(everything(f"{http.url}/a.csv"), X[:50])
    cut = packer.compress(plain) + packer.flush(zlib.Z_SYNC_FLUSH)
    http.answer = lambda _: (200, {"Content-Encoding": "gzip"}, cut)
    with pytest.raises(ConnectionError, match="cut short"):
        everything(f"{http.url}/a.csv")


def test_a_session_in_the_path_is_not_shown(http):
    with pytest.raises(FileNotFoundError, match=r"/lost\.npy$"):
        gpupca.open(f"{http.url}/lost.npy;jsessionid=hush")


def test_a_file_url_does_not_replace_its_input(capsys):
    gpupca.PCA(2).fit(X).save("m.safetensors")
    before = (path := write(Path("a.npy"), X).absolute()).read_bytes()
    run(f"transform m.safetensors a.npy -o {path.as_uri()} --force", 1)
    assert "would replace the input" in capsys.readouterr().err
    assert path.read_bytes() == before


def test_only_silence_times_out(http, monkeypatch):
    def trickle(request):
        request.reply(200, len(body))
        for at in range(len(body) * (request.command == "GET")):
            time.sleep(pause)
            request.wfile.write(body[at : at + 1])
        raise ConnectionError  # which ends the reply

    monkeypatch.setattr("gpupca.io.web.SILENCE", 0.3)
    monkeypatch.setattr(remote, "PAUSES", ())
    monkeypatch.setattr(fsspec.get_filesystem_class("http"), "cachable", False)
    body, pause, http.answer = b"0123456789", 0.05, trickle
    assert located(f"{http.url}/a.bin").read_bytes() == body
    pause = 0.6
    with pytest.raises(ConnectionError, match="Timeout"):
        located(f"{http.url}/a.bin").read_bytes()


@pytest.mark.parametrize(
    ("links", "message"),
    [
        (
            [
                "?C=N;O=D",
                "../",
                "0.parquet",
                "/rows/%30.parquet",
                "{}/rows/1.parquet#a",
                "./2.parquet",
            ],
            None,
        ),
        (["0.parquet", "?page=2"], "has several pages"),
        (["0.parquet", "?offset=1"], "has several pages"),
        (["0.parquet", "?skip=100"], "has several pages"),
        (["0.parquet", "index2.html'>Next &gt;</a><a href='."], "has several pages"),
        (["0.parquet", "/mirror/1.parquet"], "elsewhere too"),
    ],
)
def test_a_listing_gives_each_shard_once_or_is_refused(http, links, message):
    page = "".join(f"<a href='{link.format(http.url)}'>x</a>" for link in links).encode()
    http.answer = lambda r: r.path == "/rows/" and (200, {"Content-Type": "text/html"}, page)
    with pytest.raises(ValueError, match=message) if message else nullcontext():
        np.testing.assert_array_equal(everything(f"{http.url}/rows/"), X)


def test_a_listing_of_subfolders_odd_names_and_an_empty_row_group(http):
    Path("rows/3 é").mkdir()
    table = pq.read_table("rows/0.parquet")
    with pq.ParquetWriter("rows/3 é/http#1.parquet", table.schema, use_dictionary=False) as writer:
        for part in (table[:5], table[:0], table[5:9]):
            writer.write_table(part)
    for place in ("rows", "**/*.parquet"):
        np.testing.assert_array_equal(everything(f"{http.url}/{place}"), np.r_[X, X[:9]])
    with pytest.raises(ValueError, match="the same file"):
        gpupca.open([f"{http.url}/rows", f"{http.url}/rows/0.parquet?download=1"])


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match="install gcsfs"):
        gpupca.open("gs://bucket/a.npy")


def test_importing_gpupca_loads_no_such_library():
    program = (
        "import sys, gpupca; print({'fsspec', 'deltalake', 'pyarrow', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"set()"
