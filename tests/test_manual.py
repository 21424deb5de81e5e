"""The README and the pages say what the product does."""

import csv
import re
import shlex
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import httpx
import nbclient
import nbformat
import pandas
import pytest

import anyshift
from anyshift.adapters import ADAPTERS
from anyshift.cli import app
from anyshift.methods import METHODS
from tests.planning import small_world, tints  # noqa: F401
from tests.tiny import write_folders

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "experiments" / "README.md"])


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", text("README.md"), re.DOTALL)


def commands():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def served_label(arguments, picture):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    server = subprocess.Popen([sys.executable, "-m", "anyshift", *arguments, "--port", str(port)])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as web:
            while server.poll() is None:
                try:
                    assert web.get("/").status_code == 200
                except httpx.ConnectError:
                    time.sleep(0.2)
                    continue
                answer = web.post("/predict", content=picture.read_bytes()).json()
                return answer["predictions"][0]["label"]
        pytest.fail("the server stopped")
    finally:
        server.terminate()
        server.wait()


@pytest.mark.usefixtures("small_world")
def test_the_readme_leads_from_a_folder_to_a_served_model(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_folders(tints(), Path("photos"))
    Path("field").mkdir()
    for path in write_folders(tints(45, seed=1), Path("elsewhere")).glob("*/*"):
        path.rename(f"field/{path.parent.name}-{path.name}")

    *steps, serve = [words[1:] for words in commands() if words[0] == "anyshift"]
    for words in steps:
        code, _, said = command(*words, *["--no-page", "--count", 20] * (words[0] == "label"))
        assert code == 0, (words, said)
        if words[0] == "label":  # the page has its own tests
            sheet = pandas.read_csv("labels.csv")
            sheet.assign(label=[Path(x).name[:2] for x in sheet.path]).to_csv(
                "labels.csv", index=False
            )
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert len(rows) == 45 and all(Path(row["path"]).name[:2] == row["label"] for row in rows)
    assert Path("model.onnx").stat().st_size
    assert served_label(serve, Path(rows[-1]["path"])) == rows[-1]["label"]

    for example in blocks("python"):
        exec(example, {})
    assert f"{rows[0]['path']} {rows[0]['label']}" in capsys.readouterr().out


def test_the_readmes_other_commands_are_those_that_are_checked():
    """The demo has its own tests, and the checks run the second line."""
    demo, tests, activate, install = [words for words in commands() if words[0] != "anyshift"]
    assert demo == ["python3", "scripts/run.py", "anyshift", "demo"]
    assert shlex.join(tests) in text(".ci/run")
    assert activate == ["source", ".venv/bin/activate"]
    extras = tomllib.loads(text("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(install[-1].strip(".[]").split(",")) <= extras.keys()


def test_the_tables_show_the_committed_results():
    script = [sys.executable, ROOT / "experiments" / "pages.py", "--check"]
    result = subprocess.run(script, capture_output=True, text=True)
    assert result.returncode == 0, f"Run experiments/pages.py.\n{result.stdout}{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_reference_has_every_command_and_cites_every_method():
    page = text("docs/reference.md")
    for found in app.registered_commands:
        assert f"| `{found.name or found.callback.__name__}" in page
    assert set(re.findall(r"^::: anyshift.(\w+)$", text("docs/api.md"), re.M)) == {
        *anyshift.__all__
    }
    cited = set(", ".join(re.findall(r"^% (.*)", text("CITATIONS.bib"), re.MULTILINE)).split(", "))
    for registry in METHODS, ADAPTERS:
        own = [name for name in registry if registry[name].__module__.startswith("anyshift.")]
        assert {name for name in own if registry[name].citation} <= cited


def test_every_page_is_on_the_site():
    assert {path.name for path in ROOT.glob("docs/*.md")} == set(
        re.findall(r'"([\w-]+\.md)"', text("zensical.toml"))
    )


def test_the_notebook_runs_and_mends_its_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "docs" / "notebook.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    before, after = re.search(r"went from (\d+)% to (\d+)%", nbformat.writes(notebook)).groups()
    assert int(after) > int(before) + 15
