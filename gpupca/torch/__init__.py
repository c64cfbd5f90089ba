"""PCA as a layer of a PyTorch model, and the moments of any model's activations."""

from gpupca.base.extras import require

require("torch", "torch")

from gpupca.torch.hooks import collect  # noqa: E402
from gpupca.torch.layer import PCALayer  # noqa: E402

__all__ = ["PCALayer", "collect"]
