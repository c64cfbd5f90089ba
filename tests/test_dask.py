import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

import gpupca
from gpupca import PCA
from gpupca.gather import cluster
from tests.support import reference
from tests.support.files import write
from tests.support.reference import assert_same_fit, correlated

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

# distributed leaves sockets for the garbage collector to close.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def X(rng):
    return correlated(rng, 3000, 6, offset=100)


@pytest.fixture
def in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    workers = distributed.LocalCluster(n_workers=2, processes=True, **options)
    try:
        with distributed.Client(workers, set_as_default=False) as client:
            yield client
            client.wait_for_workers(2, timeout=60)  # closing hangs while a worker is restarting
    finally:
        workers.close(timeout=60)


@pytest.fixture
def on_the_cluster(client):
    # By name: a restarting worker is sent the configuration, and a client in it would not pickle.
    with client.as_current(), dask.config.set(scheduler="dask.distributed"):
        yield


def test_chunks_on_each_backend(backend, in_this_thread, X, rng):
    meta = backend.put(np.empty((0, 0)))
    chunks = [dask.delayed(backend.put)(part) for part in np.split(X, [0, 300, 301, 1500])]
    array = da.concatenate(
        [da.from_delayed(chunk, (np.nan, 6), meta=np.empty((0, 0))) for chunk in chunks]
    )
    pca = PCA(3).fit(array)
    assert_same_fit(pca, PCA(3).fit(X), 1e-12)
    scores = dask.compute(*pca.transform(array).to_delayed().ravel())
    assert {type(chunk) for chunk in scores} == {type(meta)}
    np.testing.assert_allclose(np.concatenate([backend.get(c) for c in scores]), pca.transform(X))


def test_one_pass_and_a_lazy_transform(in_this_thread, X):
    reads = []
    array = da.from_array(X, (100, 6)).map_blocks(
        lambda chunk: reads.append(1) or chunk, meta=X[:0]
    )
    pca = PCA(2)
    scores = pca.fit_transform(array)
    assert (len(reads), scores.shape, scores.dtype) == (30, (3000, 2), np.float64)
    np.testing.assert_allclose(scores.compute(), pca.transform(X), atol=1e-12)
    np.testing.assert_allclose(
        pca.inverse_transform(scores).compute(), pca.inverse_transform(scores.compute())
    )
    assert pca.score(array) == pytest.approx(pca.score(X))


def test_a_task_gives_sums_and_no_rows(X, monkeypatch):
    results, of_rows = [], cluster._of_rows
    monkeypatch.setattr(
        cluster, "_of_rows", lambda *a, **k: results.append(of_rows(*a, **k)) or results[-1]
    )
    with dask.config.set(scheduler="synchronous"):
        gpupca.dask.moments(da.from_array(X, (1000, 6)))
    # A worker holds each result until it is merged, so a pickle's size alone would not show this.
    assert [largest_array(result) for result in results] == [6 * 6] * 3
    assert len(pickle.dumps(results[0])) < 1500


def largest_array(thing):
    """The size of the largest array that `thing` keeps alive."""
    if isinstance(thing, np.ndarray):
        return max(thing.size, largest_array(thing.base))
    return max(map(largest_array, getattr(thing, "__dict__", {}).values()), default=0)


@pytest.mark.slow
def test_weights_split_columns_and_unknown_sizes(on_the_cluster, X, rng):
    array, weights = da.from_array(X, (450, 4)), rng.random(3000)
    assert_same_fit(
        PCA().fit(array, sample_weight=weights), PCA().fit(X, sample_weight=weights), 1e-12
    )
    keep = X[:, 0] > np.median(X[:, 0])
    unknown = array[da.from_array(keep, 450)]
    assert np.isnan(unknown.shape[0])
    pca = PCA(2).fit(unknown)
    assert reference.error(pca.moments_.covariance(), reference.covariance(X[keep])) <= 1e-12
    np.testing.assert_allclose(pca.transform(unknown).compute(), pca.transform(X[keep]), atol=1e-12)
    assert pca.partial_fit(array).n_samples_ == 4500


@pytest.mark.slow
def test_shards_are_read_on_the_workers(on_the_cluster, X, tmp_path, monkeypatch):
    for index, part in enumerate(np.split(X, [0, 500, 900, 2000, 2001])):
        write(tmp_path / f"{index}.npy", part)
    monkeypatch.chdir(tmp_path)
    data = gpupca.open(".")
    monkeypatch.setattr(np, "memmap", None)  # so that this process cannot read them
    assert reference.error(gpupca.dask.moments(data).covariance(), reference.covariance(X)) <= 1e-12


def test_bad_row_is_named(in_this_thread, X):
    pca = PCA(2).fit(X)
    X[1234, 0] = np.nan
    array = da.from_array(X, (500, 6))
    for call in (PCA().fit, lambda array: pca.transform(array).compute(), gpupca.covariance):
        with pytest.raises(ValueError, match="row 1,234 holds NaN"):
            call(array)
    with pytest.raises(ValueError, match="3 features"):
        pca.transform(array[:, :3])


@pytest.mark.slow
def test_killing_a_worker_changes_no_bit(on_the_cluster, X, tmp_path):
    marker = str(tmp_path / "killed")

    def die_once(chunk, block_id=None):
        if block_id == (17, 0) and not os.path.exists(marker):
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    array = da.from_array(X, (100, 6))
    survived = PCA().fit(array.map_blocks(die_once, meta=X[:0]))
    assert os.path.exists(marker)
    assert survived.n_samples_ == 3000
    np.testing.assert_array_equal(survived.components_, PCA().fit(array).components_)


@pytest.mark.parametrize(
    "use",
    [
        lambda A: gpupca.covariance(A),
        lambda A: PCA(2).fit(np.eye(4)).transform(A, out=np.empty((400, 2))),
    ],
)
def test_what_all_chunks_need_is_computed_once(rng, use):
    def load(chunk):
        reads.append(len(chunk))
        return chunk

    X, reads = rng.standard_normal((400, 4)), []
    A = da.from_array(X, (10, 4)).map_blocks(load, meta=X[:0])
    with dask.config.set(scheduler="sync"):
        np.testing.assert_allclose(use(A - A.mean(0)), use(X - X.mean(0)), atol=1e-12)
        assert len(reads) == 80
        reads.clear()
        next(gpupca.inputs.as_rows(A + 1).batches())
        assert len(reads) == 1


@pytest.mark.slow
def test_chunks_in_turn_on_a_cluster(on_the_cluster, X):
    A = da.from_array(X, (len(X) // 8, 3)).persist()
    np.testing.assert_allclose(gpupca.covariance(A / A.std(0)), np.corrcoef(X.T), atol=1e-5)
