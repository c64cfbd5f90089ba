"""Running every job on PyTorch's backend, as strictly on CPU tensors as a GPU would have it."""

from contextlib import contextmanager

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gpupca.backends import dispatch
from gpupca.backends.torch.backend import TorchBackend


class NoNumpy(TorchFunctionMode):
    """NumPy arrays and CPU tensors mix silently, where a GPU's tensors would raise."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is not torch.Tensor.__array__, "NumPy was given a tensor"
        assert not any(isinstance(a, np.ndarray) for a in args), f"{function} was given an array"
        return function(*args, **kwargs or {})


class StrictBackend(TorchBackend):
    @contextmanager
    def scope(self, rows=None):
        with super().scope(rows), NoNumpy():
            yield


def choose_always(patch, device):
    backend = StrictBackend(torch.device(device))
    for name in ("for_fitting", "for_applying"):
        patch.setattr(dispatch, name, lambda *_: backend)
    return backend


def tensor_of(array):
    array = np.array(array, order="K")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(array.dtype.str))  # which spells ulonglong as uint64
