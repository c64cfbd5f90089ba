"""PCA as a layer of a PyTorch model."""

from gpupca.base.extras import require

require("torch", "torch")

from gpupca.torch.layer import PCALayer  # noqa: E402

__all__ = ["PCALayer"]
