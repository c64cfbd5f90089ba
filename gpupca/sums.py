"""The weight, mean and scatter of some rows, and the formula that adds two sets of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from gpupca.base.dtypes import DOUBLE_NOISE, Array, Floats
from gpupca.base.ranges import slices

OUTER_VALUES, DEVICE_OUTER_VALUES = 1 << 17, 1 << 24  # a GPU must launch each part
ARRAYS = ("weight", "anchor", "offset", "scatter")
NOISES = ("arithmetic_noise", "input_roundoff", "dwarfing")
STORED = ("count", *ARRAYS, *NOISES, "sound", "root")


@dataclass(frozen=True, eq=False)
class Sums:
    """float64 arrays on one device, never changed once made.

    The mean is `anchor + offset`. One float64 would round away the differences between the
    means of blocks whose spread is tiny beside their size.

    Nothing here waits for a device. `xp` is the library of its arrays.
    """

    count: int
    weight: Array  # (), Σ wᵢ
    anchor: Array  # (d,)
    offset: Array  # (d,)
    scatter: Array  # (d, d), Σ wᵢ (xᵢ−μ)(xᵢ−μ)ᵀ; or (d,), its diagonal, where that is all there is
    arithmetic_noise: float = 0.0  # τ: vᵀSv may be off by 1%, and by τ Σ vⱼ² Sⱼⱼ
    input_roundoff: float = 0.0  # u: relative rounding of the rows as they were stored
    # The leading variances that are right in spite of τ: a count, or a share of the total.
    # None if that was not recorded.
    sound: int | float | None = None
    # R, upper triangular and on the host, with RᵀR the scatter; if a variance is too faint for it.
    root: Floats | None = None
    # How many times smaller typical rows' rounding is than their columns' size would suggest,
    # where a few rows such as fill values hold those columns' variance. It is (d,), on the host, if
    # the columns differ in that.
    dwarfing: float | Floats = 1.0

    @property
    def mean(self) -> Array:
        return self.anchor + self.offset

    @property
    def most_dwarfing(self) -> float:
        return float(np.max(self.dwarfing))

    def finite(self, xp: Any) -> Array:
        """A 0-d flag. Any NaN, infinity or negative weight among the rows ends up here."""
        squares = self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal()
        return xp.isfinite(self.offset + squares + self.weight).all()

    def noise_for(self, kept: int | float | None) -> float:
        """τ, as far as it bears on so many components, or such a share."""
        are_sound = kept and self.sound and type(kept) is type(self.sound) and kept <= self.sound
        return DOUBLE_NOISE if are_sound else self.arithmetic_noise

    def decayed(self, keep: float) -> Self:
        """With every row's weight multiplied by `keep`."""
        root = None if self.root is None else self.root * keep**0.5
        return replace(self, weight=self.weight * keep, scatter=self.scatter * keep, root=root)

    def map(self, function: Callable[[Array], Array]) -> Self:
        return replace(self, **{name: function(getattr(self, name)) for name in ARRAYS})


def add(first: Sums | None, second: Sums, xp: Any = np, *, overwrite: bool = False) -> Sums:
    """Chan's pairwise formula: S = S₁ + S₂ + (w₁w₂/w) δδᵀ, with δ = μ₂ − μ₁.

    None is the sum of nothing. If `overwrite`, nothing else holds `second`, so its memory is used.
    """
    if first is None:
        return second
    weight = first.weight + second.weight
    divisor = weight + (weight == 0)
    gap = (second.anchor - first.anchor) + (second.offset - first.offset)

    scatter = second.scatter if overwrite else xp.copy(second.scatter)
    scatter += first.scatter
    add_outer(scatter, gap * xp.sqrt(first.weight / divisor * second.weight))

    # Step from the heavier mean: a side with no weight has no mean to speak of.
    heavier = first.weight >= second.weight
    start = xp.where(heavier, first.anchor, second.anchor)
    step = xp.where(
        heavier,
        first.offset + gap * (second.weight / divisor),
        second.offset - gap * (first.weight / divisor),
    )
    anchor = start + step
    return with_arrays(first, second, weight, anchor, (start - anchor) + step, scatter)


def add_in_place(first: Sums | None, second: Sums) -> Sums:
    """For a part that was just made on the host, and that nothing else holds."""
    return add(first, second, overwrite=True)


def add_outer(scatter: Array, vector: Array, sign: int = 1) -> None:
    """scatter += sign · vvᵀ, some rows at a time, so that no other d × d array is needed."""
    signed = sign * vector
    if scatter.ndim == 1:
        scatter += signed * vector
        return
    most = OUTER_VALUES if isinstance(vector, np.ndarray) else DEVICE_OUTER_VALUES
    for rows in slices(len(vector), most // len(vector)):
        scatter[rows] += signed[rows, None] * vector


def with_arrays(
    first: Sums | None, second: Sums, weight: Array, anchor: Array, offset: Array, scatter: Array
) -> Sums:
    """The sum of the two, given its arrays."""
    parts = [second] if first is None else [first, second]
    return Sums(
        sum(part.count for part in parts),
        weight,
        anchor,
        offset,
        scatter,
        max(part.arithmetic_noise for part in parts),
        _joint_roundoff(parts),
        fewest([part.sound for part in parts if part.arithmetic_noise > DOUBLE_NOISE]),
        second.root if first is None else None,
        joint_dwarfing([part.dwarfing for part in parts]),
    )


def _joint_roundoff(parts: list[Sums]) -> float:
    """Each part's counts by its weight, unless reading that would wait for a device."""
    each, weights = [part.input_roundoff for part in parts], [part.weight for part in parts]
    are_at_hand = all(isinstance(weight, float | np.ndarray) for weight in weights)
    if min(each) == max(each) or not (are_at_hand and 0 < sum(weights) < np.inf):
        return max(each)
    return float(np.average(np.square(each), weights=weights) ** 0.5)


def joint_dwarfing(each: list[float | Floats]) -> float | Floats:
    if not any(isinstance(own, np.ndarray) for own in each):
        return max(map(float, [1, *each]))
    return np.asarray(np.max(np.broadcast_arrays(*each), axis=0))


def fewest(sounds: list[int | float | None]) -> int | float | None:
    known = [sound for sound in sounds if sound is not None]
    if not known or len(known) < len(sounds):
        return None
    return min(known) if len(set(map(type, known))) == 1 else 0


def checked_keep(keep: object) -> float:
    if not (isinstance(keep, Real) and 0 <= float(keep) <= 1):
        raise ValueError(f"keep must be a number from 0 to 1, not {keep!r}")
    return float(keep)


def divisor(count: int, weight: float, ddof: float) -> float:
    """Σw − ddof, which turns a scatter into a covariance."""
    if not ddof >= 0:
        raise ValueError(f"ddof must not be negative, got {ddof!r}")
    if not count:
        raise ValueError("there are no rows (0 samples); at least one is needed")
    if not weight:
        raise ValueError("every sample weight is zero; at least one must be positive")
    if ddof and weight < ddof + 1:
        have = f"{count} sample(s)" if weight == count else f"weights that total {weight:g}"
        raise ValueError(f"ddof={ddof} needs {ddof + 1} samples, but got {have}; use ddof=0")
    return weight - ddof
