"""fit, transform and merge."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

import gpupca
from gpupca.cli import outputs
from gpupca.cli.common import (
    Device,
    Inputs,
    Keep,
    Key,
    Model,
    Output,
    keeping,
    load_model,
    open_inputs,
    progress,
    say,
    share_of,
)
from gpupca.compression.unit_rows import UnitRows
from gpupca.inputs import Source
from gpupca.io.readers.choice import Request
from gpupca.io.skipping import GoodRows
from gpupca.io.writers import write_rows

Components = Annotated[
    str | None,
    typer.Option(
        "--components", "-k", help="How many to keep, a share of the variance such as 0.95, or mle."
    ),
]


def fit(
    inputs: Inputs,
    output: Output,
    components: Components = None,
    key: Key = None,
    whiten: Annotated[bool, typer.Option("--whiten", help="Give scores variance 1.")] = False,
    center: Annotated[bool, typer.Option(help="Subtract the mean.")] = True,
    standardize: Annotated[
        bool, typer.Option("--standardize", help="Give each column variance 1 first.")
    ] = False,
    moments: Annotated[
        bool, typer.Option(help="Keep the covariance, which merge, info and compress need.")
    ] = True,
    precision: Annotated[
        Literal["auto", "double", "fast"], typer.Option(case_sensitive=False, help="Of the sums.")
    ] = "auto",
    device: Device = "auto",
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Fit to the rows scaled to length 1, for cosines.")
    ] = False,
    skip_bad_rows: Annotated[
        bool,
        typer.Option(
            "--skip-bad-rows", help="Leave out rows with NaN or a bad cell, and say which."
        ),
    ] = False,
) -> None:
    """Fit a model to the rows."""
    pca = gpupca.PCA(
        _parse_components(components),
        whiten=whiten,
        center=center,
        standardize=standardize,
        device=device,
        precision=precision,
        moments=moments,
    )
    data = open_inputs(inputs, key, Request(bad_as_nan=skip_bad_rows))
    outputs.check_model(output, inputs, data.paths)
    with progress(data, "fitting") as rows, _skipping(rows, skip_bad_rows, normalize) as good:
        pca.fit(UnitRows(good) if normalize else good)
    pca.save(output, moments=moments)
    _report(pca, output)


def transform(
    model: Model,
    inputs: Inputs,
    output: Output,
    key: Key = None,
    dtype: Annotated[
        Literal["float16", "float32", "float64"] | None,
        typer.Option(case_sensitive=False, help="Of the scores; by default it follows the input."),
    ] = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Scale each row of scores to length 1.")
    ] = False,
    device: Device = "auto",
    keep: Keep = None,
) -> None:
    """Project rows to an .npy or Parquet file of scores, in the same order."""
    from gpupca.model.estimator import projection_of

    pca, data = load_model(model, device), open_inputs(inputs, key, keeping(keep))
    outputs.check_rows(output, inputs, [*data.paths, model])
    result = np.dtype(dtype or data.result_dtype())
    projection = projection_of(pca, dtype=result, normalize=normalize)
    with progress(data, "projecting") as rows:
        count = write_rows(
            output, projection.of_batches(rows), projection.width, result, data.kept()
        )
    print(f"wrote {count:,} × {projection.width:,} {result} to {output}")


def merge(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Fitted on other rows.")],
    output: Output,
    components: Components = None,
    device: Device = "auto",
) -> None:
    """Join models into the one that all their rows would give. Options follow the first."""
    from gpupca.model.estimator import fitted_of

    first, total = load_model(models[0], device), gpupca.Moments(device)
    outputs.check_model(output, (), filter(Path.exists, models))
    seen: dict[Path, Path] = {}
    for path in models:
        model = load_model(path) if seen else first
        if seen.setdefault(path.resolve(), path) is not path:
            raise ValueError(f"{path} is given twice, so its rows would count twice")
        for name in ("whiten", "center", "standardize", "ddof"):
            if getattr(model, name) != getattr(first, name):
                raise ValueError(
                    f"{path} and {models[0]} were fitted with different {name} options"
                )
        fitted_of(first).columns.join(fitted_of(model).columns, str(models[0]), str(path))
        if model.moments_ is None:
            raise ValueError(f"{path} holds no moments, so cannot be merged")
        total += model.moments_
    if components is not None:
        first.n_components = _parse_components(components)
    first.fit_moments(total).save(output)
    _report(first, output)


@contextmanager
def _skipping(rows: Source, is_wanted: bool, needs_length: bool) -> Iterator[Source]:
    if not is_wanted:
        yield rows
        return
    good = GoodRows(rows, needs_length)
    try:
        yield good
    finally:  # on an error too, which may be that too few rows were left
        for line in good.report():
            say("note", line)


def _parse_components(text: str | None) -> int | float | str | None:
    if text is None or text.lower() == "mle":
        return text and "mle"
    if text.isdecimal() and int(text) > 0:
        return int(text)
    share = share_of(text)
    if not 0 < share < 1:
        raise ValueError(f"-k takes a count, a share of the variance below 1, or mle; not {text!r}")
    return share


def _report(pca: "gpupca.PCA", output: Path) -> None:
    print(
        f"{pca.n_components_:,} components of {pca.n_samples_:,} × {pca.n_features_in_:,} keep "
        f"{pca.explained_variance_ratio_.sum():.1%} of the variance ({pca.device_}); wrote {output}"
    )
