"""One object, updated from several threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gpupca import PCA, Moments
from gpupca.torch import PCALayer
from tests.support.reference import correlated, covariance, error

# How to make each, add rows, read it in the meantime, and get its moments.
GATHERERS = {
    "Moments": (Moments, Moments.update, lambda m: (m + m).covariance(), lambda m: m),
    "PCA": (lambda: PCA(2), PCA.partial_fit, lambda p: p.components_, lambda p: p.moments_),
    "PCALayer": (
        lambda: PCALayer(32, 2),
        lambda layer, X: layer.update(torch.from_numpy(X)),
        PCALayer.sync,
        lambda layer: layer.to_pca().moments_,
    ),
}


@pytest.fixture(autouse=True)
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("name", GATHERERS)
@pytest.mark.parametrize("size", [100, 10_000], ids=["pooled", "multiplied"])
def test_every_row_counts(rng, name, size):
    make, add, read, moments_of = GATHERERS[name]
    X, gatherer = correlated(rng, 40 * size, 32), make()

    def step(at):
        add(gatherer, X[at * size : (at + 1) * size])
        if at % 5 == 0:
            read(gatherer)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(step, range(40)))
    assert moments_of(gatherer).count == len(X)
    assert error(moments_of(gatherer).covariance(), covariance(X)) <= 1e-12
    np.testing.assert_allclose(moments_of(gatherer).mean, X.mean(axis=0))


FORKING_PROGRAM = """
import os, signal, threading, time, numpy as np, gpupca
X, done = np.random.default_rng(0).random((60_000, 256), np.float32), threading.Event()
def fit():
    while not done.is_set():
        gpupca.PCA(8).fit(X).transform(X)
        gpupca.PCA(8).fit(X[:2000].astype(float))
threading.Thread(target=fit, daemon=True).start()
signal.alarm(60)
for turn in range(15):
    time.sleep(0.017 * (turn % 7))
    if not (child := os.fork()):
        signal.alarm(15)
        gpupca.PCA(8).fit(X[:5000]).transform(X[:5000])
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, f"child {turn} hung"
os._exit(0)
"""


@pytest.mark.slow
def test_a_child_that_is_forked_during_a_fit_can_fit():
    subprocess.run([sys.executable, "-c", FORKING_PROGRAM], check=True)
