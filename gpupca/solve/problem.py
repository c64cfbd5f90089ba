"""What every solver is given, and what it gives back."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from gpupca.accumulate import Accumulator
from gpupca.basis import Basis
from gpupca.inputs import Columns
from gpupca.solve.options import Options


class Route(Enum):
    """How the rows are to be read."""

    MOMENTS = auto()  # once, into a covariance
    GRAM = auto()  # by ranges of columns
    PASSES = auto()  # again for each product


@dataclass(frozen=True)
class Problem:
    """The sums of the rows, if they were gathered; and else the rows themselves."""

    options: Options
    gathered: Accumulator | None
    rows: Any = None
    sample_weight: Any = None
    device: str = "auto"
    route: Route = Route.MOMENTS


class Solution(NamedTuple):
    basis: Basis
    columns: Columns
    device: str  # where it was found


class Solver(Protocol):
    """A module of this package."""

    def suits(self, problem: Problem) -> bool: ...

    def solve(self, problem: Problem) -> Solution: ...
