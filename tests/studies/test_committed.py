"""The results in experiments/studies/ keep their keys, and keep giving their tables."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest

from anyshift import UserError
from anyshift.encoders.architectures.base import ARCHITECTURES
from anyshift.methods import METHODS
from anyshift.studies import study
from anyshift.studies.grid import Selection, extend_study, resolve_rows
from anyshift.studies.plan import read_plans
from anyshift.studies.protocols import KeyIndex, scoring_protocol
from anyshift.studies.results import read_results
from anyshift.studies.spec import read_study
from anyshift.studies.tables import study_tables
from tests.studies.small import write_study

FOLDER = Path(__file__).parents[2] / "experiments" / "studies"
RESULTS = read_results(FOLDER)
PLANS = {plan.name.removesuffix("-cpu"): plan for plan in read_plans(FOLDER)}
SCORE = {"protocol": {}, "images": 1, "balanced_accuracy": 0.5}


@pytest.fixture
def draft_methods(monkeypatch):
    """One study's methods are registered by its own script."""
    for registry in (METHODS, ARCHITECTURES):
        monkeypatch.setattr(registry, "_entries", {name: registry[name] for name in registry})
    runpy.run_path(str(FOLDER.parent / "iai_draft.py"))


def study_file(name):
    own = FOLDER / f"{name}.toml"
    return own if own.exists() else name


@pytest.mark.parametrize("name", PLANS)
def test_every_committed_run_has_the_key_that_its_study_asks_for(name, draft_methods):
    spec, _ = extend_study(read_study(study_file(name)).spec, Selection(), PLANS[name].added)
    keys, sections = KeyIndex(RESULTS.protocols), {s.label: s for s in PLANS[name].sections}
    found = []
    for entry in spec.benchmarks:
        stored = {row.label: row.runs for row in sections[entry.title].rows}
        # A key holds the hash of a file of weights, and that file is not committed.
        own_weights = "weights" in spec.settings | entry.settings
        for row in resolve_rows(
            spec, entry, {"weights": "none"} if own_weights else {}, Selection()
        ):
            runs = [
                run
                for by_seed in stored.get(row.plan.label, {}).values()
                for run in by_seed.items()
            ]
            for seed, key in runs:
                if old := RESULTS.protocols.get(key):
                    limit = spec.source_limit or entry.source_limit
                    protocol = row.protocol.for_run(seed, old["source"], limit)
                    if own_weights:
                        protocol.values["settings"]["weights"] = old["settings"]["weights"]
                    found.append((keys.key(protocol), key))
    assert found
    assert all(now == then for now, then in found)


def test_every_committed_test_has_the_key_that_its_adapter_asks_for():
    keys = KeyIndex(RESULTS.protocols)
    tests = {key: old for key, old in RESULTS.protocols.items() if "adapter" in old}
    assert tests
    for key, old in tests.items():
        protocol = scoring_protocol(old["adapter"], old["settings"])
        asked = old | protocol.values
        assert keys.key(protocol._replace(values=asked | {"revision": old["revision"]})) == key
        # A later revision of an adapter must not take an earlier one's results for its own.
        assert (keys.key(protocol._replace(values=asked)) == key) == (asked == old)


@pytest.mark.parametrize(
    ("pattern", "place", "value"),
    [
        ("studies/iai-pacs-cpu.json", ["name"], "../elsewhere"),
        ("studies/iai-pacs-cpu.json", ["added"], {"seeds": ["one"]}),
        ("studies/iai-pacs-cpu.json", ["sections", 0, "tests"], {}),
        ("studies/iai-pacs-cpu.json", ["sections", 0, "rows"], []),
        ("studies/iai-pacs-cpu.json", ["sections", 0, "targets", "photo"], []),
        ("studies/iai-pacs-cpu.json", ["sections", 0, "rows", 1, "runs"], {}),
        ("studies/iai-pacs-cpu.json", ["sections", 0, "rows", 1, "adapters"], []),
        ("studies/streams-cpu.json", ["sections", 0, "streams", "seeds"], []),
        ("studies/streams-cpu.json", ["sections", 0, "streams", "pools"], {}),
        ("studies/streams-cpu.json", ["sections", 0, "rows", 0, "adapters"], ["ttbn"]),
        ("?" * 16 + ".json", ["metrics", 0], {"mad": 1}),
        ("?" * 16 + ".json", ["parameters"], "many"),
        ("*.none.*.json", ["scores", "any"], SCORE | {"accuracy": float("nan")}),
        ("*.none.*.json", ["scores", "any"], SCORE | {"accuracy": 52.0}),
    ],
)
def test_a_damaged_copy_of_a_committed_file_is_named(tmp_path, pattern, place, value):
    original = min((FOLDER / "results").glob(pattern))
    part = content = json.loads(original.read_text(encoding="utf-8"))
    for step in place[:-1]:
        part = part[step]
    part[place[-1]] = value
    path = tmp_path / original.relative_to(FOLDER)
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=f"{path.name} is damaged: .* Restore it"):
        study_tables(tmp_path)


def test_the_committed_results_give_every_studys_tables(tmp_path):
    shutil.copytree(FOLDER / "results", tmp_path / "results")
    for name, plan in PLANS.items():
        study(study_file(name), tmp_path, tables_only=True)
        written = {path.suffix: path for path in tmp_path.glob(f"tables/{plan.name}.*")}
        assert set(written) == {".md", ".csv", ".tex"}, name
        assert re.search(r"\| +\**\d+\.\d", written[".md"].read_text(encoding="utf-8")), name


@pytest.mark.parametrize("method", ["iai-random-branches", "iai-embedded"])
def test_a_method_of_iais_draft_is_trained_and_scored(method, draft_methods, root, tmp_path):
    file = write_study(tmp_path / "draft.toml", rows=[method])
    study(file, tmp_path, data=root, workers=1)
    results = read_results(tmp_path)
    assert not results.errors
    assert len(results.scores) == 3  # source validation and two targets
