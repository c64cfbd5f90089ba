"""doctor: which backend would run, and does it work?"""

import importlib.util
import json
import sys
from functools import partial
from typing import Any

import numpy as np
import typer

import gpupca
from gpupca.backends import report
from gpupca.base.dtypes import HostArray, Precision
from gpupca.bench import machine
from gpupca.cli.common import Device, Json
from gpupca.inputs import ALL, adapt

LIMITS: dict[Precision, float] = {"double": 1e-12, "auto": 5e-5, "fast": 2e-2}
CHECK_SHAPE = (100_000, 256)  # large enough for the CPU and a card to take their usual paths


def doctor(device: Device = "auto", as_json: Json = False) -> None:
    """Show which backend would run and why, and check it against the CPU in float64."""
    show = partial(print, sep="\n", flush=True, file=sys.stderr if as_json else None)
    found: dict[str, Any] = {"machine": machine.facts(), "tensors": None, "checks": []}
    show(*machine.in_words(found["machine"]))
    show(*report.in_words(found := report.describe(device) | found))

    random = np.random.default_rng(0)
    rows = random.standard_normal(CHECK_SHAPE, np.float32).cumsum(axis=1) + np.float32(100)
    expected = np.cov(rows.astype(np.float64), rowvar=False)
    spread, top = np.sqrt(expected.diagonal()), np.linalg.eigvalsh(expected)[:-4:-1]

    def check(where: str, X: Any, device: str, precision: Precision) -> None:
        pca: Any = gpupca.PCA(3, device=device, precision=precision)
        limit, error, passed = LIMITS[precision], None, False
        try:
            gaps = np.abs(pca.fit(X).moments_.covariance(ddof=1) - expected)
            error = float((gaps / np.outer(spread, spread)).max())
            variances = adapt(pca.transform(X)).host(ALL).var(axis=0, ddof=1, dtype=np.float64)
            passed = error <= limit and np.allclose(variances, top, rtol=max(limit, 1e-6), atol=0)
            note = f"error {error:.0e} of {limit:.0e} allowed"
        except Exception as failure:  # a card that fails is the one whose report is most wanted
            note = repr(failure)
        show(f"check on {where}, {precision}: {note}, {'ok' if passed else 'FAILED'}")
        figures = {"error": error, "limit": limit, "passed": passed, "note": note}
        found["checks"].append({"on": where, "precision": precision} | figures)

    for precision in LIMITS:
        check(found["backend"], rows, found["backend"], precision)
    if (tensor := _as_gpu_tensor(rows, found["backend"])) is not None:
        found["tensors"] = report.describe_for(adapt(tensor), device)
        show(f"GPU tensors: {found['tensors']}")
        check("a GPU tensor", tensor, device, "auto")
    if as_json:
        print(json.dumps(found, indent=2))
    raise typer.Exit(0 if all(entry["passed"] for entry in found["checks"]) else 1)


def _as_gpu_tensor(rows: HostArray, device: str) -> Any:
    """None unless PyTorch has a GPU. Tensors bring its stream and allocator, so are checked too."""
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if torch and torch.cuda.is_available():
        return torch.from_numpy(rows).to("cuda" if device == "cpu" else device)
    return None
