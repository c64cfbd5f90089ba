"""doctor: which backend would run, and does it work?"""

import importlib.util
from typing import Any

import numpy as np
import typer

import gpupca
from gpupca.backends import report
from gpupca.base.dtypes import HostArray, Precision
from gpupca.bench import machine
from gpupca.cli.common import Device
from gpupca.inputs import ALL, adapt

LIMITS: dict[Precision, float] = {"double": 1e-12, "auto": 5e-5, "fast": 2e-2}
CHECK_SHAPE = (100_000, 256)  # large enough for the CPU and a card to take their usual paths


def doctor(device: Device = "auto") -> None:
    """Show which backend would run and why, and check it against the CPU in float64."""
    print(*machine.in_words(machine.facts()), sep="\n")
    chosen, lines = report.describe(device)
    print(*lines, sep="\n")

    random = np.random.default_rng(0)
    rows = random.standard_normal(CHECK_SHAPE, np.float32).cumsum(axis=1) + np.float32(100)
    expected = np.cov(rows.astype(np.float64), rowvar=False)
    passed = [_check(rows, expected, chosen, precision, chosen) for precision in LIMITS]
    if (tensor := _as_gpu_tensor(rows, chosen)) is not None:
        print(report.describe_for(adapt(tensor), device))
        passed.append(_check(tensor, expected, device, "auto", "a GPU tensor"))
    if not all(passed):
        raise typer.Exit(1)


def _as_gpu_tensor(rows: HostArray, device: str) -> Any:
    """None unless PyTorch has a GPU. Tensors bring its stream and allocator, so are checked too."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    return torch.from_numpy(rows).to("cuda" if device == "cpu" else device)


def _check(rows: Any, expected: HostArray, device: str, precision: Precision, where: str) -> bool:
    pca, limit = gpupca.PCA(3, device=device, precision=precision).fit(rows), LIMITS[precision]
    assert pca.moments_ is not None
    spread, top = np.sqrt(expected.diagonal()), np.linalg.eigvalsh(expected)[:-4:-1]
    error = np.abs((pca.moments_.covariance(ddof=1) - expected) / np.outer(spread, spread)).max()
    variances = adapt(pca.transform(rows)).host(ALL).var(axis=0, ddof=1, dtype=np.float64)
    good = error <= limit and np.allclose(variances, top, rtol=max(limit, 1e-6), atol=0)
    verdict = "ok" if good else "FAILED"
    print(f"check on {where}, {precision}: error {error:.0e} of {limit:.0e} allowed, {verdict}")
    return bool(good)
