"""How far a few rows, such as fill values, dwarf the rest; and in which columns."""

from collections.abc import Sequence

import numpy as np

from gpupca.base.dtypes import Floats
from gpupca.inputs import Matrix
from gpupca.sums import Sums

SAMPLE_ROWS, TELLING_ROWS = 64, 8
SKEWED = 5  # a long tail lifts a column's size so far, and its rounding with it
CHANCE = 30  # a few values may be so many times under their column's size by chance


def dwarfing_of(size: float) -> float:
    """Given the size of typical rows, as a share of their columns'. A third is still ordinary."""
    return max(1, 1 / (3 * float(size))) if size else 1


def sample_of(rows: Matrix, count: int = 12) -> Floats:
    """At uneven steps, so that no period in the rows is met each time."""
    places = np.unique((np.arange(count) * 0.618034 % 1 * rows.shape[0]).astype(np.intp))
    return np.asarray(rows.pick(places), np.float64)


def sizes_of(sums: Sums) -> Floats:
    """Each column's root mean square, from sums on the host."""
    return np.asarray(np.hypot(np.sqrt(sums.scatter.diagonal().clip(0) / sums.weight), sums.mean))


def typical_sizes(parts: Sequence[Sums], rows: Matrix | None = None) -> Floats:
    """What the columns' sizes would be without such rows; infinite where only zeros were seen."""
    found = [(part.count, sizes_of(part) / part.dwarfing) for part in parts]
    if rows:
        values = np.sort(np.abs(sample_of(rows, SAMPLE_ROWS)), axis=0)
        zeros = (values == 0).sum(axis=0, keepdims=True)
        # A third of the way up, since fill values may be many.
        at = np.minimum(zeros + (len(values) - zeros) // 3, len(values) - 1)
        found.append((len(values), 3 * np.take_along_axis(values, at, 0)[0]))
    sizes = np.array([own for n, own in found if n >= TELLING_ROWS] or [own for _, own in found])
    return np.asarray(sizes.min(axis=0, where=sizes > 0, initial=np.inf))


def by_column(most: float, sizes: Floats, typical: Floats) -> float | Floats:
    """`Sums.dwarfing`. The other columns keep their own rounding, or it would be whitened."""
    times = np.minimum(np.where(np.isinf(typical), most, sizes / typical), most)
    top = times.max(where=np.isfinite(typical), initial=1)
    if top < SKEWED:  # rows of low rank are often short by chance, which `most` cannot tell
        return 1.0
    each = np.where(times > min(CHANCE, top**0.5), np.where(times > top / 10, most, times), 1.0)
    return most if each.min() == most else each
