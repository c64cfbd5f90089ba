"""Pictures of the components, and of rows along them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.base.dtypes import Floats, HostArray
from gpupca.base.extras import require
from gpupca.inputs import Columns
from gpupca.model.estimator import PCA, fitted_of, projection_of
from gpupca.model.outliers import Survey
from gpupca.plot.drawing import (
    MOST_LABELS,
    MOST_POINTS,
    axes_of,
    chosen_pair,
    draw_points,
    legend_below,
    sample_of,
    short_name,
    ticker,
)

MOST_ARROWS, MOST_GROUPS = 12, 20


def spectrum(pca: PCA, *, ax: Any = None, k: int | None = None) -> Any:
    """Each component's share of the variance, and the running total, marked at 90, 95 and 99%.

    Parameters
    ----------
    pca : PCA
    ax : matplotlib Axes, optional
    k : int, optional
        A number of components to mark too.

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.spectrum(gpupca.PCA().fit(X)).get_title()
    'Spectrum'
    """
    ax, shares = axes_of(ax), 100 * pca.explained_variance_ratio_
    numbers, few = np.arange(1, len(shares) + 1), len(shares) <= MOST_LABELS
    if few:
        ax.bar(numbers, shares, color="C0")
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    else:  # on a linear axis, the components that matter would be a sliver
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:,.0f}")
        ax.stairs(shares, np.arange(len(shares) + 1) + 0.5, fill=True, color="C0")
    ax.set(title="Spectrum", xlabel="component", ylim=(0, 103 if few else None))
    ax.set_ylabel("variance, %", color="C0")
    total, running = ax.twinx(), np.cumsum(shares)
    total.plot(numbers, running, color="C1", marker="o" if few else None)
    for share, marker in zip((90, 95, 99), "^sD", strict=True):
        if (at := int(np.searchsorted(running, share - 1e-10))) < len(running):
            total.plot(at + 1, running[at], marker, color="C3", label=f"{share}% at {at + 1:,}")
    if k:
        total.axvline(k, color="0.3", linestyle="--", linewidth=1, label=f"k = {k:,}")
    if total.get_legend_handles_labels()[0]:
        legend_below(total, *total.get_legend_handles_labels())
    total.set_ylim(0, 103)
    total.set_ylabel("cumulative, %", color="C1")
    return ax


def scores(
    pca: PCA, X: Any, components: Sequence[int] = (0, 1), *, ax: Any = None, c: Any = None
) -> Any:
    """Two scores of `X`.

    Parameters
    ----------
    pca : PCA
    X : rows, in any form that `fit` takes
        At most 5,000 are drawn, evenly spaced.
    components : two numbers, counted from 0
    ax : matplotlib Axes, optional
    c : a label for each row, optional
        Up to 20 different ones get a legend. Numbers beyond that get a colour bar.

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.scores(gpupca.PCA(2).fit(X), X, c=X[:, 0] > 0.5).get_title()
    'Scores'
    """
    pair, _ = chosen_pair(Columns(pca.n_components_), components)
    names = [f"component {j + 1} ({pca.explained_variance_ratio_[j]:.1%})" for j in pair]
    rows, stride, count = sample_of(X, fitted_of(pca).columns)
    points = projection_of(pca)(rows)[:, pair]
    if c is None:
        return draw_points(ax, points, names, "Scores")
    if (labels := np.asarray(c.cpu() if hasattr(c, "cpu") else c)).shape != (count,):
        raise ValueError(f"c must have a label for each of the {count:,} rows, not {labels.shape}")
    ax, labels = axes_of(ax), labels[::stride]
    is_number = labels.dtype.kind in "iuf"
    groups, members = np.unique(labels if is_number else labels.astype(str), return_inverse=True)
    if len(groups) <= MOST_GROUPS:
        colors = require("matplotlib", "plot").colormaps["tab10" if len(groups) <= 10 else "tab20"]
        for at in range(len(groups)):
            draw_points(ax, points[members == at], names, "Scores", color=colors(at), alpha=0.7)
        legend_below(ax, ax.collections[-len(groups) :], list(map(str, groups)), markerscale=2)
    elif is_number:
        draw_points(ax, points, names, "Scores", c=labels, alpha=0.7)
        ax.figure.colorbar(ax.collections[-1], ax=ax)
    else:
        raise ValueError(f"c has {len(groups):,} labels; a legend can tell {MOST_GROUPS} apart")
    return ax


def biplot(
    pca: PCA, X: Any, components: Sequence[int] = (0, 1), *, ax: Any = None, c: Any = None
) -> Any:
    """`scores`, with an arrow for each of the twelve features that load most in that plane.

    Parameters
    ----------
    pca, X, components, ax, c
        As for `scores`. The arrows are scaled loadings, all stretched alike to fill the plot.

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.biplot(gpupca.PCA(2).fit(X), X).get_title()
    'Biplot'
    """
    ax, pair = scores(pca, X, components, ax=ax, c=c), list(components)
    arrows = pca.components_[pair].T * np.sqrt(pca.explained_variance_[pair])
    shown = np.argsort(-np.linalg.norm(arrows, axis=1))[:MOST_ARROWS]
    reach = np.abs([ax.get_xlim(), ax.get_ylim()]).max(axis=1)
    arrows *= 0.7 / ((np.abs(arrows) / reach).max() or 1)
    taken: list[Floats] = []
    for j in shown[np.argsort(np.abs(arrows[shown, 1]))]:
        ax.annotate("", arrows[j], (0, 0), arrowprops={"arrowstyle": "->", "color": "0.2"})
        place = arrows[j] / reach * 1.03
        while any((np.abs(place - other) < (0.45, 0.07)).all() for other in taken):
            place[1] += np.copysign(0.02, place[1])  # until it is clear of earlier names
        taken.append(place)
        side = {"ha": "left" if place[0] > 0 else "right", "va": "center", "fontsize": "small"}
        ax.text(*place * reach, short_name(fitted_of(pca).columns, j), parse_math=False, **side)
    ax.set(title="Biplot", xlim=1.3 * reach[0] * np.array([-1, 1]), ylim=(-reach[1], reach[1]))
    return ax


def loadings(pca: PCA, components: Sequence[int] = (0, 1), *, ax: Any = None) -> Any:
    """What each feature weighs in some components.

    Named features get bars, for the 24 that weigh most. Many that are unnamed or named by numbers,
    as a spectrum's are, get curves.

    Parameters
    ----------
    pca : PCA
    components : numbers, counted from 0
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.loadings(gpupca.PCA(2).fit(X)).get_title()
    'Loadings'
    """
    chosen, columns = np.atleast_1d(components).tolist(), fitted_of(pca).columns
    if not chosen or not all(j in range(pca.n_components_) for j in chosen):
        raise ValueError(f"choose among the {pca.n_components_} components, not {components}")
    ax, weights, places = axes_of(ax), pca.components_[chosen], _as_numbers(columns)
    if columns.width > MOST_LABELS and places is not None:
        marks = ax.plot(places, weights.T, linewidth=1)
        ax.set(xlabel="feature", ylabel="loading")
    else:
        shown = np.argsort(-np.abs(weights).max(axis=0))[:MOST_LABELS]
        shown, height = shown[np.argsort(-weights[0, shown])], 0.8 / len(chosen)
        rows = np.arange(len(shown))
        marks = [
            ax.barh(rows - 0.4 + height * (at + 0.5), own[shown], height)
            for at, own in enumerate(weights)
        ]
        names = [short_name(columns, j) for j in shown]
        ax.set_yticks(rows, names, fontsize="small", parse_math=False)
        ax.set(xlabel="loading", ylim=(len(shown) - 0.5, -0.5))
    legend_below(ax, marks, [f"PC{j + 1}" for j in chosen])
    ax.set_title("Loadings")
    return ax


def outliers(pca: PCA, X: Any, confidence: float = 0.99, *, ax: Any = None) -> Any:
    """Each row's distance from the components against its distance along them, with their limits.

    Parameters
    ----------
    pca : PCA
    X : rows, in any form that `fit` takes
        The five worst are numbered, and the least unusual are thinned to 5,000.
    confidence : float
        As for `diagnostics.hotelling_t2`.
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.outliers(gpupca.PCA(2).fit(X), X).get_title()
    'Outliers'
    """
    return draw_outliers(Survey.of(fitted_of(pca), X, pca.device, confidence), ax)


def draw_outliers(survey: Survey, ax: Any) -> Any:
    excess = survey.excess()
    order = np.argsort(-excess)
    shown = np.r_[order[:MOST_POINTS], order[MOST_POINTS :: 1 + len(order) // MOST_POINTS]]
    ax, names = axes_of(ax), ["Hotelling's T²", "squared reconstruction error"]
    for own, color in ((excess[shown] <= 1, "C0"), (excess[shown] > 1, "C3")):
        draw_points(ax, survey.values[shown[own]], names, "Outliers", color=color, alpha=0.7)
    style = {"color": "0.3", "linestyle": "--", "linewidth": 1}
    ax.axvline(survey.limits[0], **style)
    legend_below(
        ax, [ax.axhline(survey.limits[1], **style)], [f"{100 * survey.confidence:g}% limits"]
    )
    for row in order[:5][excess[order[:5]] > 1]:
        ax.annotate(row, survey.values[row], (3, 3), textcoords="offset points", fontsize="small")
    return ax


def _as_numbers(columns: Columns) -> HostArray | None:
    try:
        return np.array(columns.names or range(columns.width), np.float64)
    except ValueError:
        return None
