"""The k largest eigenpairs from products alone: block Lanczos, with thick restarts.

Every new block is made orthogonal to the whole basis, so the residuals that the recurrence gives
are the true ones, to rounding. docs/method.md says when this is used.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from gpupca.backends.cpu.backend import CPU
from gpupca.backends.protocol import Backend
from gpupca.base.dtypes import Array, Floats

# V ↦ VC, for vectors as rows, where the trace of C is about 1.
Operator: TypeAlias = Callable[[Array], Array]

LOOKALIKE = 1000  # eigenvalues within this many tolerances might be found as one
# A spectrum is flat if so many blocks find nothing so many deviations above its mean.
SURVEY_BLOCKS, FLAT_DEVIATIONS = 6, 2.2


class Goal(NamedTuple):
    """‖Cv − λv‖ must be within a share of λ₁. So that small pairs are as good as a dense solver's,
    it must also be within a share of λ, as far as rounding allows."""

    of_largest: float = 1e-11
    of_itself: float = 1e-9
    leaves_flat: bool = False  # to another solver

    def tolerances(self, values: Floats) -> Floats:
        largest = max(values[0], 0.0)
        return np.clip(self.of_itself * values, 1e-15 * largest, self.of_largest * largest)


DOUBLE, SINGLE = Goal(), Goal(1e-6, 1e-5)


def basis_size(k: int, block: int) -> int:
    return max(3 * k, k + 10 * block) + block


def top_pairs(
    backend: Backend,
    multiply: Operator,
    d: int,
    k: int,
    block: int,
    most_vectors: int,
    goal: Goal = DOUBLE,
) -> tuple[Floats, Floats] | None:
    """As `Backend.eigh`, or None if that takes products with more than `most_vectors`."""
    while 2 * basis_size(k, block) <= d:
        search = _Search(backend, multiply, d, k, block)
        values = search.run(most_vectors, goal)
        if values is None:
            break
        if not _may_lack_copies(values, block, goal):
            return values, search.vectors(k)
        block, most_vectors = min(k, 4 * block), most_vectors - search.multiplied
    return None


def _may_lack_copies(values: Floats, block: int, goal: Goal) -> bool:
    """A block of b vectors is sure to find only b copies of a repeated eigenvalue.

    More would matter only if they took the place of something smaller.
    """
    if block >= len(values):
        return False
    tolerances, first, last = (
        goal.tolerances(values)[:-block],
        values[:-block],
        values[block - 1 : -1],
    )
    is_full = first - last <= LOOKALIKE * tolerances
    return bool((is_full & (first - values[-1] > tolerances)).any())


class _Search:
    def __init__(self, backend: Backend, multiply: Operator, d: int, k: int, block: int) -> None:
        self._backend, self._multiply, self._k, self._block = backend, multiply, k, block
        self._random = np.random.default_rng(0)
        size = basis_size(k, block)
        self._basis = backend.xp.empty((size, d), np.float64)  # Q, orthonormal rows
        self._projected = np.zeros((size, size))  # QCQᵀ; only its lower triangle is kept
        self._used = self.multiplied = 0
        self._rotation = np.empty(0)  # from the basis to the best vectors so far

    def run(self, most_vectors: int, goal: Goal) -> Floats | None:
        k, b, size = self._k, self._block, len(self._basis)
        fresh = self._orthonormal(self._noise(b))
        while self.multiplied + b <= most_vectors:
            fresh, coupling = self._extend(fresh)
            if goal.leaves_flat and self.multiplied == SURVEY_BLOCKS * b and self._is_flat():
                return None
            is_full = self._used + b > size
            # A small eigensolve after every few products costs little beside them.
            if not (is_full or (self._used >= k + b and self.multiplied % (4 * b) == 0)):
                continue
            values, self._rotation = CPU.eigh(self._projected[: self._used, : self._used], size)
            residuals = np.linalg.norm(self._rotation[:k, -b:] @ coupling, axis=1)
            if (residuals <= goal.tolerances(values[:k])).all():
                return values[:k]
            if is_full:
                self._restart(values[: k + (size - k) // 3])
        return None

    def vectors(self, count: int) -> Floats:
        found: Floats = self._backend.to_host(self._rotated(count))
        return found

    def _is_flat(self) -> bool:
        """Its pairs would take more products than a dense solver's time. The first block is
        random, so its products give the mean of the eigenvalues, and their deviation."""
        b, known = self._block, self._projected[: self._used, : self._used]
        mean, deviation = known[:b, :b].trace() / b, np.linalg.norm(known[b:, :b]) / b**0.5
        return bool(CPU.eigh(known, 1)[0][0] - mean < FLAT_DEVIATIONS * deviation)

    def _extend(self, fresh: Array) -> tuple[Array, Floats]:
        """Take in a block. Gives the next, and how much of that its product holds."""
        backend, start = self._backend, self._used
        self._used += len(fresh)
        self.multiplied += len(fresh)
        self._basis[start : self._used] = fresh
        known, product = self._basis[: self._used], self._multiply(fresh)
        overlaps = product @ known.T
        self._projected[start : self._used, : self._used] = backend.to_host(overlaps)
        product -= overlaps @ known
        following = self._orthonormal(product)
        return following, backend.to_host(product @ following.T)

    def _restart(self, values: Floats) -> None:
        """Keep only the best vectors."""
        kept = len(values)
        self._basis[:kept] = self._rotated(kept)
        self._projected[:kept, :kept], self._used = np.diag(values), kept

    def _rotated(self, count: int) -> Array:
        return self._backend.to_device(self._rotation[:count]) @ self._basis[: self._used]

    def _orthonormal(self, block: Array) -> Array:
        """As many rows, which span `block` and are orthogonal to the basis.

        Where the rank is too low, rounding noise is scaled up, or fresh noise put in, to fill them.
        """
        backend, known, is_clean = self._backend, self._basis[: self._used], False
        for _ in range(20):
            squares, axes = CPU.eigh(backend.to_host(block @ block.T), len(block))
            if not np.isfinite(squares).all():
                raise ValueError("the rows gave values that are not finite when read again")
            is_unit = is_clean and squares[-1] > 0.25  # then this last scaling loses nothing
            lengths = np.sqrt(np.maximum(squares, max(1e-16 * squares[0], 1e-200)))
            block = backend.to_device(axes / lengths[:, None]) @ block
            if is_unit:
                return block
            if is_clean and (lost := int((squares < 1e-20).sum())):
                block[len(block) - lost :] = self._noise(lost)
            if self._used:
                block -= (block @ known.T) @ known
            is_clean = True
        raise np.linalg.LinAlgError("no orthogonal block was found")

    def _noise(self, count: int) -> Array:
        d = self._basis.shape[1]
        return self._backend.to_device(self._random.standard_normal((count, d)) / np.sqrt(d))
