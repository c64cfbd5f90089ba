"""The pictures of a model, on one sheet."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpupca
from gpupca.compression.recall import Quality
from gpupca.dtypes import Floats
from gpupca.extras import require
from gpupca.io.atomic import new_file

FORMATS = (".png", ".svg", ".pdf")


def check(path: Path | None) -> None:
    """Fail before the work, not after it."""
    if path is not None:
        require("matplotlib", "plot")
        if path.suffix.lower() not in FORMATS:
            raise ValueError(f"--plot takes a name that ends in {', '.join(FORMATS)}; not {path}")


def draw(
    path: Path, pca: "gpupca.PCA", rows: Floats | None = None, results: Sequence[Quality] = ()
) -> None:
    """Every picture that can be made from what is given."""
    from gpupca import plot

    pictures: list[Callable[..., Any]] = [partial(plot.spectrum, pca)]
    if (moments := pca.moments_) is not None and pca.n_features_in_ > 1:
        strength = np.abs(moments.correlation()) - 2 * np.eye(pca.n_features_in_)
        pair = divmod(int(strength.argmax()), len(strength))  # the most correlated
        pictures += [partial(plot.variance_by_angle, pca, pair), partial(plot.correlation, pca)]
        if rows is not None:
            pictures += [partial(plot.scatter, pca, rows, pair), partial(plot.scores, pca, rows)]
    if results:
        columns = zip(
            *((r.bytes_per_vector, r.recall, r.reranked_recall) for r in results), strict=True
        )
        pictures.insert(0, partial(plot.recall, *columns))

    save(path, pictures)


def save(path: Path, pictures: Sequence[Callable[..., Any]]) -> None:
    """Each picture is a function that draws on `ax`."""
    across, down = min(len(pictures), 3), -(-len(pictures) // 3)
    figure = require("matplotlib.figure", "plot").Figure(
        (5 * across, 4 * down), layout="constrained"
    )
    for place, picture in enumerate(pictures, 1):
        picture(ax=figure.add_subplot(down, across, place))
    with new_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
