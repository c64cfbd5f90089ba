"""Whether a codec serves rows that it was not fitted on."""

import numpy as np

from gpupca.base.dtypes import HostArray
from gpupca.compression.layouts import Layout
from gpupca.compression.maps import squared_errors
from gpupca.compression.rerank import as_encoded

SAMPLE = 256, 16 << 20  # the most rows, and bytes
# A loss is a squared error over a row's energy. These are a random rotation's, by bits a column.
DATA_FREE = (1, 2, 3, 4, 8), (0.40, 0.12, 0.035, 0.01, 0)
HARMLESS_LOSS, MOST_RATIO = 0.025, 1.5
SHARE = 0.75  # of the rows must fit, so a few wild ones do not stop the rest


@np.errstate(all="ignore")
def check_fit(layout: Layout, sample: HostArray) -> None:
    """Refuse rows whose codes are clearly worse than both the fitted rows' and a data-free code."""
    if not len(sample):
        return
    rows = as_encoded(sample, layout.metric)
    errors, energies = squared_errors(layout, rows), layout.energy(rows)
    # Rows far from the fitted ones have errors in step with that distance, which hide their order.
    spreads = np.square(rows - rows.mean(axis=0)).sum(axis=1) if len(rows) > 1 else np.inf
    energies = np.minimum(energies, np.maximum(spreads, 9 * layout.usual_energy))
    error, energy = np.quantile([errors, energies], SHARE, axis=1)
    loss = error / max(energy, layout.usual_energy / 4)
    usual = max(layout.expected_loss, np.interp(8 * layout.size / rows.shape[1], *DATA_FREE))
    if loss > (HARMLESS_LOSS + MOST_RATIO * usual) * (1 + 1 / len(rows)):
        raise ValueError(
            f"these rows are so unlike those that the codec was fitted on that searches would miss "
            f"their neighbours: their codes' squared error is {loss:.0%} of their spread, where "
            f"{layout.expected_loss:.0%} is usual. If they are from the same embedding model, fit "
            "a new index with such rows among the others"
        )
