"""What a `PCA` holds once it has seen rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpupca import solve
from gpupca.basis import Basis
from gpupca.inputs import Columns
from gpupca.moments import Moments, accumulator_of, no_moments_to


@dataclass(eq=False)
class Fitted:
    columns: Columns
    options: solve.Options
    device: str
    moments: Moments | None
    solved: Basis | None = None

    @property
    def basis(self) -> Basis:
        """Solved when first read, so that `partial_fit` does not pay for it on every batch."""
        if self.solved is None:
            problem = solve.Problem(self.options, accumulator_of(self.moments_to("be solved")))
            self.solved = solve.choose(problem).solve(problem).basis
        return self.solved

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
