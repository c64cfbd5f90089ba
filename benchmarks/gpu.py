"""The GPU benchmark. Run it by gpu.sh; it prints as it goes, and keeps a JSON file up to date."""

import argparse
import importlib
import importlib.util
import json
import platform
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gpupca
from benchmarks.gpu_timing import Timer, chunks, gaussian_rows, true_covariance
from gpupca.backends import dispatch
from gpupca.backends.cuda import probe
from gpupca.backends.cuda.paths import PATH_NAMES
from gpupca.backends.torch.backend import on_device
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
        return gaussian_rows(self.xp, max(n, 300), d, np.dtype(dtype))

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

    def fits(self, d, dtype, share):
        X = self.rows(d, dtype, share)
        truth, words = true_covariance(X), chunks(X.view(np.int32))
        contenders = {"one read": lambda: [chunk.max() for chunk in words]}
        contenders["recipe covariance"] = lambda: self.recipe(X)
        contenders["recipe fit"] = lambda: self.recipe_fit(X)
        for p in PRECISIONS:
            contenders[f"{p} covariance"] = lambda p=p: self.moments(X, p)
            contenders[f"{p} fit"] = lambda p=p: self.pca(X, p).fit(X)
        ms, results = self.timer.race(contenders)
        peers = self.peers(X) if dtype == "float32" else {}
        for p in PRECISIONS:
            covariance, fit = ms[f"{p} covariance"], ms[f"{p} fit"]
            yield {
                "job": f"fit {len(X):,} × {d:,} {dtype}, {p}",
                "path": PATH_NAMES[self.gpu.paths.choose(len(X), d, X.dtype, p)],
                "covariance": covariance,
                "fit": fit,
                "error": reference.error(results[f"{p} covariance"].covariance(), truth),
                "allowed error": reference.limit(X.dtype, p),
                "recipe's error": reference.error(results["recipe covariance"].get(), truth),
                "reads of the data": covariance / ms["one read"],
                "speed over recipe covariance": ms["recipe covariance"] / covariance,
                **{
                    f"speed over {name}": t / fit
                    for name, t in ({"recipe fit": ms["recipe fit"]} | peers).items()
                },
                "stages": self.timer.stages(lambda p=p: self.pca(X, p).fit(X)),
            }

    def peers(self, X):
        self.xp.get_default_memory_pool().free_all_blocks()
        k, tensor = self.pca(X).n_components, self.tensor(X)
        contenders = {"torch.pca_lowrank": lambda: torch.pca_lowrank(tensor, k)[1].cpu()}
        if importlib.util.find_spec("cuml"):
            cuml = importlib.import_module("cuml")
            contenders["cuML"] = lambda: cuml.PCA(n_components=k).fit(X).n_components_
        ms = self.timer.race(contenders)[0]
        torch.cuda.empty_cache()
        return ms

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
        pinned = importlib.import_module("cupyx").empty_pinned(X.shape, X.dtype)
        pinned[...] = X
        out = np.zeros((len(X), pca.n_components_), np.float32)
        ms, _ = self.timer.race(
            {
                "pinned copy": lambda: (device.set(pinned), self.xp.cuda.Device().synchronize()),
                "fit": lambda: self.pca(X).fit(X),
                "transform": lambda: pca.transform(X, out=out),
                "NumPy backend's fit": lambda: self.pca(X).set_params(device="cpu").fit(X),
            }
        )
        shares = {
            f"{job} over the copy rate": ms["pinned copy"] / ms[job] for job in ("fit", "transform")
        }
        speed = {"speed over NumPy": ms["NumPy backend's fit"] / ms["fit"]}
        yield {"job": f"from the host, {len(X):,} × {d:,}", **ms, **shares, **speed}

    def transform(self, d, dtype):
        X = self.rows(d, dtype, share=2)
        pca = self.pca(X).fit(X)
        mean, W = (self.xp.asarray(a.astype(np.float32)) for a in (pca.mean_, pca.components_.T))
        ms, results = self.timer.race(
            {"gpupca": lambda: pca.transform(X), "bare": lambda: (X - mean) @ W}
        )
        expected = (X[:300].get().astype(np.float64) - pca.mean_) @ pca.components_.T
        yield {
            "job": f"transform {len(X):,} × {d:,} {dtype}",
            **ms,
            "speed over bare": ms["bare"] / ms["gpupca"],
            "error": np.abs(results["gpupca"][:300].get() - expected).max() / expected.std(),
            "allowed error": reference.LIMITS["auto"],
        }

    def codes(self, d):
        X = self.rows(d, share=4)
        codec = gpupca.Codec.fit(X, d // 8, device=self.gpu.name)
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
            "map_bytes": lambda: pca.transform(X),
        }
        for name, values in SWEEPS.items():

            def tuned(value, name=name):
                card.tuning = replace(default, **{name: value})
                jobs.get(name, lambda: self.moments(X))()
                card.tuning = default

            ms, _ = self.timer.race({str(v): lambda v=v, tuned=tuned: tuned(v) for v in values})
            yield {"job": f"sweep of {name}, d={d:,}", "default": str(getattr(default, name)), **ms}

    def jobs(self, sweep):
        """The most wanted first, in case time runs out."""
        if sweep:
            return [self.sweep(d) for d in self.widths]
        first = self.widths[0]
        return [
            *(self.fits(d, "float32", 1) for d in self.widths),
            self.from_host(first),
            self.codes(first),
            self.without_cupy(first),
            *(self.transform(first, dtype) for dtype in DTYPES[:2]),
            *(self.in_batches(d, size) for d in self.widths for size in self.batches),
            *(self.fits(d, dtype, 4) for d in self.widths for dtype in DTYPES[1:]),
        ]


def show(value):
    if isinstance(value, dict):
        return ", ".join(f"{name}: {show(item)}" for name, item in value.items())
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sweep", action="store_true", help="try other tile and block sizes")
    parser.add_argument("--tiny", action="store_true", help="only check that this program runs")
    parser.add_argument("--seconds", type=float, default=300, help="start no job after this long")
    options = parser.parse_args(arguments)
    if isinstance(gpu := probe.find(None), str):
        raise SystemExit(f"no GPU: {gpu}")
    options.folder.mkdir(parents=True, exist_ok=True)
    versions = {m.__name__: m.__version__ for m in (gpupca, gpu.xp, np, torch)}
    result = {
        "card": gpu.card.model,
        "capability": gpu.card.capability,
        "python": platform.python_version(),
    }
    result |= {"versions": versions, "tuning": vars(gpu.card.tuning), "records": []}
    print(show(result))
    jobs, deadline = Benchmark(gpu, options.tiny).jobs(options.sweep), time.time() + options.seconds
    for done, job in enumerate(jobs, 1):
        for record in job:
            result["records"].append(record)
            print(show(record), flush=True)
        gpu.xp.get_default_memory_pool().free_all_blocks()
        result |= {"jobs not run": len(jobs) - done, "sliced path's fault": gpu.paths.fault}
        path = options.folder / ("sweep.json" if options.sweep else "gpu.json")
        path.write_text(json.dumps(result, indent=1, ensure_ascii=False), "utf-8")
        if time.time() > deadline:
            print(f"out of time, with {len(jobs) - done} jobs not run")
            break
    wrong = [
        r["job"] for r in result["records"] if not r.get("error", 0) <= r.get("allowed error", 0)
    ]
    if wrong or gpu.paths.fault:
        raise SystemExit(f"wrong answers: {wrong or gpu.paths.fault}")


if __name__ == "__main__":
    main()
