"""What every solver is given, and what it gives back."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gpupca.accumulate import Accumulator
from gpupca.basis import Basis
from gpupca.inputs import Columns
from gpupca.solve.options import Options


@dataclass(frozen=True)
class Problem:
    """The sums of the rows, if they were gathered; and else the rows themselves."""

    options: Options
    gathered: Accumulator | None
    rows: Any = None
    sample_weight: Any = None
    device: str = "auto"


class Solution(NamedTuple):
    basis: Basis
    columns: Columns
    device: str  # where it was found


class Solver(Protocol):
    """A module of this package."""

    def suits(self, problem: Problem) -> bool: ...

    def solve(self, problem: Problem) -> Solution: ...
