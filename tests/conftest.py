import math
import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from gpupca.backends.cuda import paths, probe, sliced
from gpupca.gather.accumulate import Accumulator
from gpupca.gather.doubts import NO_DOUBTS
from gpupca.inputs.tensor import as_numpy
from gpupca.native import kernels
from tests.support import loopback, simulator, torch_backend

loopback.confine()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

REAL = pytest.mark.cuda
CARDS = ["simulated", pytest.param("cuda", marks=REAL)]
# PyTorch's backend is only ever chosen for a GPU, but takes the same steps on CPU tensors.
TORCH = [pytest.param("torch", marks=pytest.mark.slow), pytest.param("torch-gpu", marks=REAL)]
BACKENDS = ["numpy", *CARDS, *TORCH]
# At test sizes a card would choose the double path, so tests marked `sliced` also run with slicing
# forced. One that then never reaches the sliced kernel fails.
SLICING = ["simulated-sliced", pytest.param("cuda-sliced", marks=REAL)]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        slices = metafunc.definition.get_closest_marker("sliced")
        metafunc.parametrize("backend", BACKENDS + (SLICING if slices else []), indirect=True)


def pytest_collection_modifyitems(config, items):
    """Leave out the tests of a card that is absent, and cases that could not be sliced."""
    items[:] = [item for item in items if not (_cannot_slice(item) or _lacks_its_gpu(item))]


def _lacks_its_gpu(item):
    if "torch-gpu" in item.name:
        return not torch.cuda.is_available()
    is_required = os.environ.get("GPUPCA_REQUIRE_CUDA") == "1"
    return item.get_closest_marker("cuda") and not (is_required or probe.count_cards())


def _cannot_slice(item):
    """`sliced(when=f)` keeps the cases for which `f`, given their parameters, is true."""
    marker = item.get_closest_marker("sliced")
    if not (marker and item.callspec.params["backend"].endswith("-sliced")):
        return False
    return not marker.kwargs.get("when", bool)(item.callspec.params)


def pytest_report_header():
    card = "a card" if probe.count_cards() else "no card, so its tests are left out"
    return f"gpupca: kernels {', '.join(kernels.available())}; {card}"


@dataclass
class Place:
    """Where a test's fits run. GPUPCA_DEVICE sends them there; `put` sends the data too."""

    kind: str
    patch: pytest.MonkeyPatch
    skipped: bool = False

    @property
    def device(self):
        return "cpu" if self.kind in ("numpy", "torch") else "cuda:0"

    @property
    def has_cupy(self):
        return self.kind in ("simulated", "cuda")

    @property
    def gpu(self):
        return probe.find(0)

    def put(self, array):
        if self.kind.startswith("torch"):
            return torch_backend.tensor_of(array).to(self.device)
        if self.has_cupy:
            if np.asarray(array).dtype.name == "bfloat16" and not self.gpu.card.has_bfloat16:
                self.skipped = True
                pytest.skip("CuPy 13 has no bfloat16 arrays")
            return sys.modules["cupy"].asarray(array)
        view = array.view()
        view.flags.writeable = False
        return view

    def put_tensor(self, tensor):
        if self.kind == "simulated":
            from tests.support.simulator import tensors

            tensors.pretend_cuda(self.patch)
            return tensor.as_subclass(tensors.CardTensor)
        return tensor.to(self.device)

    def get(self, array):
        if self.kind.startswith("torch"):
            return as_numpy(array.cpu())
        return array if self.kind == "numpy" else array.get()

    def tune(self, **sizes):
        self.patch.setattr(self.gpu.card, "tuning", replace(self.gpu.card.tuning, **sizes))

    def always_slice(self, round_all=True):
        """Test sizes have too few rows for rounding, so would never use the integer products."""
        if round_all:
            self.patch.setattr(sliced, "SHARES", {1: 0, 2: 0})
        most = 10**6 if self.kind == "simulated" else math.inf  # more take minutes to simulate
        self.patch.setattr(paths, "is_worthwhile", lambda _, n, d: paths.MIN_ROWS <= n <= most)


@contextmanager
def _must_slice(place):
    with place.gpu.scope():
        place.gpu.paths._trusted()  # the card's own test run does not count
    calls, chunk_sums = [], sliced.chunk_sums
    place.patch.setattr(sliced, "chunk_sums", lambda *given: calls.append(1) or chunk_sums(*given))
    yield
    assert calls or place.skipped, "this case never reached the sliced kernel"


def _place(name, patch):
    place = Place(name.removesuffix("-sliced"), patch)
    with ExitStack() as stack:
        if place.kind == "simulated":
            stack.enter_context(simulator.installed())
        if place.kind.startswith("torch"):
            torch_backend.choose_always(patch, place.device)
        if place.has_cupy and isinstance(place.gpu, str):
            required = place.kind == "simulated" or os.environ.get("GPUPCA_REQUIRE_CUDA") == "1"
            (pytest.fail if required else pytest.skip)(place.gpu)
        if name.endswith("-sliced"):
            place.always_slice()
            patch.setattr(Accumulator, "_doubts_for", lambda *_: NO_DOUBTS)
            stack.enter_context(_must_slice(place))
        patch.setenv("GPUPCA_DEVICE", place.device)
        yield place
        patch.undo()  # before the stand-in goes, or a test's own patch would put it back


@pytest.fixture
def backend(request, monkeypatch):
    yield from _place(request.param, monkeypatch)


@pytest.fixture
def place(request, monkeypatch):
    """For a test that names its own kinds of `backend`."""
    yield from _place(request.param, monkeypatch)


@pytest.fixture(params=CARDS)
def card(request, monkeypatch):
    yield from _place(request.param, monkeypatch)


@pytest.fixture(params=["simulated"])
def simulated(request, monkeypatch):
    """For tests that look inside the card, or break it."""
    yield from _place(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _no_device_order(monkeypatch):
    monkeypatch.delenv("GPUPCA_DEVICE", raising=False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def without_doubts(monkeypatch):
    """For tests of the rounded products, which float64 would else replace on the hardest rows."""
    monkeypatch.setattr(Accumulator, "_doubts_for", lambda *_: NO_DOUBTS)
