"""The CPU backend: a compiled kernel where there is one, and NumPy for the rest."""
