"""Part of a sparse matrix as a dense block. CuPy's own way sorts the entries, and waits."""

from typing import Any

import numpy as np

from gpupca.backends.cuda.card import THREADS, Card
from gpupca.base.dtypes import Array
from gpupca.base.ranges import ceil_div


def dense_part(card: Card, csr: Any, rows: slice, columns: slice) -> Array:
    (top, bottom, _), (left, right, _) = rows.indices(csr.shape[0]), columns.indices(csr.shape[1])
    block = card.xp.zeros((bottom - top, right - left), csr.dtype)
    # CuPy's constructor keeps strided arrays as they are, but a kernel ignores strides.
    starts, places, data = map(card.xp.ascontiguousarray, (csr.indptr[top:], csr.indices, csr.data))
    if not starts.dtype == places.dtype == np.int32:  # the kernel reads both as one type
        starts, places = (a.astype(np.int64, copy=False) for a in (starts, places))
    values, out = (a.view(np.uint8) if a.dtype == np.bool_ else a for a in (data, block))
    index = "int" if places.dtype == np.int32 else "long long"
    defines = f"INPUT_{values.dtype.name.upper()}", f"INDEX {index}"
    if block.size:
        card.kernel("densify.cu", "densify", defines)(
            (ceil_div(len(block), THREADS),),
            (THREADS,),
            (starts, places, values, len(block), int(left), block.shape[1], out),
        )
    return block
