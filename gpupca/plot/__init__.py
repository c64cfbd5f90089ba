"""Pictures of a fit. Each function draws on `ax`, or on a new figure, and returns the axes."""

from gpupca.plot.components import biplot, loadings, outliers, scores, spectrum
from gpupca.plot.features import correlation, scatter, variance_by_angle
from gpupca.plot.search import recall

__all__ = [
    "biplot",
    "correlation",
    "loadings",
    "outliers",
    "recall",
    "scatter",
    "scores",
    "spectrum",
    "variance_by_angle",
]
