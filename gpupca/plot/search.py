"""Pictures of search quality."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.plot.drawing import (
    LEGEND,
    axes_of,
)


def recall(
    sizes: Sequence[int],
    recalls: Sequence[float],
    reranked: Sequence[float] | None = None,
    *,
    ax: Any = None,
) -> Any:
    """Recall@10 against bytes a vector, from the fractions that `gpupca evaluate --json` gives.

    Parameters
    ----------
    sizes : bytes a vector
    recalls, reranked : a fraction for each size
        From the codes alone, and optionally after re-ranking.
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> gpupca.plot.recall([32, 64], [0.7, 0.84]).get_title()
    'Search quality'
    """
    ax, order = axes_of(ax), np.argsort(sizes)
    for values, label in ((recalls, "from the codes"), (reranked, "top 100 re-ranked")):
        if values is not None:
            ax.plot(np.take(sizes, order), 100 * np.take(values, order), "o-", label=label)
    ax.set(title="Search quality", xlabel="bytes a vector", ylabel="recall@10, %", ylim=(0, 103))
    ax.set_xticks(sizes)
    ax.legend(loc="lower right", **LEGEND)
    return ax
