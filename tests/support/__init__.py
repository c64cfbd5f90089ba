"""What the tests share: right answers, models of the kernels, a simulated card, and programs."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
