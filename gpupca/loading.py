"""Open whatever gpupca has stored."""

from typing import Any

from gpupca.backends import dispatch
from gpupca.compression import stored
from gpupca.compression.codec import Codec
from gpupca.io import container
from gpupca.io.atomic import PathLike


def load(path: PathLike, device: str = "auto") -> Any:
    """The `PCA` or `Codec` in a file, to be used on `device`. No code in the file is ever run."""
    dispatch.check_device(device)
    file = container.read(path)
    if file.kind == stored.KIND:
        return Codec._of(*stored.read(file), device)
    from gpupca import estimator  # only now, since it imports scikit-learn

    file.require(file.kind == estimator.KIND, f"it holds an unknown kind of thing, {file.kind!r}")
    return estimator.PCA._read(file, device)
