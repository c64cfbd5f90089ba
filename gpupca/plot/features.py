"""Pictures of the features and their covariance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.base.dtypes import Floats
from gpupca.gather.moments import Moments, accumulator_of, moments_of
from gpupca.inputs import Columns
from gpupca.model.estimator import PCA, fitted_of
from gpupca.plot.drawing import (
    LEGEND,
    MOST_LABELS,
    axes_of,
    chosen_pair,
    draw_points,
    legend_below,
    sample_of,
    short_name,
)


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
    pair, names = chosen_pair(columns, features)
    covariance, variances, axes = _in_plane(moments, pair)
    degrees = np.linspace(0, 180, 361)
    turning = np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]
    peak = np.degrees(np.arctan2(axes[0, 1], axes[0, 0])) % 180

    ax = axes_of(ax)
    ax.plot(degrees, ((turning @ covariance) * turning).sum(axis=1))
    ax.plot(peak, variances[0], "o", color="C1", label=f"first component, {peak:.0f}°")
    ax.set(title="Variance by direction", ylabel="variance", xticks=range(0, 181, 45))
    ax.set_ylim(0, 1.2 * variances[0] or 1)
    ax.set_xlabel(f"degrees from {names[0]} toward {names[1]}", parse_math=False)
    legend_below(ax, *ax.get_legend_handles_labels())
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
    pair, names = chosen_pair(columns, features)
    _, variances, axes = _in_plane(moments, pair)
    ax = draw_points(ax, sample_of(X, columns)[0][:, pair], names, "Rows and principal axes")
    for variance, axis, label, color in zip(
        variances, axes, ("first", "second"), ("C1", "C3"), strict=True
    ):
        ends = moments.mean[pair] + np.outer([-2, 2], np.sqrt(variance) * axis)
        ax.plot(*ends.T, color=color, linewidth=2, label=label)
    if variances[0] < 400 * np.min(axes**2 @ variances):  # unless one feature would be flattened
        ax.set_aspect("equal", "datalim")
    ax.legend(loc="upper left", **LEGEND)
    return ax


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
    matrix, ax = moments.correlation(), axes_of(ax)
    d, reach = len(matrix), 1.0
    if d > MOST_LABELS:
        reach = float(np.quantile(np.abs(matrix[~np.eye(d, dtype=bool)]), 0.999)) or 1.0
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-reach, vmax=reach, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, extend="both" if reach < 1 else "neither")
    ax.set_title("Correlations")
    if d <= MOST_LABELS:
        names = [short_name(columns, j) for j in range(d)]
        ax.set_xticks(range(d), names, rotation=45, ha="right", parse_math=False)
        ax.set_yticks(range(d), names, parse_math=False)
    else:
        ax.set(xlabel="feature", ylabel="feature")
    return ax


def _moments(model: PCA | Moments) -> tuple[Moments, Columns]:
    if isinstance(moments := model, PCA):
        moments = moments_of(fitted_of(moments).gathered_to("be drawn"))
    accumulator = accumulator_of(moments)
    accumulator.divisor(0)  # which raises if there are no rows
    assert accumulator.columns is not None
    return moments, accumulator.columns


def _in_plane(m: Moments, pair: list[int]) -> tuple[Floats, Floats, Floats]:
    """The covariance of two columns, with its variances and components, largest first."""
    covariance = m.covariance()[np.ix_(pair, pair)]
    variances, components = CPU.eigh(covariance, 2)
    return covariance, np.maximum(variances, 0), components
