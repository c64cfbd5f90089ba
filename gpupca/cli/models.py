"""fit, transform and merge."""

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
    Place,
    SkipBadRows,
    load_model,
    names_of,
    open_inputs,
    say,
    share_of,
    suiting,
)
from gpupca.cli.outputs import Force
from gpupca.cli.reading import reading
from gpupca.gather.moments import are_unit
from gpupca.io.atomic import check_output
from gpupca.io.paths import Location, located
from gpupca.io.readers.choice import Request
from gpupca.io.readers.shard import ending
from gpupca.io.writers import PARQUET_ENDINGS, write_rows
from gpupca.model.quantize import KINDS, REACH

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
    zca: Annotated[bool, typer.Option("--zca", help="Whiten, and rotate back.")] = False,
    eps: Annotated[float, typer.Option(help="Add this to each variance before whitening.")] = 0.0,
    shrinkage: Annotated[
        float, typer.Option(help="Move the variances this share of the way to their mean first.")
    ] = 0.0,
    center: Annotated[bool, typer.Option(help="Subtract the mean.")] = True,
    standardize: Annotated[
        bool, typer.Option("--standardize", help="Give each column variance 1 first.")
    ] = False,
    moments: Annotated[
        bool, typer.Option(help="Keep the covariance, which merge and compress need.")
    ] = True,
    precision: Annotated[
        Literal["auto", "double", "fast"], typer.Option(case_sensitive=False, help="Of the sums.")
    ] = "auto",
    device: Device = "auto",
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Scale rows to length 1, here and in transform.")
    ] = False,
    skip_bad_rows: SkipBadRows = False,
    missing: Annotated[
        Literal["raise", "mean"],
        typer.Option(case_sensitive=False, help="Refuse missing cells, or fill in column means."),
    ] = "raise",
    force: Force = False,
    *,
    request: Request,
) -> None:
    """Fit a model to the rows."""
    if (eps or shrinkage) and not (whiten or zca):
        raise typer.BadParameter("--eps and --shrinkage need --whiten or --zca")
    pca = gpupca.PCA(
        _parse_components(components),
        whiten="zca" if zca else whiten,
        eps=eps,
        shrinkage=shrinkage,
        center=center,
        standardize=standardize,
        device=device,
        precision=precision,
        moments=moments,
        normalize=normalize,
        missing=missing,
    )
    data = open_inputs(inputs, key, request, bad_as_nan=skip_bad_rows, fills=missing == "mean")
    outputs.check(output, "pca", force, data.paths, inputs)
    with reading(data, "fitting") as rows:
        pca.fit(rows)
    if missing == "mean":
        share = pca.n_filled_ / (pca.n_samples_ * pca.n_features_in_)
        say("note", f"filled {pca.n_filled_:,} missing cell(s), {share:.1%} of all")
    pca.save(output, moments=moments, overwrite=force)
    _report(pca, output)


def transform(
    model: Model,
    inputs: Inputs,
    output: Output,
    key: Key = None,
    dtype: Annotated[
        Literal["float16", "float32", "float64", "int8", "bits"] | None,
        typer.Option(case_sensitive=False, help="Of the scores; by default it follows the input."),
    ] = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Scale each row of scores to length 1.")
    ] = False,
    device: Device = "auto",
    keep: Keep = None,
    skip_bad_rows: SkipBadRows = False,
    columns: Annotated[
        bool, typer.Option("--columns", help="Give Parquet the columns PC1, PC2, as CSV has.")
    ] = False,
    reach: Annotated[
        float, typer.Option(help="Of int8: the deviations that 127 stands for.")
    ] = REACH,
    force: Force = False,
    *,
    request: Request,
) -> None:
    """Project rows to an .npy, Parquet or CSV file of scores, in the same order."""
    from gpupca.model.estimator import projection_of, quantizer_of

    pca, is_csv = load_model(model, device), ending(output) == ".csv"
    request = request._replace(bad_as_nan=skip_bad_rows, keep=names_of(keep))
    data = open_inputs(inputs, key, request, **suiting(pca))
    outputs.check(output, "scores", force, [*data.paths, model], inputs)
    if columns and not (is_csv or ending(output) in PARQUET_ENDINGS):
        raise ValueError(f"--columns is for a Parquet file, which {output} is not")
    with reading(data, "projecting") as rows:
        if dtype in KINDS:
            quantizer = quantizer_of(pca, dtype, normalize, reach)
            blocks = quantizer.of_batches(rows)
            width, result, prefix = quantizer.width, quantizer.dtype, "x"  # they are rotated
        else:
            result, prefix = np.dtype(dtype or data.result_dtype()), "PC"
            projection = projection_of(pca, dtype=result, normalize=normalize)
            blocks, width = (batch.data for batch in projection.of_batches(rows)), projection.width
        names = [f"{prefix}{j + 1}" for j in range(width)] if columns or is_csv else None
        count = write_rows(output, blocks, width, result, rows.kept, names, "scores")
    shown = (
        f"{len(pca.get_feature_names_out()):,} bits" if dtype == "bits" else f"{width:,} {result}"
    )
    print(f"wrote {count:,} × {shown} to {output}")


