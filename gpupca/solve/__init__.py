"""Cv = λv: one method a file, and the choice among them."""

from gpupca.solve import dense, from_rows, gram, top_k
from gpupca.solve.options import Options, gathering_precision, is_count
from gpupca.solve.problem import Problem, Route, Solution, Solver
from gpupca.solve.routes import route_for

__all__ = [
    "Options",
    "Problem",
    "Route",
    "Solution",
    "choose",
    "gathering_precision",
    "is_count",
    "route_for",
]

SOLVERS: tuple[Solver, ...] = (
    gram,
    from_rows,
    top_k,
    dense,
)  # the first that suits a problem takes it


def choose(problem: Problem) -> Solver:
    return next(solver for solver in SOLVERS if solver.suits(problem))
