"""info: is PCA worth it here, with how many components, and what are they made of?"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import typer

import gpupca
from gpupca.cli import sheet
from gpupca.cli.common import Json, Place, Plot, printable, readable_size
from gpupca.cli.outputs import Force
from gpupca.compression.codec import layout_of
from gpupca.compression.index import store
from gpupca.compression.index.snapshot import Snapshot
from gpupca.diagnostics import bartlett_sphericity
from gpupca.io.atomic import check_output
from gpupca.io.paths import Location, located

SHARES = (0.90, 0.95, 0.99)
SIGNIFICANCE = 0.01
OPTIONS = "whiten", "center", "standardize", "normalize", "missing", "eps", "shrinkage"
LEADING_COMPONENTS, HEAVIEST_COLUMNS = 5, 4


def info(
    model: Annotated[
        Place,
        typer.Argument(
            parser=located, metavar="MODEL", help="A model, a codec, or a compressed folder."
        ),
    ],
    plot: Plot = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Describe a model, and say whether PCA is worth it; or describe a codec or its folder."""
    sheet.check(plot, force)
    index = store.read(model) if store.is_folder(model) else None
    found = index.codec if index else gpupca.load(model)
    if isinstance(found, gpupca.Codec):
        if plot:
            raise ValueError(f"{model} holds no covariance to draw; use gpupca evaluate --plot")
        facts = _of_codec(found, index)
        lines = _codec_in_words(facts, layout_of(found).described())
    else:
        if plot:
            check_output(plot, [model])
        facts = _of_model(found, plot)
        lines = _model_in_words(facts)
    print(json.dumps(facts, indent=2) if as_json else f"{model}: " + "\n".join(lines))


def _of_codec(codec: gpupca.Codec, index: Snapshot | None) -> dict[str, Any]:
    layout = layout_of(codec)
    facts: dict[str, Any] = {
        "features": len(layout.origin),
        "bytes_per_vector": layout.size,
        "metric": layout.metric,
        "format": layout.VERSION,
        "clusters": codec.clusters,
        "axes_by_bits": Counter(layout.bits[layout.rest].tolist()),
    }
    if index is not None:
        facts |= {"rows": index.count, "removed_rows": len(index.live) - index.count}
        facts["refine"] = index.refine
        facts["kept_columns"] = {field.name: str(field.type) for field in index.schema or ()}
    return facts


def _codec_in_words(facts: dict[str, Any], own: list[str]) -> Iterator[str]:
    d, size = facts["features"], facts["bytes_per_vector"]
    yield f"{d:,} values in {size} bytes, for {facts['metric']} (format {facts['format']})"
    axes = (f"{count:,} of {bits} bits" for bits, count in facts["axes_by_bits"].items())
    yield f"axes: {', '.join(axes) or 'none'}"
    yield from own
    if (n := facts.get("rows")) is None:
        return
    yield f"{n:,} rows in {readable_size(n * size)}, {4 * d / size:.3g} times smaller than float32"
    if facts["refine"]:
        yield f"hits are scored again by {facts['refine']} residuals"
    if dead := facts["removed_rows"]:
        yield f"{dead:,} more were removed or replaced; `gpupca compact` frees their space"
    names = (f"{name} ({kind})" for name, kind in facts["kept_columns"].items())
    yield f"kept columns: {printable(', '.join(names)) or 'none'}"


def _of_model(pca: "gpupca.PCA", plot: Location | None) -> dict[str, Any]:
    from gpupca.model.estimator import fitted_of

    whole, fitted = pca, fitted_of(pca)
    test: dict[str, Any] = {}
    if (moments := pca.moments_) is None:
        test["refused"] = "Bartlett's test needs the moments, which this file does not hold"
    else:
        options = vars(replace(fitted.options, n_components=None))
        whole = gpupca.PCA(**options, precision="fast").fit_moments(moments)
        try:
            test = bartlett_sphericity(moments)._asdict()
            test["statistic"] = min(test["statistic"], np.finfo(float).max)  # JSON has no infinity
        except ValueError as error:
            test["refused"] = str(error)
    if plot:
        sheet.of_model(plot, whole, pca.n_components_)
    running = np.cumsum(whole.explained_variance_ratio_)
    needed = {share: int(np.searchsorted(running, share - 1e-12)) + 1 for share in SHARES}
    names = fitted.columns.names or [f"x{j}" for j in range(pca.n_features_in_)]
    return {
        "rows": pca.n_samples_,
        "features": pca.n_features_in_,
        "components": pca.n_components_,
        "options": {name: getattr(pca, name) for name in OPTIONS},
        "filled_cells": pca.n_filled_,
        "total_variance": fitted.basis.total_variance,
        "explained_variance_ratio": pca.explained_variance_ratio_.tolist(),
        "components_for_share": {s: k if k <= len(running) else None for s, k in needed.items()},
        "bartlett": test,
        "heaviest_columns": [
            {names[j]: float(own[j]) for j in np.argsort(-np.abs(own))[:HEAVIEST_COLUMNS]}
            for own in pca.components_[:LEADING_COMPONENTS]
        ],
    }


def _model_in_words(facts: dict[str, Any]) -> Iterator[str]:
    d, k, shares = facts["features"], facts["components"], facts["explained_variance_ratio"]
    yield f"fitted on {facts['rows']:,} rows of {d:,} features"
    if facts["options"]["normalize"]:
        yield "It scales each row to length 1 first."
    if facts["options"]["missing"] == "mean":
        yield f"It fills gaps with column means. The fit filled {facts['filled_cells']:,}."
    yield f"Its {k:,} components keep {sum(shares):.1%} of the variance.\n"
    if not facts["total_variance"]:
        yield "Every row is the same, so there is nothing for PCA to find."
        return
    yield _verdict(facts["bartlett"]) + "\n"
    for share, count in facts["components_for_share"].items():
        needed = f"{count:,} of {d:,}" if count else f"more than the {k:,} stored"
        yield f"{share:.0%} of the variance takes {needed} components"
    yield "\nThe columns that weigh most:" * bool(k)
    for at, columns in enumerate(facts["heaviest_columns"]):
        weights = ", ".join(f"{name[:30]} {weight:+.2f}" for name, weight in columns.items())
        yield f"PC{at + 1} {shares[at]:>6.1%}  {printable(weights)}"


def _verdict(test: dict[str, Any]) -> str:
    if "refused" in test:
        return f"{test['refused']}."
    p = "p < 0.001" if test["pvalue"] < 0.001 else f"p = {test['pvalue']:.3f}"
    statistic = f"{test['statistic']:,.0f}" if test["statistic"] < 1e300 else "inf"
    figures = f"(Bartlett's test: chi-squared = {statistic}, df = {test['df']:,}, {p})"
    if test["pvalue"] < SIGNIFICANCE:
        return (
            f"The features are correlated, so PCA has something to find\n{figures}.\n"
            "With many rows even faint correlations pass, so judge the gain by these counts:"
        )
    return (
        f"The features show no clear correlation\n{figures}.\n"
        "PCA would do little more than sort them by variance:"
    )
