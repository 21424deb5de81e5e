"""Grids of runs, the executors that work through them, and their tables."""

from anyshift.studies.running import StudyResult, study
from anyshift.studies.spec import list_studies

__all__ = ["StudyResult", "list_studies", "study"]
