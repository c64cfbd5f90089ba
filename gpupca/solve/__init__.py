"""Cv = λv: one method a file, and the plan that chooses among them."""
