"""What the caller asked of a solve."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from gpupca.base.dtypes import Precision

Whiten: TypeAlias = bool | Literal["zca"]


@dataclass(frozen=True)
class Options:
    n_components: int | float | str | None = None
    whiten: Whiten = False
    center: bool = True
    standardize: bool = False
    ddof: float = 1
    eps: float = 0.0
    shrinkage: float = 0.0

    @classmethod
    def checked(
        cls,
        k: Any,
        whiten: Any,
        center: Any,
        standardize: Any,
        ddof: Any,
        eps: Any = 0.0,
        shrinkage: Any = 0.0,
    ) -> Self:
        if is_count(k):
            k = int(k)
        elif not (k is None or k == "mle" or (isinstance(k, Real) and 0 < float(k) < 1)):
            raise ValueError(
                "n_components must be a whole number, a fraction between 0 and 1, 'mle' or None, "
                f"not {k!r}"
            )
        if not (
            isinstance(whiten, bool | np.bool_) or (isinstance(whiten, str) and whiten == "zca")
        ):
            raise ValueError(f"whiten must be True, False or 'zca', not {whiten!r}")
        whiten = whiten if isinstance(whiten, str) else bool(whiten)
        if not (isinstance(eps, Real) and 0 <= float(eps) < math.inf):
            raise ValueError(f"eps must be finite and not negative, not {eps!r}")
        if not (isinstance(shrinkage, Real) and 0 <= float(shrinkage) <= 1):
            raise ValueError(f"shrinkage must be from 0 to 1, not {shrinkage!r}")
        center, standardize = (
            checked_flag("center", center),
            checked_flag("standardize", standardize),
        )
        if not (isinstance(ddof, int | Real) and float(ddof) >= 0):
            raise ValueError(f"ddof must be a number that is not negative, not {ddof!r}")
        return cls(k, whiten, center, standardize, ddof, float(eps), float(shrinkage))  # type: ignore[arg-type]

    @property
    def whitening(self) -> dict[str, Any]:
        """Those that only scale the scores, and so take no new solve. A `Basis` has them too."""
        return {"whiten": self.whiten, "eps": self.eps, "shrinkage": self.shrinkage}

    @property
    def count(self) -> int | None:
        """The number of components, unless that depends on the variances."""
        k = self.n_components
        return int(k) if isinstance(k, (int, Integral)) else None  # the first is quicker to test

    @property
    def kept(self) -> int | float | None:
        """As gathering is told it."""
        k = self.n_components
        return self.count if self.count is not None or k in (None, "mle") else float(k or 0)

    def check_rank(self, limit: int, what: str) -> None:
        if (self.count or 0) > limit:
            raise ValueError(f"n_components={self.n_components} must be between 0 and {what}")


def checked_flag(name: str, flag: object) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {flag!r}")
    return bool(flag)


def is_count(value: object, least: int = 0) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool) and int(value) >= least


def gathering_precision(precision: Precision, whiten: Whiten) -> Precision:
    """Whitening would magnify the noise that "fast" leaves in the small components."""
    return "auto" if whiten and precision == "fast" else precision
