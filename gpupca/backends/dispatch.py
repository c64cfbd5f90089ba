"""Which backend runs a job."""

import os
import re
import warnings

from gpupca.backends.cpu.backend import CPU
from gpupca.backends.cuda import probe
from gpupca.backends.protocol import Backend
from gpupca.inputs import Matrix

# Host rows gain from a GPU once there is about a second of multiplying, the cost of starting
# CUDA, and enough of it per row to outweigh the copy.
MIN_GPU_PRODUCTS = 10**11
MIN_GPU_WIDTH = 128

_DEVICE = re.compile(r"auto|cpu|cuda(:\d+)?")
_warned: set[str] = set()


def check_device(device: object, what: str = "device") -> str:
    if not (isinstance(device, str) and _DEVICE.fullmatch(device)):
        raise ValueError(f"{what} must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    return device


def effective(device: str) -> str:
    """`device`, with GPUPCA_DEVICE in the place of "auto"."""
    if device == "auto" and (chosen := os.environ.get("GPUPCA_DEVICE")):
        return check_device(chosen.strip().lower(), "GPUPCA_DEVICE")
    return device


def for_fitting(device: str, rows: Matrix | None, products: int, current: Backend = CPU) -> Backend:
    """The backend for a job of `products` multiplications; an order that cannot be met raises."""
    refuse_capture(rows)
    device = effective(device)
    if device == "cpu":
        return CPU
    if device == "auto":
        return _automatic(rows, products, current)
    if device == "cuda" and current is not CPU and (rows is None or rows.gpu is None):
        return current
    found = _gpu(_index(device, rows), rows)
    if not isinstance(found, str):
        return found
    if current.name == device:  # PyTorch holds the sums so far
        return current
    raise RuntimeError(f"device={device!r} needs a working GPU, but {found}")


def for_applying(device: str, rows: Matrix | None, products: int) -> Backend:
    """As `for_fitting`, but a fitted model works anywhere, and GPU rows stay where they are."""
    refuse_capture(rows)
    device = effective(device)
    if device == "cpu":
        return CPU
    if device == "auto" or (rows is not None and rows.gpu is not None):
        return _automatic(rows, products, CPU)
    return _gpu_or_cpu(_index(device, rows))


def would_use_gpu(device: str, rows: Matrix | None, products: int) -> bool:
    """For a plan's estimates. Unlike `for_fitting`, it does not start a card to find out."""
    if effective(device) != "auto":
        return effective(device) != "cpu"
    is_there = rows is not None and rows.gpu is not None
    return is_there or (products >= MIN_GPU_PRODUCTS and probe.count_cards() > 0)


def working(device: str) -> list[Backend]:
    """Every backend that works here, or only the one that `device` orders."""
    if effective(check_device(device)) != "auto":
        return [for_fitting(device, None, 0)]
    return list(dict.fromkeys([CPU, *map(_gpu_or_cpu, range(probe.count_cards()))]))


def is_optional(device: str, rows: Matrix) -> bool:
    """Whether a GPU is only a choice for these rows, so that the CPU would do as well."""
    return effective(device) == "auto" and rows.gpu is None


def refuse_capture(rows: Matrix | None) -> None:
    """Before a card is probed, which would itself break the capture."""
    if rows is not None and not probe.is_forked() and rows.is_being_captured():
        raise RuntimeError(
            "gpupca cannot run while a CUDA graph is being captured, since a replay would not "
            "repeat its work; call it outside the graph (PCALayer's forward may be inside)"
        )


def _automatic(rows: Matrix | None, products: int, current: Backend) -> Backend:
    if rows is not None and rows.gpu is not None:
        return _gpu_or_cpu(rows.gpu, rows)
    # A card would be sent sparse rows with all their zeros.
    gains = rows is None or (rows.shape[1] >= MIN_GPU_WIDTH and not rows.is_sparse)
    if current is CPU and gains and products >= MIN_GPU_PRODUCTS:
        return _gpu_or_cpu(None)
    return current


def _index(device: str, rows: Matrix | None) -> int | None:
    if device != "cuda":
        return int(device.removeprefix("cuda:"))
    return None if rows is None else rows.gpu


def _gpu(index: int | None, rows: Matrix | None) -> Backend | str:
    """By CuPy; failing that, by PyTorch if `rows` are a tensor there; or what is missing."""
    if rows is None or not rows.is_tensor or rows.gpu is None or rows.gpu != index:
        return probe.find(index)
    found = probe.find_for_tensors(index)
    if not isinstance(found, str):
        return found
    if not found.startswith((probe.NO_CUPY, probe.NOT_CUDA)):  # neither is a fault
        _warn_once(found, "PyTorch")
    from gpupca.backends.torch.backend import on_device

    return on_device(rows.data.device)


def _gpu_or_cpu(index: int | None, rows: Matrix | None = None) -> Backend:
    found = _gpu(index, rows)
    if not isinstance(found, str):
        return found
    _warn_once(found, "the CPU")
    return CPU


def _warn_once(fault: str, instead: str) -> None:
    if probe.count_cards() and not probe.is_forked() and fault not in _warned:
        _warned.add(fault)
        warnings.warn(
            f"a GPU is present, but {fault}; using {instead}", RuntimeWarning, stacklevel=2
        )


def check_memory(needed: int, backend: Backend, job: str) -> None:
    if needed > backend.memory():
        raise MemoryError(
            f"{job} would need {needed / 1e9:,.1f} GB, but {backend.name} has "
            f"{backend.memory() / 1e9:,.1f} GB; use fewer columns, or fit a small number of "
            "components to rows that can be read again"
        )
