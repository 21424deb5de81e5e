import pytest

import anyshift
from anyshift.core.settings import read_toml
from anyshift.studies import list_studies, published, study
from anyshift.studies.aggregate import read_runs
from anyshift.studies.grid import Selection
from anyshift.studies.planner import make_plan
from anyshift.studies.results import SOURCE, VALIDATION, Results
from anyshift.studies.spec import SCALES, read_study
from anyshift.training.settings import parse_settings
from tests.studies.small import TINY, column

NAMES = [entry["name"] for entry in list_studies()]


def plan(name, scale, root, folder):
    data = root / "blood" if name == "compare" else root
    return make_plan(read_study(name, scale), {}, Selection(), [data], folder, Results())


@pytest.fixture(scope="module")
def plans(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unused")
    return {(name, scale): plan(name, scale, root, folder) for name in NAMES for scale in SCALES}


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    """One for all studies, which then share their common runs."""
    return tmp_path_factory.mktemp("studies")


def run_tiny(name, root, tmp_path, out, **options):
    file = tmp_path / f"{name}.toml"
    file.write_text(f'extends = "{name}"\nseeds = [0]\nsource_limit = 30\ntarget_limit = 10\n')
    settings = TINY | options.pop("settings", {})
    data = root / "blood" if name == "compare" else root
    return study(file, out, data=data, settings=settings, **options)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "streams"])
def test_every_row_of_a_study_runs(name, plans, root, tmp_path, shared_folder):
    sections = plans[name, "cpu"][0].sections
    sources = [next(iter(section.targets)) for section in sections]
    point = {"l2gp.alpha": 1, "l2gp.lr_plus": 0.01} if name == "l2gp-sensitivity" else {}
    result = run_tiny(name, root, tmp_path, shared_folder, sources=sources, settings=point)
    assert result.failed == {}
    done = {(r.benchmark, r.row) for r in read_runs(shared_folder) if r.study.split()[0] == name}
    wanted = {(section.label, row.label) for section in sections for row in section.rows}
    if point:
        wanted = {(part, row) for part, row in wanted if row.endswith("=0.01 l2gp.alpha=1")}
    assert done >= wanted > set()
    assert all(len(row) == len(table.header) for table in result.tables for row in table.rows)
    assert any(cell.startswith("1/") for cell in column(result.tables[0], "runs"))


def test_every_adapter_runs_on_the_streams(root, tmp_path):
    file = tmp_path / "streams.toml"
    file.write_text('extends = "streams"\nstream_seeds = [0]\ncpu.target_limit = 4\n')
    result = study(file, tmp_path / "out", data=root, settings=TINY, benchmarks=["office10"])
    assert result.failed == {}
    [table] = [table for table in result.tables if table.title.endswith("Amazon (held out)")]
    lines = {name: cells for name, *cells in table.rows if not name.startswith("share")}
    assert set(lines.pop("skewed")) == {"refused"}  # the miniature has too few images
    assert len(lines) == 8
    assert all(cell.endswith("])") for cells in lines.values() for cell in cells[1:])


@pytest.mark.parametrize(("name", "source"), [("l2gp-mad", "art"), ("iai-weight-shift", "photo")])
def test_the_papers_recipes_run_and_give_their_figures(name, source, root, tmp_path):
    options = {"scale": "paper", "sources": [source], "settings": {"epochs": 2}}
    result = run_tiny(name, root, tmp_path, tmp_path / "out", **options)
    assert result.failed == {}
    runs = read_runs(tmp_path / "out")
    [table] = [t for t in result.tables if t.title.endswith(("(MAD)", "weight shift"))]
    if name == "l2gp-mad":
        assert column(table, "epoch 2") == [f"{run.metrics[1]['mad']:.3f}" for run in runs]
        return
    shift = runs[0].weight_shift
    assert list(shift) == [SOURCE, VALIDATION, "art_painting", "cartoon", "sketch"]
    assert column(table, "branch 3") == [f"{values[2]:.4f}" for values in shift.values()]
    # The model's own w is the same mean over the same images, computed by the method.
    assert shift[SOURCE] == pytest.approx(anyshift.load(runs[0].folder).classifier.w.tolist(), 1e-4)


def test_the_cpu_scale_is_an_ordinary_training(plans):
    for job in plans["iai-pacs", "cpu"][1]:
        asked = {key: job.settings[key] for key in ("method", "seed")} | {"size": 64, "epochs": 8}
        assert job.settings == parse_settings(asked).to_dict()
        assert (job.source.task, job.source.limit) == ("photo", None)


def test_studies_share_their_common_runs(plans):
    def keys(name, scale, label):
        return {r.label: r.runs for r in plans[name, scale][0].sections[0].rows}[label]

    assert keys("l2gp-main", "cpu", "IAI")["photo"] == keys("iai-pacs", "cpu", "IAI")["photo"]
    assert keys("iai-pacs", "paper", "T3A") == keys("iai-pacs", "paper", "ERM")
    assert keys("iai-no-shift", "paper", "ERM") == keys("iai-dg-cifar", "paper", "ERM")
    for scale in SCALES:
        pacs, cifar, *_ = (section.rows[0].runs for section in plans["streams", scale][0].sections)
        assert pacs["photo"][0] == keys("iai-pacs", scale, "ERM")["photo"][0]
        assert cifar["train"][0] == keys("iai-dg-cifar", scale, "ERM")["train"][0]
    centre = keys("l2gp-sensitivity", "paper", "L2GP l2gp.lr_plus=1 l2gp.alpha=1")
    assert centre == keys("l2gp-main", "paper", "L2GP") != keys("l2gp-main", "cpu", "L2GP")


def test_the_main_table_follows_the_published_protocol(plans):
    main, jobs = plans["l2gp-main", "paper"]
    for section in main.sections:
        assert sum(map(len, section.targets.values())) == 12
        assert section.differs == []
    assert len(jobs) == 2 * 4 * 3 * len(main.sections[0].rows)
    for job in jobs:
        protocol = [job.settings[key] for key in ("backbone", "size", "epochs", "lr")]
        assert protocol == ["resnet18.tv_in1k", 224, 100, 1e-3]
    rows = {row.label: row.published for row in main.sections[0].rows}
    assert rows["L2GP"]["ttbn"] == {"test": "71.3 ± 0.6", "validation": "96.4 ± 0.3"}


def test_other_protocols_are_marked(plans):
    for (_, scale), (planned, _) in plans.items():
        for section in planned.sections:
            if scale == "cpu" and any(row.published for row in section.rows):
                assert section.differs
    assert "Office-10" in plans["l2gp-main", "cpu"][0].sections[1].differs[0]
    assert "generated" in plans["iai-dg-cifar", "paper"][0].sections[0].differs[0]
    assert "rebuilt" in plans["iai-imdb", "paper"][0].sections[0].differs[0]
    assert plans["iai-pacs", "paper"][0].sections[0].differs == []


def test_every_published_figure_has_its_place(plans):
    shown = set()
    for name in NAMES:
        entries = read_study(name, "paper").spec.benchmarks
        for entry, section in zip(entries, plans[name, "paper"][0].sections, strict=True):
            shown |= {(entry.published, a, row.label) for row in section.rows for a in row.adapters}
            columns = {"test", "validation"} | {
                f"{task} > {section.families.get(target, target)}"
                for task, targets in section.targets.items()
                for target in targets
            }
            assert set(published.read_published(entry.published).columns) <= columns
    sets = read_toml(published.FILE)
    listed = {(n, a, row) for n in sets for a, rows in sets[n]["figures"].items() for row in rows}
    assert listed <= shown