def export(
    model: Model,
    output: Output,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Scale each row of scores to length 1.")
    ] = False,
    force: Force = False,
) -> None:
    """Write a model's transform as an ONNX file, for any runtime."""
    if ending(output) != ".onnx":
        raise ValueError(f"export writes ONNX, so {output} should end in .onnx")
    pca = load_model(model)
    check_output(output, [model])
    pca.to_onnx(output, normalize=normalize, overwrite=force)
    width = len(pca.get_feature_names_out())
    print(f"wrote {output}, from {pca.n_features_in_:,} 'rows' to {width:,} 'scores'")


def merge(
    models: Annotated[
        list[Place],
        typer.Argument(parser=located, metavar="MODEL...", help="Fitted on other rows."),
    ],
    output: Output,
    components: Components = None,
    device: Device = "auto",
    force: Force = False,
) -> None:
    """Join models into the one that all their rows would give. Options follow the first."""
    from gpupca.model.estimator import fitted_of

    first, total = load_model(models[0], device), gpupca.Moments(device)
    outputs.check(output, "pca", force, [path for path in models if path.is_file()])
    seen: dict[tuple[int, bytes], Location] = {}
    for path in models:
        model = load_model(path) if seen else first
        for name in ("whiten", "eps", "shrinkage", "center", "standardize", "ddof"):
            if getattr(model, name) != getattr(first, name):
                raise ValueError(
                    f"{path} and {models[0]} were fitted with different {name} options"
                )
        fitted_of(first).columns.join(fitted_of(model).columns, str(models[0]), str(path))
        if model.moments_ is None:
            raise ValueError(f"{path} holds no moments, so cannot be merged")
        rows = model.n_samples_, model.moments_.mean.tobytes() + model.var_.tobytes()
        if (other := seen.setdefault(rows, path)) is not path:
            raise ValueError(f"the rows of {other} are given twice, the second time in {path}")
        if model.n_filled_:
            raise ValueError(f"{path} has cells filled by its own means; fit all the files at once")
        # Earlier releases did not record --normalize.
        if model.normalize != first.normalize and not (
            are_unit(model.moments_) and are_unit(total)
        ):
            raise ValueError(f"{path} and {models[0]} were fitted with different normalize options")
        total += model.moments_
    if components is not None:
        first.n_components = _parse_components(components)
    first.fit_moments(total).save(output, overwrite=force)
    _report(first, output)


def _parse_components(text: str | None) -> int | float | str | None:
    if text is None or text.lower() == "mle":
        return text and "mle"
    if text.isdecimal() and int(text) > 0:
        return int(text)
    share = share_of(text)
    if not 0 < share < 1:
        raise ValueError(f"-k takes a count, a share of the variance below 1, or mle; not {text!r}")
    return share


def _report(pca: "gpupca.PCA", output: Location) -> None:
    print(
        f"{pca.n_components_:,} components of {pca.n_samples_:,} × {pca.n_features_in_:,} keep "
        f"{pca.explained_variance_ratio_.sum():.1%} of the variance ({pca.device_}); wrote {output}"
    )
