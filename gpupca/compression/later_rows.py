"""Encoding rows that a codec was not fitted on, with a warning if they are unlike those."""

import warnings
from collections.abc import Iterator
from typing import Any

from gpupca.compression.codec import Codec, encoding_of, layout_of
from gpupca.compression.maps import squared_errors
from gpupca.compression.rerank import as_encoded
from gpupca.compression.sample import Sample
from gpupca.inputs import Matrix

SAMPLE = 256, 16 << 20  # the most rows, and bytes
# How many times the expected error is too much: for many rows, and the further margin for one.
MOST_RATIO, LONE_MARGIN = 1.4, 2.0
LEAST_LOSS = 0.01  # of the rows' energy; less does no harm to a search


def encoded(codec: Codec, X: Any) -> Iterator[Matrix]:
    sample, layout = Sample(*SAMPLE), layout_of(codec)
    yield from encoding_of(codec).of_batches(X, sample.add)
    if not len(rows := sample.shuffled()):
        return
    rows = as_encoded(rows, layout.metric)
    energy = layout.energy(rows).sum()
    loss = squared_errors(layout, rows).sum() / energy if energy > 0 else 0
    if loss > LEAST_LOSS + (MOST_RATIO + LONE_MARGIN / len(rows) ** 0.5) * layout.expected_loss:
        warnings.warn(
            f"these rows fit the codec badly: their codes' squared error is {loss:.0%} of their "
            f"spread, where {layout.expected_loss:.0%} is usual. If they are from the same "
            "embedding model, fit again with such rows among the others",
            UserWarning,
            stacklevel=4,
        )
