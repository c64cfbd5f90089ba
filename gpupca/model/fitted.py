"""What a `PCA` holds once it has seen rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpupca.backends.protocol import Affine
from gpupca.base.locks import lock_of
from gpupca.base.memo import remembered
from gpupca.gather.moments import Moments, accumulator_of, no_moments_to
from gpupca.inputs import Columns
from gpupca.model.preparation import Preparation
from gpupca.solve.basis import Basis
from gpupca.solve.options import Options, checked_flag
from gpupca.solve.run import solve_sums

EDITABLE = ("mean", "scale", "components", "variances")


@dataclass(eq=False)
class Fitted:
    columns: Columns
    options: Options
    device: str
    moments: Moments | None
    solved: Basis | None = None
    preparation: Preparation = Preparation()  # noqa: RUF009  # which old pickles find here

    @property
    def basis(self) -> Basis:
        """Solved when first read, so that `partial_fit` does not pay for it on every batch."""
        if self.solved is None:
            with lock_of(moments := self.moments_to("be solved")):
                self.solved = solve_sums(accumulator_of(moments), self.options).basis
        return self.solved

    def set_whiten(self, whiten: object) -> None:
        """Whitening only scales the scores, so it takes no new solve."""
        self.options = replace(self.options, whiten=checked_flag("whiten", whiten))
        if self.solved is not None and self.solved.whiten != self.options.whiten:
            self.solved = replace(self.solved, whiten=self.options.whiten)

    def affine(self, inverse: bool = False) -> Affine:
        """The same object while the basis is unchanged, so that a card keeps its copy.

        Callers may edit `components_` in place, so only comparing the values can tell.
        """
        basis = self.basis

        def build() -> tuple[Basis, Affine]:
            frozen = basis.truncate(len(basis.variances))  # which copies
            return frozen, frozen.reconstruction() if inverse else frozen.projection()

        def is_current(built: tuple[Basis, Affine]) -> bool:
            return all(np.array_equal(getattr(built[0], a), getattr(basis, a)) for a in EDITABLE)

        return remembered(basis, inverse, build, is_current)[1]

    def moments_to(self, purpose: str) -> Moments:
        if self.moments is None:
            raise no_moments_to(purpose)
        return self.moments

    def assign(self, field: str, value: ArrayLike) -> None:
        """Replace an array of the basis until the next solve, as to flip a component's sign."""
        array, shape = np.array(value, np.float64), getattr(self.basis, field).shape
        if array.shape != shape:
            raise ValueError(
                f"expected shape {shape}, not {array.shape}; for fewer components use truncate(k)"
            )
        if not np.isfinite(array).all() or (field == "variances" and (array < 0).any()):
            raise ValueError("the values must be finite, and variances not negative")
        changes: dict[str, Any] = {field: array}
        self.solved = replace(self.basis, **changes)
