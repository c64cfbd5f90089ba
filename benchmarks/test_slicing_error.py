"""The sliced path's error at full size, with its kernels run on the host. No times are taken."""

import numpy as np
import pytest

import gpupca
from benchmarks import datasets
from gpupca.backends.cuda import paths
from tests.support import reference, simulator

MADE_UP = ["gaussian", "offset 1,000", "one row 3,000 times the rest"]


@pytest.mark.parametrize("name", ["openai-community/gpt2", *MADE_UP])
def test_simulated_error(report, monkeypatch, name):
    if name in MADE_UP:
        X = reference.hard_sets(np.random.default_rng(0), 400_000, 16)[name]
    else:
        X = np.load(datasets.token_table(name))
    monkeypatch.setattr(paths, "is_worthwhile", lambda *_: True)
    expected, row = reference.covariance(X), {"data": name}
    with simulator.installed():
        for precision in ("auto", "fast"):
            found = gpupca.Moments("cuda", precision).update(X).covariance()
            error = reference.error(found, expected)
            assert error <= reference.LIMITS[precision]
            row[f'`"{precision}"`'] = f"{error:.0e}"
    report("The sliced path's error, simulated", row)
