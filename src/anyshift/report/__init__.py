"""One self-contained HTML page for a run or a study."""

from anyshift.report.write import write_report

__all__ = ["write_report"]
