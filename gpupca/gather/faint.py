"""Variances too faint for a float64 scatter, which ends at about 1e-15 of its diagonal.

If a probe finds one, the sums carry a root R, with RᵀR the scatter. QR builds it, which squares
nothing and so reaches twice as many decades, but is several times slower.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import DOUBLE_NOISE, EPSILON, Floats, is_narrow
from gpupca.base.ranges import slices
from gpupca.gather.dwarfing import by_column, sizes_of, typical_sizes
from gpupca.gather.probe import Probe
from gpupca.inputs import Matrix
from gpupca.sums import Sums

BLOCK_VALUES = 1 << 21


def rooted(
    total: Sums,
    backend: Backend,
    probe: Probe | None,
    parts: Iterable[Sums | None],
    rows: Matrix | None = None,
) -> Sums:
    """`total`, the sum of `parts` and `rows`, with a root if any of those varies along `probe`."""
    if probe is None:
        return replace(total, root=None, dwarfing=1.0)
    known = [part.map(backend.to_host) for part in parts if part and float(part.weight)]
    # Rows would show how far off the axes are, and scatters cannot.
    of_rows = probe.of_rows(rows, backend) if rows else float(probe.may_leak)
    if not (found := max([of_rows, *map(probe.of_sums, known)])):
        return replace(total, root=None, dwarfing=1.0)
    whole = total.map(backend.to_host)
    root = joined_root(whole, known, rows) if probe.is_faint else None
    dwarfing = by_column(found, sizes_of(whole), typical_sizes(known, rows)) if found > 1 else 1.0
    return replace(total, root=root, dwarfing=dwarfing)


def joined_root(total: Sums, parts: list[Sums], rows: Matrix | None = None) -> Floats:
    """All are on the host. Of `total`, only the mean is read."""
    from scipy.linalg import lapack

    d = len(total.anchor)

    def of_part(part: Sums) -> Floats:
        gap = (part.anchor - total.anchor) + (part.offset - total.offset)
        return np.vstack([root_of(part), np.sqrt(part.weight) * gap])

    def of_rows(rows: Matrix) -> Iterator[Floats]:
        for span in slices(rows.shape[0], max(4 * d, BLOCK_VALUES // d)):
            block = (rows.host(span).astype(np.float64) - total.anchor) - total.offset
            weights = rows.weights.host(span).astype(np.float64) if rows.weights else np.ones(1)
            yield block * np.sqrt(weights)[:, None]

    root = np.empty((0, d))
    for block in chain(map(of_part, parts), of_rows(rows) if rows else ()):
        if len(stack := np.vstack([root, block])):  # geqrt takes half the time of NumPy's QR
            root = np.triu(lapack.dgeqrt(min(32, *stack.shape), stack)[0][:d])
    return root


def root_of(sums: Sums) -> Floats:
    """Of sums on the host. Without a root of their own, what their scatter cannot show is null."""
    if sums.root is not None:
        return sums.root
    spread = np.sqrt(sums.scatter.diagonal().clip(0))
    divisors = spread + (spread == 0)
    values, vectors = np.linalg.eigh(sums.scatter / divisors / divisors[:, None])
    is_shown = values > max(DOUBLE_NOISE, 4 * EPSILON * values[-1])
    root = np.sqrt(values[is_shown, None]) * vectors.T[is_shown]
    if is_narrow(sums.input_roundoff) and len(root) < np.count_nonzero(spread):
        root = _without_chance(root)
    return np.asarray(root * spread)


def _without_chance(root: Floats) -> Floats:
    """Of a correlation. A total's rounding has been dropped, but for the part that other columns
    explain by chance. That would pass for their own variance, if they are far smaller."""
    from scipy.linalg import qr, solve_triangular

    triangle, order = qr(root, mode="r", pivoting=True)
    own, redundant = np.split(triangle, [len(root)], axis=1)
    inverse = solve_triangular(own, np.eye(len(root)))
    explained, errors = inverse @ redundant, np.linalg.norm(inverse, axis=1, keepdims=True)
    chance = own @ (explained * (explained**2 < DOUBLE_NOISE * errors**2))
    # Like columns may matter together, though neither does alone.
    redundant -= chance * (np.sum(chance**2, axis=0) < 10 * DOUBLE_NOISE)
    return np.asarray(triangle[:, np.argsort(order)])
