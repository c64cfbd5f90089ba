"""Batches of rows into sums."""
