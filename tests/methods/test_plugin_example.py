import runpy
import tomllib
from pathlib import Path

from anyshift.methods import METHODS

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "method-plugin"


def install(site):
    """What an installer would leave for the example's pyproject.toml."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    name, version = project["name"].replace("-", "_"), project["version"]
    info = site / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    ((group, points),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{key} = {value}" for key, value in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


def test_example_is_found_by_its_entry_point_and_passes_its_own_test(tmp_path, monkeypatch):
    built_in = {name: METHODS[name] for name in METHODS if name != "confidence-penalty"}
    install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(METHODS, "_entries", built_in)
    monkeypatch.setattr(METHODS, "_loaded", False)

    assert METHODS["confidence-penalty"].__module__ == "confidence_penalty"
    runpy.run_path(str(EXAMPLE / "test_confidence_penalty.py"))["test_contract"]()


def test_the_manual_shows_the_example_as_it_is():
    manual = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    for name in ("confidence_penalty.py", "test_confidence_penalty.py"):
        assert (EXAMPLE / name).read_text() in manual
