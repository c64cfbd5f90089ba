"""The weight, mean and covariance of rows seen so far."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpupca import migrations
from gpupca.base.dtypes import Array, Floats, Precision
from gpupca.base.extras import require
from gpupca.base.locks import lock_of, locked
from gpupca.gather.accumulate import Accumulator
from gpupca.sums import STORED, Sums, add_outer, checked_keep


class Moments:
    """Gathers C = (1/n) Σ (xᵢ−μ)(xᵢ−μ)ᵀ in one pass, in O(d²) memory.

    Use it to stream, to resume, or to fit parts in different places: `a + b` is the moments of
    both sets of rows, and `PCA.fit_moments` solves from them. NumPy's equivalent is `np.cov`.

    Parameters
    ----------
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where the products are taken. "auto" uses a GPU for rows on one, and for large jobs.
    precision : "auto", "double" or "fast"
        How near to float64 the covariance must be.

    Attributes
    ----------
    count : int
        The number of rows, whatever their weights.
    weight : float
        Σ wᵢ, which is `count` without weights.
    mean : ndarray of shape (d,)

    Examples
    --------
    >>> both = gpupca.Moments().update([[1, 2], [3, 6]]) + gpupca.Moments().update([[5, 1]])
    >>> both.count, both.mean
    (3, array([3., 3.]))
    >>> both.covariance(ddof=1)
    array([[ 4., -1.],
           [-1.,  7.]])
    """

    __module__ = "gpupca"

    def __init__(self, device: str = "auto", precision: Precision = "auto") -> None:
        self._accumulator = Accumulator(device, precision)

    @locked
    def update(self, X: Any, sample_weight: Any = None) -> Self:
        """Add an array of rows, or an iterable of them. If this raises, nothing was added."""
        self._accumulator.update(X, sample_weight)
        return self

    @locked
    def forget(self, keep: float) -> Self:
        """Multiply the weight of every row so far by `keep`, from 0 to 1, to follow drift."""
        self._accumulator.forget(checked_keep(keep))
        return self

    def __add__(self, other: "Moments") -> Self:
        if not isinstance(other, Moments):
            return NotImplemented
        mine, theirs = copy.copy(self), copy.copy(other)  # each under its own lock, in turn
        return self._holding(mine._accumulator.plus(theirs._accumulator))

    @property
    @locked
    def count(self) -> int:
        return self._accumulator.count

    @property
    @locked
    def weight(self) -> float:
        return self._accumulator.weight

    @property
    @locked
    def mean(self) -> Floats:
        """μ = Σ wᵢxᵢ / Σ wᵢ."""
        self._accumulator.divisor(0)  # which raises if there are no rows
        return self._accumulator.read(lambda sums: sums.mean)

    def covariance(self, ddof: float = 0, *, as_tensor: bool = False) -> Any:
        """Σ wᵢ (xᵢ−μ)(xᵢ−μ)ᵀ / (Σ wᵢ − ddof), in float64.

        If `as_tensor`, it is a PyTorch tensor, on the device where the rows were gathered.
        """
        return self._matrix(lambda sums, divisor: sums.scatter / divisor, ddof, as_tensor)

    def second_moment(self, *, as_tensor: bool = False) -> Any:
        """Σ wᵢ xᵢxᵢᵀ / Σ wᵢ, which is not centred; otherwise as `covariance`."""

        def about_the_origin(sums: Sums, weight: float) -> Array:
            add_outer(matrix := sums.scatter / weight, sums.mean)
            return matrix

        with np.errstate(over="ignore"):
            if not np.isfinite(self.mean**2).all():
                raise ValueError("the squares of the mean overflow float64; scale the values down")
        return self._matrix(about_the_origin, 0, as_tensor)

    def correlation(self, *, as_tensor: bool = False) -> Any:
        """Pearson's correlations. A constant column has 0 with every column, itself included."""
        covariance = self.covariance(as_tensor=as_tensor)
        spread = covariance.diagonal() ** 0.5
        inverse = (spread > 0) / (spread + (spread == 0))
        correlation = (covariance * (inverse[:, None] * inverse)).clip(-1, 1)
        diagonal = list(range(len(spread)))
        correlation[diagonal, diagonal] = (spread * inverse).round()
        return correlation

    @locked
    def across_ranks(self, process_group: Any = None) -> Self:
        """New moments, of the rows of every rank of `torch.distributed`. All must call this."""
        require("torch", "torch")
        from gpupca.gather import ranks

        return self._holding(ranks.all_reduce(copy.copy(self._accumulator), process_group))

    @locked
    def _matrix(self, of: Callable[[Sums, float], Array], ddof: float, as_tensor: bool) -> Any:
        gathered = self._accumulator
        if gathered.is_lean:  # which would unfold its triangle for each question
            gathered = copy.copy(gathered)
            gathered.is_lean = False
        divisor = gathered.divisor(ddof)
        if not as_tensor:
            return gathered.read(lambda sums: of(sums, divisor))
        require("torch", "torch")
        from gpupca.gather import ranks

        return ranks.tensor_of(gathered, lambda sums: of(sums, divisor))

    def __repr__(self) -> str:
        columns, where = self._accumulator.columns, self._accumulator.backend.name
        return f"<Moments of {self.count:,} rows × {columns.width if columns else 0:,} on {where}>"

    @locked
    def __copy__(self) -> Self:
        return self._holding(copy.copy(self._accumulator))

    @locked
    def __getstate__(self) -> dict[str, Any]:
        """Host arrays and plain values, so that a pickle opens without a GPU."""
        accumulator = self._accumulator
        sums = accumulator.on_host()
        return migrations.stamped(
            {
                "device": accumulator.device,
                "precision": accumulator.precision,
                "names": accumulator.columns and accumulator.columns.names,
                "sums": sums and {name: getattr(sums, name) for name in STORED},
            }
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrations.current("Moments", state)
        self._accumulator = Accumulator(state["device"], state["precision"])
        if state["sums"]:
            self._accumulator.adopt(Sums(**state["sums"]), state["names"])

    def _holding(self, accumulator: Accumulator) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _accumulator=accumulator)
        return twin


def covariance(X: Any, ddof: float = 0) -> Floats:
    """(1/n) Σ (xᵢ−μ)(xᵢ−μ)ᵀ, in float64.

    Parameters
    ----------
    X : array of shape (n, d), or an iterable of such batches
    ddof : float
        Divide by n − ddof instead.

    Examples
    --------
    >>> gpupca.covariance([[1, 2], [3, 6]])
    array([[1., 2.],
           [2., 4.]])
    """
    moments = Moments()
    accumulator_of(moments).components = 0  # only the entries are promised
    accumulator_of(moments).update(X, last=True)
    matrix: Floats = moments.covariance(ddof)
    return matrix


def accumulator_of(moments: Moments) -> Accumulator:
    """What the rest of gpupca works with, inside the public wrapper."""
    return moments._accumulator  # noqa: SLF001


def moments_of(gathered: Accumulator) -> Moments:
    """A copy, as users are given it."""
    with lock_of(gathered):
        if not gathered.is_lean:
            gathered.total()  # here, so that each copy need not multiply a pool
        return Moments()._holding(copy.copy(gathered))  # noqa: SLF001


def mean_square(moments: Moments) -> float:
    return float(moments.covariance().trace() + moments.mean @ moments.mean)


def are_unit(moments: Moments) -> bool:
    return abs(mean_square(moments) - 1) <= 2e-3


def no_moments_to(purpose: str) -> ValueError:
    return ValueError(
        f"this model cannot {purpose}: it has no moments, since it was fitted or saved without "
        "them, or on rows too wide for them"
    )
