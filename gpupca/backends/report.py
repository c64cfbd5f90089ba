"""The dispatch rules as they apply to this machine, in words."""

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


def describe(device: str) -> tuple[str, list[str]]:
    """The device that a large job would run on, and why."""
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
    lines = [f"backend: {backend.name}, {reason}"]
    if isinstance(backend, CudaBackend):
        card = backend.card
        capability = ".".join(map(str, card.capability))
        lines.append(f"card: {card.model}, capability {capability}, {card.memory / 2**30:.0f} GiB")
        with backend.scope():
            for n, d in EXAMPLES:
                path = PATH_NAMES[backend.paths.choose(n, d, FLOAT32, "auto")]
                lines.append(f"path for {n:,} × {d:,} float32: {path}")
        if backend.paths.fault:
            lines.append(f"the sliced path is off: {backend.paths.fault}")
    return backend.name, lines


def describe_for(tensor: Matrix, device: str) -> str:
    """What would work on a tensor that is on a GPU, and why."""
    backend = dispatch.for_fitting(device, tensor, 0)
    if backend is CPU:
        return "GPU tensors: copied to the CPU, as ordered"
    if isinstance(backend, CudaBackend):
        return f"GPU tensors: CuPy on {backend.name}"
    return (
        f"GPU tensors: PyTorch on {backend.name}, since {probe.find_for_tensors(tensor.gpu or 0)}"
    )
