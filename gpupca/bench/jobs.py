"""The jobs that are timed: who does each, and how wrong an answer is."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import gpupca
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, Floats, HostArray
from gpupca.base.ranges import slices
from gpupca.bench import peers
from gpupca.bench.rows import sample, true_variances, variance_error, widened

Run = Callable[[Any], Any]  # from rows to an answer


class Contender(NamedTuple):
    run: Run
    place: Callable[[HostArray], Any] = np.asarray  # where it wants the rows; this is not timed
    device: str = "cpu"  # where that is
    method: str = ""


class Job(NamedTuple):
    title: str
    contenders: dict[str, Contender]
    error: Callable[[Any], float]
    error_is: str = "the largest relative error of a variance, against float64"


def fit(X: HostArray, k: int, backends: Sequence[Backend] = (CPU,)) -> Job:
    def ours(device: str, rows: Any) -> Floats:
        return gpupca.PCA(k, device=device).fit(rows).explained_variance_

    found, (default, *exact) = dict(_ours(ours, backends)), peers.solvers(len(X), X.shape[1], k)
    found["scikit-learn default"] = Contender(partial(peers.by_scikit_learn, k), method=default)
    for name in exact:
        found[f"scikit-learn {name}"] = Contender(partial(peers.by_scikit_learn, k, solver=name))
    if find_spec("faiss"):
        found["faiss"] = Contender(partial(peers.by_faiss, k), method="PCAMatrix")
    found |= _pytorch(partial(peers.by_loop, k, 1 << 16), backends)
    if (card := backends[-1]) is not CPU and find_spec("cuml"):  # it would copy rows into columns
        place = partial(_placed, card, change=lambda X: np.asfortranarray(widened(X)))
        found["cuML"] = Contender(partial(peers.by_cuml, k), place, card.name)
    truth = cache(partial(true_variances, X, k))
    return Job(f"fit, k={k}", found, lambda answer: variance_error(answer, truth()))


def stream(X: HostArray, k: int, backends: Sequence[Backend] = (CPU,), batch: int = 256) -> Job:
    def ours(device: str, rows: Array) -> Floats:
        pca = gpupca.PCA(k, device=device)
        for span in slices(len(rows), batch):
            pca.partial_fit(rows[span])
        return pca.explained_variance_

    loop = partial(peers.by_loop, k, batch)
    found = dict([*_ours(ours, backends), ("NumPy", Contender(loop)), *_pytorch(loop, backends)])
    return Job(f"stream in batches of {batch:,}, k={k}", found, fit(X, k).error)


def transform(X: HostArray, k: int, backends: Sequence[Backend] = (CPU,)) -> Job:
    """All apply one model. The answer is a sample of the scores, whose copy waits for a card."""
    from sklearn.decomposition import PCA

    model, theirs = gpupca.PCA(k, device="cpu").fit(X[: max(k, 20_000)]), PCA()
    models = {each.name: model.truncate(k).set_params(device=each.name) for each in backends}
    for name in ("mean_", "components_", "explained_variance_"):
        setattr(theirs, name, getattr(model, name).astype(widened(X[:1]).dtype))

    def by_torch(rows: Any) -> HostArray:
        mean, W = (peers.as_tensor(rows.device, a) for a in (theirs.mean_, theirs.components_))
        return sample((W @ -mean).addmm(rows.to(W.dtype), W.T))

    def error(answer: HostArray) -> float:
        truth = (sample(X).astype(np.float64) - model.mean_) @ model.components_.T
        return float(np.abs(answer - truth).max() / (truth.std() or 1.0))

    found = dict(_ours(lambda device, rows: sample(models[device].transform(rows)), backends))
    found["scikit-learn"] = Contender(lambda rows: sample(theirs.transform(widened(rows))))
    found |= _pytorch(by_torch, backends)
    meaning = "the largest error of a score, over the scores' deviation, against float64"
    return Job(f"transform, k={k}", found, error, meaning)


def compress(X: HostArray, k: int, backends: Sequence[Backend] = (CPU,)) -> Job:
    """A codec is fitted, and the rows encoded. The answer is a way to decode, and the codes."""
    from sklearn.preprocessing import normalize

    def ours(device: str, rows: Array, clusters: Any = "auto") -> tuple[Run, HostArray]:
        codec = gpupca.Codec.fit(rows, k, device=device, clusters=clusters)
        return codec.decode, sample(codec.encode(rows), len(rows))

    def error(answer: tuple[Run, HostArray]) -> float:
        truth, scores = units[asked] @ units.T, units[asked] @ normalize(answer[0](answer[1])).T
        truth[range(len(asked)), asked] = scores[range(len(asked)), asked] = -np.inf
        hits = np.take_along_axis(truth, np.argsort(-scores)[:, :10], axis=1)
        return float(np.mean(hits < np.sort(truth)[:, [-hits.shape[1]]]))  # a tie is no miss

    units, asked = normalize(widened(X)), np.arange(0, len(X), max(1, len(X) // 200))
    found, first = dict(_ours(ours, backends)), backends[0].name
    found[f"gpupca {first} no clusters"] = Contender(partial(ours, first, clusters=None))
    for name in peers.faiss_codecs(X.shape[1], k) if find_spec("faiss") else ():
        found[f"faiss {name}"] = Contender(partial(peers.by_faiss_codec, name), lambda _: units)
    meaning = "the share of a row's 10 nearest others, by cosine, that the decoded rows miss"
    meaning += "\n  faiss's OPQ would miss fewer than its PQ, but takes minutes, so is not run"
    return Job(f"compress to {k} bytes", found, error, meaning)


JOBS = {job.__name__: job for job in (fit, stream, transform, compress)}


def _ours(run: Callable[..., Any], backends: Sequence[Backend]) -> Iterator[tuple[str, Contender]]:
    for backend in backends:
        name, own = f"gpupca {backend.name}", partial(run, backend.name)
        yield name, Contender(own, partial(_placed, backend), backend.name)
        if backend is not CPU:
            yield f"{name} from host", Contender(own)


def _pytorch(run: Run, backends: Sequence[Backend]) -> Iterator[tuple[str, Contender]]:
    for device in ("cpu", backends[-1].name) if find_spec("torch") else ():
        yield f"PyTorch {device}", Contender(run, partial(peers.as_tensor, device), device)


def _placed(backend: Backend, X: HostArray, change: Run = np.asarray) -> Array:
    with backend.scope():
        return backend.to_device(change(X))
