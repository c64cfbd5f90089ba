"""What the GPU benchmark measures."""

import functools
import importlib
import importlib.util
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gpupca
from benchmarks.gpu_timing import Timer, chunks, gaussian_rows, true_covariance
from gpupca.backends import dispatch
from gpupca.backends.cuda.paths import PATH_NAMES
from gpupca.backends.torch.backend import on_device
from gpupca.base.dtypes import named
from gpupca.torch import PCALayer
from tests.support import reference

DTYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "float64")
PRECISIONS = ("auto", "fast", "double")
SWEEPS = {
    "sliced_tile_rows": (8192, 16384, 32768, 65536),
    "double_tile_rows": (1024, 2048, 4096, 8192),
    "panel_columns": (128, 256, 512, 1024, 8192),
    "segment_rows": (128, 256, 512, 1024, 2048),
    "scratch_bytes": (256 << 20, 512 << 20, 960 << 20),
    "transfer_bytes": (8 << 20, 16 << 20, 32 << 20, 64 << 20, 128 << 20),
    "map_bytes": (32 << 20, 64 << 20, 256 << 20, 512 << 20),
}


class Benchmark:
    """Each method yields records, with times in milliseconds."""

    def __init__(self, gpu, tiny):
        self.gpu, self.xp, self.timer = gpu, gpu.xp, Timer(gpu, 1 if tiny else 3)
        self.widths = (16, 8) if tiny else (1024, 128, 384, 4096)  # the headline first
        self.batches = (256,) if tiny else (256, 4096)
        # The usual recipe needs room for a centred copy, and torch for another.
        self.values = 9600 if tiny else min(4_096_000_000, gpu.card.memory // 20)

    def rows(self, d, dtype="float32", share=1):
        n = min(self.values // d, 8_000_000) // share
        return gaussian_rows(self.xp, max(n, 300), d, named(dtype))

    def recipe(self, X):
        """cuML's method."""
        X = X.astype(np.float32, copy=False)
        # The mean as a product, since CuPy's own is slow on a tall array.
        centred = X - self.xp.full(len(X), 1 / len(X), np.float32) @ X
        return centred.T @ centred / len(X)

    def recipe_fit(self, X):
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            return self.xp.linalg.eigh(self.recipe(X))[0].get()

    def pca(self, X, precision="auto"):
        return gpupca.PCA(min(128, X.shape[1] // 2), device=self.gpu.name, precision=precision)

    def moments(self, X, precision="auto"):
        return gpupca.Moments(self.gpu.name, precision).update(X)

    def tensor(self, X):
        return torch.from_dlpack(X) if torch.cuda.is_available() else torch.from_numpy(X.get())

    def free(self):
        self.xp.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()

    def baseline(self, job, name, function, our_ms, facts=lambda _: {}):
        """A record of its own, made after ours are written, so that its failure loses no other."""
        record = {"job": job, "baseline": name}
        try:
            self.free()
            ms, results = self.timer.race({name: function})
            speed = ms[name] / our_ms
            return record | {"time": ms[name], "our speed over it": speed} | facts(results[name])
        except Exception as error:  # each library fails with a class of its own
            return record | {"failed": repr(error)}

    def fits(self, d, dtype, share):
        X = self.rows(d, dtype, share)
        job, truth, ours = f"fit {len(X):,} × {d:,} {dtype}", true_covariance(X), {}
        for p in PRECISIONS:
            ours[p], results = self.timer.race(
                {
                    "covariance": lambda p=p: self.moments(X, p),
                    "fit": lambda p=p: self.pca(X, p).fit(X),
                }
            )
            yield {
                "job": f"{job}, {p}",
                "path": PATH_NAMES[self.gpu.paths.choose(len(X), d, X.dtype, p)],
                **ours[p],
                "error": reference.error(results["covariance"].covariance(), truth),
                "allowed error": reference.limit(X.dtype, p),
                "stages": self.timer.stages(lambda p=p: self.pca(X, p).fit(X)),
            }

        def its_error(covariance):
            return {"its error": reference.error(covariance.get(), truth)}

        job, k, words = f"{job}, auto", self.pca(X).n_components, chunks(X.view(np.int32))
        covariance, fit = ours["auto"].values()
        yield self.baseline(job, "one read", lambda: [chunk.max() for chunk in words], covariance)
        yield self.baseline(job, "recipe covariance", lambda: self.recipe(X), covariance, its_error)
        yield self.baseline(job, "recipe fit", lambda: self.recipe_fit(X), fit)
        if dtype != "float32":
            return
        yield self.baseline(
            job, "torch.pca_lowrank", lambda: torch.pca_lowrank(self.tensor(X), k)[1].cpu(), fit
        )
        if importlib.util.find_spec("cuml"):
            yield self.baseline(
                job, "cuML", lambda: importlib.import_module("cuml").PCA(n_components=k).fit(X), fit
            )

    def in_batches(self, d, size):
        X = gaussian_rows(self.xp, size * min(200, self.values // (d * size)), d, np.float32)
        batches = [X[start : start + size] for start in range(0, len(X), size)]
        tensors, layer = [self.tensor(batch) for batch in batches], PCALayer(d, 4)
        mask, pca = self.tensor(self.xp.arange(size) % 4), self.pca(X).fit(X)
        ms, results = self.timer.race(
            {
                "Moments": lambda: self.moments(batches),
                "PCALayer": lambda: [layer.update(tensor) for tensor in tensors],
                "masked PCALayer": lambda: [layer.update(tensor, mask) for tensor in tensors],
                "transform": lambda: [pca.transform(batch) for batch in batches],
                "whole": lambda: self.moments(X),
            }
        )
        yield {
            "job": f"{len(batches)} batches of {size:,} × {d:,}",
            "path": PATH_NAMES[self.gpu.paths.choose(size, d, X.dtype, "auto")],
            **{f"{name} per batch": t / len(batches) for name, t in ms.items()},
            "error": reference.error(results["Moments"].covariance(), true_covariance(X)),
            "allowed error": reference.LIMITS["auto"],
        }

    def without_cupy(self, d):
        """PyTorch's backend, on the same card."""
        X = self.rows(d, share=8)
        tensor, pca = self.tensor(X), self.pca(X).fit(X)
        batches, layer = tensor.split(self.batches[-1])[:50], PCALayer(d, 4)
        jobs = {
            "covariance": lambda: self.moments(tensor),
            "fit": lambda: self.pca(X).fit(tensor),
            "transform": lambda: pca.transform(tensor),
            f"{len(batches)} layer updates": lambda: [layer.update(batch) for batch in batches],
        }
        cupy_ms, _ = self.timer.race(jobs)
        with mock.patch.object(dispatch, "_gpu", return_value=on_device(tensor.device)):
            ms, results = self.timer.race(jobs)
        torch.cuda.empty_cache()
        yield {
            "job": f"PyTorch's backend, {len(X):,} × {d:,}",
            **ms,
            "time over CuPy's": {name: t / max(cupy_ms[name], 1e-9) for name, t in ms.items()},
            "error": reference.error(results["covariance"].covariance(), true_covariance(X)),
            "allowed error": reference.LIMITS["auto"],
        }

    def from_host(self, d):
        device = self.rows(d, share=8)
        X, pca = device.get(), self.pca(device).fit(device)
        job = f"from the host, {len(X):,} × {d:,}"
        out = np.zeros((len(X), pca.n_components_), np.float32)
        ms, results = self.timer.race(
            {"fit": lambda: self.pca(X).fit(X), "transform": lambda: pca.transform(X, out=out)}
        )
        yield {"job": job, **ms, **self.checked(results["fit"], true_covariance(device))}

        @functools.cache
        def pinned():
            return importlib.import_module("cupyx").empty_pinned(X.shape, X.dtype)

        def copy():
            device.set(pinned())
            self.xp.cuda.Device().synchronize()

        yield self.baseline(job, "pinned copy", copy, ms["fit"])
        on_cpu = self.pca(X).set_params(device="cpu")
        yield self.baseline(job, "fit on the CPU", lambda: on_cpu.fit(X), ms["fit"])

    def from_files(self, d, write):
        """They were just written, so are read from the system's cache."""
        X = self.rows(d, share=16)
        with tempfile.TemporaryDirectory() as folder:
            parts = enumerate(np.array_split(X.get(), 4))
            files = [write(Path(folder, str(number)), part) for number, part in parts]
            job = f"from {files[0].suffix} files, {len(X):,} × {d:,}"
            ms, results = self.timer.race({"fit": lambda: self.pca(X).fit(gpupca.open(files))})
            yield {"job": job, **ms, **self.checked(results["fit"], true_covariance(X))}
            yield self.baseline(
                job, "reading alone", lambda: sum(map(len, gpupca.open(files))), ms["fit"]
            )

    def checked(self, pca, truth):
        error = reference.error(pca.moments_.covariance(), truth)
        return {"error": error, "allowed error": reference.LIMITS["auto"]}

    def transform(self, d, dtype):
        X = self.rows(d, dtype, share=2)
        job, pca = f"transform {len(X):,} × {d:,} {dtype}", self.pca(X).fit(X)
        ms, results = self.timer.race({"time": lambda: pca.transform(X)})
        yield {
            "job": job,
            **ms,
            "error": score_error(results["time"], X, pca),
            "allowed error": reference.LIMITS["auto"],
        }
        mean, W = (self.xp.asarray(a.astype(np.float32)) for a in (pca.mean_, pca.components_.T))
        yield self.baseline(job, "bare product", lambda: (X - mean) @ W, ms["time"])

    def index(self, d):
        X, size = self.rows(d, share=16), max(8, d // 8)
        clusters = min(1024, len(X) // 64)
        ms, results = Timer(self.gpu, 1).race(  # it takes seconds
            {"Index.fit": lambda: gpupca.Index.fit(X, size, clusters=clusters)}
        )
        hits = results["Index.fit"].search(X[:20].get(), 1)[1]
        yield {
            "job": f"index of {len(X):,} × {d:,} in {size} bytes and {clusters:,} clusters",
            **ms,
            "error": float(np.mean(hits[:, 0] != np.arange(20))),  # rows that miss themselves
            "allowed error": 0.1,
        }

    def codes(self, d):
        X = self.rows(d, share=4)
        codec = gpupca.Codec.fit(X, d // 8, device=self.gpu.name, clusters=None)
        codes, queries = codec.encode(X), X[: min(1000, len(X) // 100)]
        ms, results = self.timer.race(
            {
                "encode": lambda: codec.encode(X),
                "decode": lambda: codec.decode(codes),
                "search of one": lambda: codec.search(queries[:1], codes),
                f"search of {len(queries):,}": lambda: codec.search(queries, codes),
            }
        )
        query = queries[0].get().astype(np.float64)
        cosines = results["decode"] @ self.xp.asarray(np.float32(query / np.linalg.norm(query)))
        best = np.sort(cosines.get())[:-11:-1]
        yield {
            "job": f"codes of {len(X):,} × {d:,} in {d // 8} bytes",
            **ms,
            "error": float(np.abs(results["search of one"][0].get() - best).max()),
            "allowed error": reference.LIMITS["auto"],
        }

    def sweep(self, d):
        X, card = self.rows(d, share=2), self.gpu.card
        host, pca, default = X[: len(X) // 4].get(), self.pca(X).fit(X), card.tuning
        jobs = {
            "double_tile_rows": lambda: self.moments(X, "double"),
            "transfer_bytes": lambda: self.moments(host),
            "map_bytes": lambda: pca.transform(X)[:300].copy(),
        }
        whole, part = true_covariance(X), true_covariance(X[: len(host)])

        def error(name, answer):
            if name == "map_bytes":
                return score_error(answer, X, pca)
            return reference.error(answer.covariance(), part if name == "transfer_bytes" else whole)

        for name, values in SWEEPS.items():

            def tuned(value, name=name):
                card.tuning = replace(default, **{name: value})
                answer = jobs.get(name, lambda: self.moments(X))()
                card.tuning = default
                return answer

            ms, answers = self.timer.race({str(v): functools.partial(tuned, v) for v in values})
            yield {
                "job": f"sweep of {name}, d={d:,}",
                "default": str(getattr(default, name)),
                **ms,
                "error": np.max([error(name, answer) for answer in answers.values()]),
                "allowed error": reference.LIMITS["auto"],
            }

    def jobs(self, sweep):
        """The most wanted first, in case time runs out."""
        if sweep:
            return [self.sweep(d) for d in self.widths]
        (first, *others), has_pyarrow = self.widths, importlib.util.find_spec("pyarrow")
        return [
            self.fits(first, "float32", 1),
            self.fits(first, "bfloat16", 1),
            self.from_host(first),
            self.from_files(first, write_npy),
            *([self.from_files(first, write_parquet)] if has_pyarrow else []),
            self.index(first),
            *(self.fits(d, "float32", 1) for d in others),
            self.codes(first),
            self.without_cupy(first),
            *(self.transform(first, dtype) for dtype in DTYPES[:2]),
            *(self.in_batches(d, size) for d in self.widths for size in self.batches),
            *(self.fits(d, dtype, 4) for d in self.widths for dtype in DTYPES[1:]),
        ]


def score_error(scores, X, pca):
    expected = (X[:300].get().astype(np.float64) - pca.mean_) @ pca.components_.T
    return np.abs(scores[:300].get() - expected).max() / expected.std()


def write_npy(stem, rows):
    np.save(path := stem.with_suffix(".npy"), rows)
    return path


def write_parquet(stem, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])})
    pq.write_table(table, path := stem.with_suffix(".parquet"))
    return path
