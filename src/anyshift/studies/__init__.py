"""Grids of runs, the executors that work through them, and their tables."""
