"""Pictures of a fit. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca import inputs
from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Floats
from gpupca.base.extras import require
from gpupca.base.ranges import slices
from gpupca.gather.moments import Moments, accumulator_of
from gpupca.inputs import Columns
from gpupca.model.estimator import PCA, fitted_of

__all__ = ["correlation", "recall", "scatter", "scores", "spectrum", "variance_by_angle"]

_ticker = require("matplotlib.ticker", "plot")
_MOST_POINTS = 5000
_MOST_LABELS = 24
_LEGEND = {"frameon": False, "fontsize": "small"}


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
    ax, shares = _axes(ax), 100 * pca.explained_variance_ratio_
    numbers, few = np.arange(1, len(shares) + 1), len(shares) <= _MOST_LABELS
    if few:
        ax.bar(numbers, shares, color="C0")
        ax.xaxis.set_major_locator(_ticker.MaxNLocator(integer=True, min_n_ticks=1))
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
        total.legend(loc="center right" if few else "upper center", **_LEGEND)
    total.set_ylim(0, 103)
    total.set_ylabel("cumulative, %", color="C1")
    return ax


def variance_by_angle(
    model: PCA | Moments, features: Sequence[int | str] = (0, 1), *, ax: Any = None
) -> Any:
    """vᵀCv as v turns in the plane of two features. The peak is that plane's first component.

    Parameters
    ----------
    model : PCA or Moments
    features : two column numbers or names
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.variance_by_angle(gpupca.PCA().fit(X), (1, 3)).get_title()
    'Variance by direction'
    """
    moments, columns = _moments(model)
    pair, names = _pair(columns, features)
    covariance, variances, axes = _in_plane(moments, pair)
    degrees = np.linspace(0, 180, 361)
    turning = np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]
    peak = np.degrees(np.arctan2(axes[0, 1], axes[0, 0])) % 180

    ax = _axes(ax)
    ax.plot(degrees, ((turning @ covariance) * turning).sum(axis=1))
    ax.plot(peak, variances[0], "o", color="C1", label=f"first component, {peak:.0f}°")
    ax.set(title="Variance by direction", ylabel="variance", xticks=range(0, 181, 45))
    ax.set_ylim(0, 1.2 * variances[0] or 1)
    ax.set_xlabel(f"degrees from {names[0]} toward {names[1]}", parse_math=False)
    ax.legend(loc="upper right", **_LEGEND)
    return ax


def scatter(
    model: PCA | Moments, X: Any, features: Sequence[int | str] = (0, 1), *, ax: Any = None
) -> Any:
    """Two features of `X`, with that plane's principal axes drawn two deviations long.

    Parameters
    ----------
    model : PCA or Moments
    X : rows, in any form that `fit` takes
        At most 5,000 are drawn, evenly spaced.
    features : two column numbers or names
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.scatter(gpupca.PCA().fit(X), X).get_title()
    'Rows and principal axes'
    """
    moments, columns = _moments(model)
    pair, names = _pair(columns, features)
    _, variances, axes = _in_plane(moments, pair)
    ax = _points(ax, _sample(X, columns)[:, pair], names, "Rows and principal axes")
    for variance, axis, label, color in zip(
        variances, axes, ("first", "second"), ("C1", "C3"), strict=True
    ):
        ends = moments.mean[pair] + np.outer([-2, 2], np.sqrt(variance) * axis)
        ax.plot(*ends.T, color=color, linewidth=2, label=label)
    if variances[0] < 400 * np.min(axes**2 @ variances):  # unless one feature would be flattened
        ax.set_aspect("equal", "datalim")
    ax.legend(loc="upper left", **_LEGEND)
    return ax


def scores(pca: PCA, X: Any, components: Sequence[int] = (0, 1), *, ax: Any = None) -> Any:
    """Two scores of `X`.

    Parameters
    ----------
    pca : PCA
    X : rows, in any form that `fit` takes
        At most 5,000 are drawn, evenly spaced.
    components : two numbers, counted from 0
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.scores(gpupca.PCA(2).fit(X), X).get_title()
    'Scores'
    """
    pair, _ = _pair(Columns(pca.n_components_), components)
    names = [f"component {j + 1} ({pca.explained_variance_ratio_[j]:.1%})" for j in pair]
    return _points(ax, pca.transform(_sample(X, fitted_of(pca).columns))[:, pair], names, "Scores")


def correlation(model: PCA | Moments, *, ax: Any = None) -> Any:
    """The correlation matrix. With many features, the colours fit the off-diagonal entries.

    Parameters
    ----------
    model : PCA or Moments
    ax : matplotlib Axes, optional

    Examples
    --------
    >>> X = np.random.default_rng(0).random((100, 4))
    >>> gpupca.plot.correlation(gpupca.Moments().update(X)).get_title()
    'Correlations'
    """
    moments, columns = _moments(model)
    matrix, ax = moments.correlation(), _axes(ax)
    d, reach = len(matrix), 1.0
    if d > _MOST_LABELS:
        reach = float(np.quantile(np.abs(matrix[~np.eye(d, dtype=bool)]), 0.999)) or 1.0
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-reach, vmax=reach, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, extend="both" if reach < 1 else "neither")
    ax.set_title("Correlations")
    if d <= _MOST_LABELS:
        names = [_name(columns, j) for j in range(d)]
        ax.set_xticks(range(d), names, rotation=45, ha="right", parse_math=False)
        ax.set_yticks(range(d), names, parse_math=False)
    else:
        ax.set(xlabel="feature", ylabel="feature")
    return ax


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
    ax, order = _axes(ax), np.argsort(sizes)
    for values, label in ((recalls, "from the codes"), (reranked, "top 100 re-ranked")):
        if values is not None:
            ax.plot(np.take(sizes, order), 100 * np.take(values, order), "o-", label=label)
    ax.set(title="Search quality", xlabel="bytes a vector", ylabel="recall@10, %", ylim=(0, 103))
    ax.set_xticks(sizes)
    ax.legend(loc="lower right", **_LEGEND)
    return ax


def _axes(ax: Any) -> Any:
    return ax or require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _moments(model: PCA | Moments) -> tuple[Moments, Columns]:
    moments = fitted_of(model).moments_to("be drawn") if isinstance(model, PCA) else model
    accumulator = accumulator_of(moments)
    accumulator.divisor(0)  # which raises if there are no rows
    assert accumulator.columns is not None
    return moments, accumulator.columns


def _in_plane(m: Moments, pair: list[int]) -> tuple[Floats, Floats, Floats]:
    """The covariance of two columns, with its variances and components, largest first."""
    covariance = m.covariance()[np.ix_(pair, pair)]
    variances, components = CPU.eigh(covariance, 2)
    return covariance, np.maximum(variances, 0), components


def _pair(columns: Columns, chosen: Sequence[int | str]) -> tuple[list[int], list[str]]:
    names = columns.names or ()
    pair: list[Any] = [names.index(j) if j in names else j for j in chosen]
    if len(set(pair)) != 2 or len(pair) != 2 or not all(j in range(columns.width) for j in pair):
        raise ValueError(f"choose two of the {columns.width} columns, not {tuple(chosen)}")
    return pair, [_name(columns, j) for j in pair]


def _name(columns: Columns, j: int) -> str:
    name = columns.names[j] if columns.names else f"feature {j}"
    return name if len(name) <= 24 else f"{name[:23]}…"


def _sample(X: Any, columns: Columns) -> Floats:
    """Evenly spaced rows, few enough to draw."""
    kept, stride, seen = np.empty((0, columns.width)), 1, 0
    for batch in inputs.batches(X):
        columns.join(Columns.of(batch), "the model", batch.source)
        for rows in slices(batch.shape[0], _MOST_POINTS):
            kept = np.concatenate([kept, batch.host(rows)[-seen % stride :: stride].astype(float)])
            seen += rows.stop - rows.start
            if len(kept) > _MOST_POINTS:
                kept, stride = kept[::2], 2 * stride
    return kept


def _points(ax: Any, points: Floats, names: Sequence[str], title: str) -> Any:
    ax = _axes(ax)
    ax.scatter(*points.T, s=8, alpha=0.4, linewidths=0)
    ax.locator_params(nbins=5)
    ax.set_title(title)
    ax.set_xlabel(names[0], parse_math=False)
    ax.set_ylabel(names[1], parse_math=False)
    return ax
