"""PyTorch tensors that claim to be on the simulated card."""

from contextlib import nullcontext
from types import SimpleNamespace

import ml_dtypes
import torch

from tests.support.simulator.machine import state

STREAM = 0x70C4


class CardTensor(torch.Tensor):
    is_cuda, is_cpu = True, False

    def get_device(self):
        return 0

    def cpu(self):
        state.wait()
        return self.as_subclass(torch.Tensor).clone()

    def numpy(self):
        raise TypeError("can't convert a CUDA tensor to numpy")

    def __bool__(self):
        return bool(self.cpu())

    def item(self):
        return self.cpu().item()

    def simulated_values(self):
        assert not self.requires_grad, "DLPack refuses a tensor that requires grad"
        plain = self.as_subclass(torch.Tensor)
        if self.dtype == torch.bfloat16:
            return plain.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return plain.numpy()


def pretend_cuda(patch):
    patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    patch.setattr(torch.cuda, "stream", nullcontext)
    patch.setattr(torch.cuda, "device", nullcontext)
