"""Format 2 of a codec's file: format 1, with 12-bit fields for the lead and the rest's length."""

from typing import Any

import numpy as np

from gpupca.compression import layout1
from gpupca.compression.design import Design
from gpupca.inputs import Columns
from gpupca.io.container import Contents

HEAD_BITS = 12


def contents(design: Design, columns: Columns) -> tuple[dict[str, Any], dict[str, Any]]:
    settings, tensors = layout1.contents(design, columns)
    return settings, tensors | {"gains": design.gains}


def read(file: Contents) -> tuple[Design, Columns]:
    fields, columns = layout1.read_shared(file, head=2)
    file.require(fields["metric"] != "cosine", "cosine has no gains")
    file.require(len(fields["bits"]) > 2, "it has no axes")
    file.require((fields["bits"][:2] == HEAD_BITS).all(), "its first two fields are not 12 bits")
    lead, gains = (file.tensor(name, (1 << HEAD_BITS,)) for name in ("lead", "gains"))
    file.require(gains[0] >= 0 and (np.diff(gains) > 0).all(), "its gains do not rise")
    return Design(lead=lead, gains=gains, **fields), columns
