"""The estimator, what it holds, and its file."""
