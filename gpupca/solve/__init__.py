"""Cv = λv: one method a file, and the choice among them."""

from typing import Any

from gpupca.solve import dense, gram
from gpupca.solve.options import Options, gathering_precision, is_count
from gpupca.solve.problem import Problem, Solution, Solver

__all__ = [
    "Options",
    "Problem",
    "Solution",
    "choose",
    "gathering_precision",
    "is_count",
    "needs_moments",
]

SOLVERS: tuple[Solver, ...] = (gram, dense)  # the first that suits a problem takes it


def needs_moments(rows: Any) -> bool:
    """False where a solver does better from the rows themselves."""
    return not gram.is_wide(rows)


def choose(problem: Problem) -> Solver:
    return next(solver for solver in SOLVERS if solver.suits(problem))
