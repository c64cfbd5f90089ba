"""outliers: which rows does a model not describe?"""

import json
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

from gpupca.base.dtypes import HostArray
from gpupca.cli import sheet
from gpupca.cli.common import (
    Device,
    Inputs,
    Json,
    Keep,
    Key,
    Model,
    Plot,
    aligned,
    load_model,
    names_of,
    open_inputs,
    share_of,
    suiting,
)
from gpupca.cli.outputs import Force
from gpupca.cli.reading import reading
from gpupca.inputs import Kept, as_rows
from gpupca.io.kept import check_names
from gpupca.io.readers.arrow_types import taken
from gpupca.io.readers.choice import Request
from gpupca.model.outliers import Survey

OWN_COLUMNS = "row", "t2", "error", "beyond"


def outliers(
    model: Model,
    inputs: Inputs,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="Rows to list.")] = 10,
    confidence: Annotated[str, typer.Option(help="Of the control limits.")] = "0.99",
    keep: Keep = None,
    key: Key = None,
    as_json: Json = False,
    plot: Plot = None,
    force: Force = False,
    device: Device = "auto",
    *,
    request: Request,
) -> None:
    """List the rows that lie furthest out: along the components (T2), or away from them."""
    from gpupca.model.estimator import fitted_of

    sheet.check(plot, force)
    if not 0 < (level := share_of(confidence)) < 1:
        raise ValueError(f"--confidence takes a share such as 0.99 or 99%; not {confidence!r}")
    pca = load_model(model, device)
    data = open_inputs(inputs, key, request, keep=names_of(keep), **suiting(pca))
    if kept := as_rows(data).kept:
        check_names(kept.schema, OWN_COLUMNS)
    with reading(data, "measuring") as rows:
        survey = Survey.of(fitted_of(pca), rows, device, level)
    if plot:
        from gpupca.plot.components import draw_outliers

        sheet.save(plot, [partial(draw_outliers, survey)])
    is_beyond = survey.values > survey.limits
    worst = np.argsort(-survey.excess(), kind="stable")[:count]
    others = _kept_rows(kept, worst)
    records = [
        dict(
            zip(
                OWN_COLUMNS,
                (row, *survey.values[row].tolist(), _verdict(is_beyond[row])),
                strict=True,
            )
        )
        | others.get(row, {})
        for row in worst.tolist()
    ]
    limits = [float(limit) if np.isfinite(limit) else None for limit in survey.limits]
    if as_json:
        counts = {"rows": len(is_beyond), "beyond": int(is_beyond.any(axis=1).sum())}
        own = {"confidence": level, "t2_limit": limits[0], "error_limit": limits[1]}
        print(json.dumps(counts | own | {"worst": records}, indent=2, default=str))
        return
    for name, limit, flags in zip(("T2", "reconstruction error"), limits, is_beyond.T, strict=True):
        if limit is not None:
            print(
                f"{flags.sum():,} of {len(flags):,} rows are beyond the "
                f"{100 * level:g}% limit of {name}, {limit:.4g}"
            )
    lines = [[f"{v:.4g}" if n in ("t2", "error") else v for n, v in r.items()] for r in records]
    print(*aligned([list(records[0]), *lines]) if records else (), sep="\n")


def _verdict(is_beyond: HostArray) -> str:
    return ("neither", "t2", "error", "both")[int(is_beyond[0]) + 2 * int(is_beyond[1])]


def _kept_rows(kept: Kept | None, wanted: HostArray) -> dict[int, dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    first = 0
    for batch in kept.read() if kept else ():
        own = wanted[(wanted >= first) & (wanted < first + len(batch))]
        found.update(zip(own.tolist(), taken(batch, own - first).to_pylist(), strict=True))
        first += len(batch)
    return found
