import json
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_results_page_shows_the_committed_results():
    script = runpy.run_path(str(ROOT / "benchmarks" / "auto_tables.py"))
    results = json.loads(script["RESULTS"].read_text(encoding="utf-8"))
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    for table in script["TABLES"]:
        assert table(results) in page
