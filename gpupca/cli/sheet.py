"""A command's pictures, on one sheet."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import gpupca
from gpupca.base.dtypes import Floats
from gpupca.base.extras import require
from gpupca.compression.recall import Evaluation, Quality
from gpupca.io.atomic import check_output, new_file
from gpupca.io.marks import PLOT_MARK, check_replaceable
from gpupca.io.paths import Location

FORMATS = (".png", ".svg", ".pdf")
DEAD_SHARE = 1e-4  # of the usual variance


def check(path: Location | None, force: bool) -> None:
    """Fail before the work, not after it."""
    if path is not None:
        require("matplotlib", "plot")
        if path.suffix.lower() not in FORMATS:
            raise ValueError(f"--plot takes a name that ends in {', '.join(FORMATS)}; not {path}")
        check_output(path, ())
        check_replaceable(path, "plot", force)


def of_model(path: Location, whole: "gpupca.PCA", k: int) -> None:
    """`whole` has every component that can be found, of which the model keeps `k`."""
    from gpupca import plot

    pictures: list[Callable[..., Any]] = [partial(plot.spectrum, whole, k=k)]
    if k:
        pictures.append(partial(plot.loadings, whole, range(min(k, 2))))
    if (moments := whole.moments_) is not None and whole.n_features_in_ > 1:
        pair = _most_correlated(moments.correlation(), whole.var_ / whole.scale_**2)
        pictures += [partial(plot.variance_by_angle, whole, pair), partial(plot.correlation, whole)]
    save(path, pictures)


def of_compression(path: Location, whole: "gpupca.PCA", report: Evaluation) -> None:
    from gpupca import plot

    def recall(title: str, results: Sequence[Quality], ax: Any) -> None:
        figures = ((r.bytes_per_vector, r.recall, r.reranked_recall) for r in results)
        plot.recall(*zip(*figures, strict=True), ax=ax).set_title(title)

    measured = {"Search of codes": report.results, "Search of float32 vectors": report.dims}
    measured |= {f"Search of {name} vectors": own for name, own in report.dtypes.items()}
    pictures = [partial(recall, title, results) for title, results in measured.items() if results]
    save(path, [*pictures, partial(plot.spectrum, whole)])


def _most_correlated(correlation: Floats, variances: Floats) -> tuple[int, int]:
    """Of columns that really vary: dead ones hold only rounding noise, which may well agree."""
    is_live = variances > DEAD_SHARE * np.median(variances)
    strength = np.abs(correlation) + np.add.outer(2.0 * is_live, 2.0 * is_live)
    np.fill_diagonal(strength, -1)
    return divmod(int(strength.argmax()), len(strength))


def save(path: Location, pictures: Sequence[Callable[..., Any]]) -> None:
    """Each picture is a function that draws on `ax`."""
    across = 2 if len(pictures) == 4 else min(len(pictures), 3)
    down = -(-len(pictures) // across)
    figure = require("matplotlib.figure", "plot").Figure(
        (5 * across, 4.5 * down), layout="constrained"
    )
    for place, picture in enumerate(pictures, 1):
        picture(ax=figure.add_subplot(down, across, place))
    with new_file(path) as file:
        figure.savefig(
            file, format=path.suffix[1:].lower(), dpi=110, metadata={"Creator": PLOT_MARK}
        )
