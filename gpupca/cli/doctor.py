"""doctor: which backend would run, and does it work?"""

import numpy as np
import typer

import gpupca
from gpupca.backends import report
from gpupca.bench import machine
from gpupca.cli.common import Device
from gpupca.dtypes import Precision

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
    spread, passed = np.sqrt(expected.diagonal()), True
    top = np.linalg.eigvalsh(expected)[:-4:-1]
    for precision, limit in LIMITS.items():
        pca = gpupca.PCA(3, device=chosen, precision=precision).fit(rows)
        assert pca.moments_ is not None
        found = pca.moments_.covariance(ddof=1)
        error = np.abs((found - expected) / np.outer(spread, spread)).max()
        variances = pca.transform(rows).var(axis=0, ddof=1, dtype=np.float64)
        good = error <= limit and np.allclose(variances, top, rtol=max(limit, 1e-6), atol=0)
        passed &= bool(good)
        verdict = "ok" if good else "FAILED"
        print(
            f"check on {chosen}, {precision}: error {error:.0e} of {limit:.0e} allowed, {verdict}"
        )
    if not passed:
        raise typer.Exit(1)
