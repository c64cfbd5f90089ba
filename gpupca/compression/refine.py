"""The second tier: what each code leaves of its row, in 8 or 16 bits a column.

A residual is far shorter than its row, so the same bits hold it far more exactly. With a scale of
its own it is never clipped. It adds one product to the score that the code has given already.
"""

from typing import Literal, TypeAlias, get_args

import numpy as np

from gpupca.base.dtypes import Floats, HostArray
from gpupca.compression.layouts import Layout
from gpupca.compression.maps import decoded_exactly
from gpupca.compression.rerank import as_encoded

Kind: TypeAlias = Literal["int8", "float16"]

SHORTLIST, MARGIN_SHARE = 40, 0.9  # with which a search takes under twice as long
LARGEST = 127  # of a residual's values, over its scale


class Refinement:
    def __init__(self, layout: Layout, kind: Kind) -> None:
        self.kind, self._layout = kind, layout
        # The bias is what the residual adds to the row's squared distance from the centre.
        head = ("scale", "<f8"), ("bias", "<f8")
        self.record = np.dtype([*head, ("values", kind, (len(layout.origin),))])

    @classmethod
    def of(cls, layout: Layout, kind: Kind | None) -> "Refinement | None":
        check_kind(kind)
        return kind and cls(layout, kind)

    def encode(self, rows: HostArray, codes: HostArray) -> HostArray:
        """The bytes of a record for each row."""
        decoded = decoded_exactly(self._layout, codes)
        gaps = as_encoded(rows, self._layout.metric) - decoded
        stored = np.empty((len(rows), self.record.itemsize), np.uint8)
        records = self._records(stored)
        records["scale"] = scales = np.abs(gaps).max(axis=1) / LARGEST
        gaps /= (scales + (scales == 0))[:, None]
        records["values"] = np.rint(gaps) if self.kind == "int8" else gaps
        gaps = self.residuals(stored)
        records["bias"] = np.vecdot(gaps, 2 * (decoded - self._layout.centre) + gaps)
        return stored

    def residuals(self, stored: HostArray) -> Floats:
        records = self._records(stored)
        return np.asarray(records["values"] * records["scale"][:, None])

    def corrections(self, queries: Floats, stored: HostArray) -> Floats:
        """What to add to the codes' scores. `stored` has a list of rows for each query."""
        records, metric = self._records(stored), self._layout.metric
        points = queries if metric == "ip" else queries - self._layout.centre
        products = (records["values"].astype(np.float64) @ points[:, :, None])[:, :, 0]
        products *= records["scale"]
        if metric != "ip":  # a cosine is 1 − distance² / 2, where an error in length does no harm
            products -= records["bias"] / 2
        return np.asarray(-2 * products if metric == "l2" else products)

    def _records(self, stored: HostArray) -> HostArray:
        return stored.view(self.record)[..., 0]


def check_kind(kind: object) -> None:
    if kind is not None and kind not in get_args(Kind):
        raise ValueError(f"refine must be 'int8', 'float16' or None, not {kind!r}")
