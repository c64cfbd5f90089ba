"""Cv = λv: one method a file, and the plan that chooses among them."""

from gpupca.solve.options import Options

__all__ = ["Options"]  # old pickles name it here
