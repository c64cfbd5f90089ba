"""What the pictures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.base.dtypes import Floats
from gpupca.base.extras import require
from gpupca.base.ranges import slices
from gpupca.inputs import Columns

ticker = require("matplotlib.ticker", "plot")
MOST_POINTS = 5000
MOST_LABELS = 24
LEGEND = {"frameon": False, "fontsize": "small"}


def axes_of(ax: Any) -> Any:
    return ax or require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def chosen_pair(columns: Columns, chosen: Sequence[int | str]) -> tuple[list[int], list[str]]:
    names = columns.names or ()
    pair: list[Any] = [names.index(j) if j in names else j for j in chosen]
    if len(set(pair)) != 2 or len(pair) != 2 or not all(j in range(columns.width) for j in pair):
        raise ValueError(f"choose two of the {columns.width} columns, not {tuple(chosen)}")
    return pair, [short_name(columns, j) for j in pair]


def short_name(columns: Columns, j: int) -> str:
    name = columns.names[j] if columns.names else f"feature {j}"
    return name if len(name) <= 24 else f"{name[:23]}…"


def sample_of(X: Any, columns: Columns) -> tuple[Floats, int, int]:
    """Evenly spaced rows, few enough to draw; their spacing; and the number of all."""
    kept, stride, seen = np.empty((0, columns.width)), 1, 0
    for batch in inputs.as_rows(X).suited(inputs.Needs(columns.names)).batches():
        columns.join(Columns.of(batch), "the model", batch.source)
        for rows in slices(batch.shape[0], MOST_POINTS):
            kept = np.concatenate([kept, batch.host(rows)[-seen % stride :: stride].astype(float)])
            seen += rows.stop - rows.start
            if len(kept) > MOST_POINTS:
                kept, stride = kept[::2], 2 * stride
    return kept, stride, seen


def draw_points(ax: Any, points: Floats, names: Sequence[str], title: str, **style: Any) -> Any:
    ax = axes_of(ax)
    ax.scatter(*points.T, s=8 if len(points) > 300 else 16, linewidths=0, **{"alpha": 0.4} | style)
    ax.locator_params(nbins=5)
    ax.set_title(title)
    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1], parse_math=False)
    return ax


def legend_below(ax: Any, marks: Any, labels: Sequence[str], **style: Any) -> None:
    """Outside the axes, where it can cover nothing."""
    across = min(len(labels), max(1, 56 // (6 + max(map(len, labels)))))
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 3.8}
    legend = ax.legend(marks, labels, ncols=across, **place | LEGEND | style)
    for text in legend.get_texts():
        text.set_parse_math(False)
