"""Open whatever gpupca has stored."""

from typing import Any

from gpupca.backends import dispatch
from gpupca.compression import layouts
from gpupca.compression.codec import codec_from
from gpupca.compression.index import index, store
from gpupca.io import container
from gpupca.io.paths import PathLike, located
from gpupca.model import model_file


def load(path: PathLike, device: str = "auto") -> Any:
    """The `PCA` or `Codec` in a file, or the `Index` in a folder. No stored code is ever run.

    Parameters
    ----------
    path : str or path
        What `save`, `gpupca fit` or `gpupca compress` wrote, in this release or an earlier one.
        It may be a URL.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where it will be used.

    Examples
    --------
    >>> gpupca.PCA(2).fit(np.eye(4)).save("model.safetensors")
    >>> gpupca.load("model.safetensors")
    PCA(n_components=2)
    """
    dispatch.check_device(device)
    if store.is_folder(path := located(path)):
        return index.load(path, device)
    file = container.read(
        path, {model_file.KIND: model_file.VERSION, layouts.KIND: layouts.VERSION}
    )
    if file.kind == layouts.KIND:
        return codec_from(*layouts.read(file), device)
    from gpupca.model.estimator import pca_from  # only now, since it imports scikit-learn

    return pca_from(file, device)
