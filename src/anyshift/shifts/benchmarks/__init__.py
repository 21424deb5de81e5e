"""Benchmarks: which images a model trains on, and which it is then scored on."""

from anyshift.shifts.benchmarks.base import BENCHMARKS, Benchmark, Task
from anyshift.shifts.benchmarks.datasets import default_root
from anyshift.shifts.benchmarks.fetching import Fetched, fetch

__all__ = ["BENCHMARKS", "Benchmark", "Fetched", "Task", "default_root", "fetch"]
