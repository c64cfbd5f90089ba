"""What the caller asked of a solve."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from gpupca.base.dtypes import Precision


@dataclass(frozen=True)
class Options:
    n_components: int | float | str | None = None
    whiten: bool = False
    center: bool = True
    standardize: bool = False
    ddof: float = 1

    @classmethod
    def checked(cls, k: Any, whiten: Any, center: Any, standardize: Any, ddof: Any) -> Self:
        if is_count(k):
            k = int(k)
        elif not (k is None or k == "mle" or (isinstance(k, Real) and 0 < float(k) < 1)):
            raise ValueError(
                "n_components must be a whole number, a fraction between 0 and 1, 'mle' or None, "
                f"not {k!r}"
            )
        named = {"whiten": whiten, "center": center, "standardize": standardize}
        whiten, center, standardize = (checked_flag(*pair) for pair in named.items())
        if not (isinstance(ddof, int | Real) and float(ddof) >= 0):
            raise ValueError(f"ddof must be a number that is not negative, not {ddof!r}")
        return cls(k, whiten, center, standardize, ddof)  # type: ignore[arg-type]

    @property
    def count(self) -> int | None:
        """The number of components, unless that depends on the variances."""
        k = self.n_components
        return int(k) if isinstance(k, (int, Integral)) else None  # the first is quicker to test

    def check_rank(self, limit: int, what: str) -> None:
        if (self.count or 0) > limit:
            raise ValueError(f"n_components={self.n_components} must be between 0 and {what}")


def checked_flag(name: str, flag: object) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {flag!r}")
    return bool(flag)


def is_count(value: object, least: int = 0) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool) and int(value) >= least


def gathering_precision(precision: Precision, whiten: bool) -> Precision:
    """Whitening would magnify the noise that "fast" leaves in the small components."""
    return "auto" if whiten and precision == "fast" else precision
