"""Naming a bad row. Bad values are noticed in results, and only then looked for."""

from collections.abc import Iterator

import numpy as np

from gpupca.base.ranges import first_true, slices
from gpupca.inputs.matrix import Matrix

SEARCH_VALUES = 1 << 20
FILLING = "or have a PCA fill them, by missing='mean' (--missing mean)"


def name_row(rows: Matrix, index: int) -> str:
    return f"row {rows.first_row + index:,}" + (f" of {rows.source}" if rows.source else "")


def find_fault(rows: Matrix) -> ValueError | None:
    """Name the first bad row. This reads the rows again, so is for when a result is not finite."""
    for span in slices(rows.shape[0], SEARCH_VALUES // max(rows.shape[1], 1)):
        if rows.weights:
            values = rows.weights.host(span).astype(np.float64)
            if (index := first_true(~np.isfinite(values) | (values < 0))) is not None:
                return ValueError(
                    f"{name_row(rows, span.start + index)} has the weight {values[index]}; "
                    "sample_weight must be finite and not negative"
                )
        if rows.is_sparse and np.isfinite(rows.data[span].data).all():
            continue
        block = rows.host(span)
        with np.errstate(invalid="ignore"):
            if (index := first_true(~np.isfinite(block).all(axis=1))) is not None:
                row = name_row(rows, span.start + index)
                if np.isnan(block[index]).any():
                    return ValueError(f"{row} holds NaN; drop or fill such rows, {FILLING}")
                return ValueError(f"{row} holds infinity; drop or fill such rows")
    return None


def checked(batches: Iterator[Matrix]) -> Iterator[Matrix]:
    """For rows that will be copied, and so lose their file."""
    for batch in batches:
        if fault := find_fault(batch):
            raise fault
        yield batch


def explain_sums(rows: Matrix) -> ValueError:
    too_large = "the values are too large: their squares overflow float64; scale them down"
    return find_fault(rows) or ValueError(too_large)
