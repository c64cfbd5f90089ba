"""The dispatch rules as they apply to this machine."""

from collections.abc import Iterator
from typing import Any

from gpupca.backends import dispatch
from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cuda import probe
from gpupca.backends.cuda.backend import CudaBackend
from gpupca.backends.cuda.paths import PATH_NAMES
from gpupca.base.dtypes import FLOAT32
from gpupca.inputs import Matrix

EXAMPLES = ((4_000_000, 1024), (4096, 1024), (4_000_000, 32))


def cards() -> list[str]:
    """Each GPU that works."""
    found = map(probe.find, range(probe.count_cards()))
    return [f"{gpu.name}: {gpu.card.model}" for gpu in found if isinstance(gpu, CudaBackend)]


def describe(device: str) -> dict[str, Any]:
    """The backend that a large job would run on, why, and what its card would do."""
    order = dispatch.effective(dispatch.check_device(device))
    backend = dispatch.for_fitting(device, None, dispatch.MIN_GPU_PRODUCTS)
    if order != "auto":
        reason = "as ordered" if order == device else f"since GPUPCA_DEVICE={order}"
    elif isinstance(backend, CudaBackend):
        reason = (
            f"for data already there, and for host data of {dispatch.MIN_GPU_WIDTH} columns or "
            f"more once rows × columns² reaches {dispatch.MIN_GPU_PRODUCTS:.0e}"
        )
    else:
        reason = f"since {probe.find(None)}"
    card = _card(backend) if isinstance(backend, CudaBackend) else None
    return {"backend": backend.name, "reason": reason, "card": card}


def _card(gpu: CudaBackend) -> dict[str, Any]:
    with gpu.scope():
        paths = {f"{n:,} × {d:,}": gpu.paths.choose(n, d, FLOAT32, "auto") for n, d in EXAMPLES}
    return {
        "model": gpu.card.model,
        "capability": ".".join(map(str, gpu.card.capability)),
        "memory_bytes": gpu.card.memory,
        "paths": {f"{shape} float32": PATH_NAMES[path] for shape, path in paths.items()},
        "slicing_fault": gpu.paths.fault,
    }


def in_words(described: dict[str, Any]) -> Iterator[str]:
    yield f"backend: {described['backend']}, {described['reason']}"
    if card := described["card"]:
        size = f"{card['memory_bytes'] / 2**30:.0f} GiB"
        yield f"card: {card['model']}, capability {card['capability']}, {size}"
        yield from (f"path for {rows}: {path}" for rows, path in card["paths"].items())
        if card["slicing_fault"]:
            yield f"the sliced path is off: {card['slicing_fault']}"


def describe_for(tensor: Matrix, device: str) -> str:
    """What would work on a tensor that is on a GPU, and why."""
    backend = dispatch.for_fitting(device, tensor, 0)
    if backend is CPU:
        return "copied to the CPU, as ordered"
    if isinstance(backend, CudaBackend):
        return f"CuPy on {backend.name}"
    return f"PyTorch on {backend.name}, since {probe.find_for_tensors(tensor.gpu or 0)}"
