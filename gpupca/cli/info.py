"""info: is PCA worth it here, and with how many components?"""

from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import gpupca
from gpupca.cli import sheet
from gpupca.cli.common import Plot, printable, readable_size
from gpupca.compression.codec import layout_of
from gpupca.compression.index import stored
from gpupca.diagnostics import bartlett_sphericity
from gpupca.io.atomic import check_output

SHARES = (0.90, 0.95, 0.99)
SIGNIFICANCE = 0.01


def info(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model, a codec, or a compressed folder.")
    ],
    plot: Plot = None,
) -> None:
    """Describe a model, and say whether PCA is worth it; or describe a codec or its folder."""
    sheet.check(plot)
    codec, _, catalogue = stored.read(model) if model.is_dir() else (None,) * 3
    found = codec or gpupca.load(model)
    if not isinstance(found, gpupca.Codec):
        _describe_model(model, found, plot)
        return
    if plot:
        raise ValueError(f"{model} holds no covariance to draw; use gpupca evaluate --plot")
    layout = layout_of(found)
    d, widths = len(layout.origin), Counter(layout.bits[layout.rest].tolist())
    version = layout.VERSION
    print(f"{model}: {d:,} values in {layout.size} bytes, for {layout.metric} (format {version})")
    print(
        "axes:", ", ".join(f"{count:,} of {bits} bits" for bits, count in widths.items()) or "none"
    )
    for line in layout.described():
        print(line)
    if catalogue is not None:
        n, dead = catalogue.count, len(catalogue.live) - catalogue.count
        print(
            f"{n:,} rows in {readable_size(n * layout.size)}, "
            f"{4 * d / layout.size:.3g} times smaller than float32"
        )
        if dead:
            print(f"{dead:,} more were removed or replaced; `gpupca compact` frees their space")
        names = [f"{field.name} ({field.type})" for field in catalogue.schema or ()] or ["none"]
        print("kept columns:", printable(", ".join(names)))


def _describe_model(model: Path, pca: "gpupca.PCA", plot: Path | None) -> None:
    from gpupca.model.estimator import fitted_of

    whole = pca
    if plot:
        check_output(plot, [model])
    if (moments := pca.moments_) is not None:
        whole = gpupca.PCA(**pca.get_params() | {"n_components": None}).fit_moments(moments)
    if plot:
        sheet.of_model(plot, whole, pca.n_components_)

    d = pca.n_features_in_
    print(f"{model}: fitted on {pca.n_samples_:,} rows of {d:,} features")
    kept = pca.explained_variance_ratio_.sum()
    print(f"Its {pca.n_components_:,} components keep {kept:.1%} of the variance.\n")
    if not fitted_of(pca).basis.total_variance:
        print("Every row is the same, so there is nothing for PCA to find.")
        return
    print(_verdict(moments), end="\n\n")
    running = np.cumsum(whole.explained_variance_ratio_)
    for share in SHARES:
        k = int(np.searchsorted(running, share - 1e-12)) + 1
        needed = (
            f"{k:,} of {d:,}" if k <= len(running) else f"more than the {len(running):,} stored"
        )
        print(f"{share:.0%} of the variance takes {needed} components")


def _verdict(moments: gpupca.Moments | None) -> str:
    if moments is None:
        return "Bartlett's test needs the moments, which this file does not hold."
    try:
        test = bartlett_sphericity(moments)
    except ValueError as error:
        return f"{error}."
    p = "p < 0.001" if test.pvalue < 0.001 else f"p = {test.pvalue:.3f}"
    figures = f"(Bartlett's test: χ² = {test.statistic:,.0f}, df = {test.df:,}, {p})"
    if test.pvalue < SIGNIFICANCE:
        return (
            f"The features are correlated, so PCA has something to find\n{figures}.\n"
            "With many rows even faint correlations pass, so judge the gain by these counts:"
        )
    return (
        f"The features show no clear correlation\n{figures}.\n"
        "PCA would do little more than sort them by variance:"
    )
