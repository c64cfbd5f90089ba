"""Format 1 of a codec's file. It holds the axes and levels themselves, not a way to remake them."""

from typing import Any, get_args

import numpy as np

from gpupca.compression.design import Design, Metric
from gpupca.compression.levels import MAX_BITS
from gpupca.inputs import Columns
from gpupca.io.container import Contents

TENSORS = ("origin", "axes", "bits", "spreads", "levels", "lead")
SCALARS = {"metric": str, "size": int, "agreement": float}


def contents(design: Design, columns: Columns) -> tuple[dict[str, Any], dict[str, Any]]:
    tensors = {name: getattr(design, name) for name in TENSORS}
    scalars = {name: getattr(design, name) for name in SCALARS}
    return {"design": scalars, "feature_names": columns.names}, tensors


def read(file: Contents) -> tuple[Design, Columns]:
    fields, columns = read_shared(file, head=0)
    is_l2, bits = fields["metric"] == "l2", fields["bits"]
    file.require(len(bits) or is_l2, "it has no axes")
    return Design(lead=file.tensor("lead", (0 if is_l2 else 1 << int(bits[0]),)), **fields), columns


def read_shared(file: Contents, head: int) -> tuple[dict[str, Any], Columns]:
    """All but `lead`. The first `head` fields may be wider than the others."""
    scalars, axes = file.group("design", SCALARS), file.tensor("axes", (None, None))
    m, d = axes.shape
    bits, spreads = file.tensor("bits", (m,), np.uint8), file.tensor("spreads", (m,))
    file.require(scalars["metric"] in get_args(Metric), "its metric is unknown")
    file.require(((bits >= 1) & (bits <= MAX_BITS))[head:].all(), "a width is not 1 to 8 bits")
    file.require(max(bits.sum(), 1) <= 8 * scalars["size"] <= 8 * d, "its size is impossible")
    file.require((spreads > 0).all(), "a spread is not positive")
    origin, levels = file.tensor("origin", (d,)), file.tensor("levels", (2 << MAX_BITS,))
    tensors = {"origin": origin, "axes": axes, "bits": bits, "spreads": spreads, "levels": levels}
    return scalars | tensors, file.columns(d)
