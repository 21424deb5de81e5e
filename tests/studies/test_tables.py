import csv

import pytest
from scipy import stats

from anyshift.studies.aggregate import section_lines
from anyshift.studies.formats import latex, markdown, write_tables
from anyshift.studies.plan import RowPlan, SectionPlan, StudyPlan
from anyshift.studies.results import TRAINING, VALIDATION, Results, Score
from anyshift.studies.statistics import Gain, mean_and_spread
from anyshift.studies.tables import ResultTable, format_gain, plan_tables
from tests.studies.small import column

TARGETS = ("x", "y")
ERM = {0: (0.50, 0.20), 1: (0.60, 0.20), 2: (0.70, 0.20)}  # seed → accuracy on each target
NEW = {0: (0.60, 0.30), 1: (0.60, 0.34), 2: (0.80, 0.38)}


def made_up(accuracies, errors=(), published=None, points=None, **section):
    rows, results = [], Results()
    for label, seeds in accuracies.items():
        facts = {"published": published or {}, "point": (points or {}).get(label, {})}
        runs = {"s": {seed: f"{label}{seed}" for seed in range(3)}}
        rows.append(RowPlan(label=label, method="m", adapters=["none"], runs=runs, **facts))
        for seed, values in seeds.items():
            for target, value in zip(TARGETS, values, strict=False):
                score = Score(protocol={}, images=1, accuracy=value, balanced_accuracy=value)
                results.scores[f"{label}{seed}", target] = score
    results.errors = {key: {TRAINING: "diverged"} for key in errors}
    tests = {"s": {"none": {target: target for target in (VALIDATION, *TARGETS)}}}
    part = SectionPlan(label="B", targets={"s": list(TARGETS)}, tests=tests, rows=rows, **section)
    return StudyPlan(name="p", title="P", baseline="erm", sections=[part]), results


def gain(erm, new):
    plan, results = made_up({"erm": erm, "new": new})
    return section_lines(plan, plan.sections[0], results)[1].cell().gain


def test_a_cell_is_the_mean_of_the_pairs_means_and_deviations():
    pairs = [{0: 0.5, 1: 0.6, 2: 0.7}, {0: 0.2, 1: 0.2, 2: 0.2}]
    assert mean_and_spread(pairs) == pytest.approx((0.4, 0.05))
    assert mean_and_spread([{0: 0.5}, {0: 0.25, 1: 0.75}]) == (0.5, None)
    assert mean_and_spread([{0: 0.5}, {}]) == (None, None)


def test_the_interval_is_that_of_a_paired_t_test():
    test = stats.ttest_rel([0.45, 0.47, 0.59], [0.35, 0.40, 0.45])
    assert gain(ERM, NEW).interval == pytest.approx(test.confidence_interval())


def test_only_seeds_that_both_finished_are_paired():
    found = gain({0: (0.5, 0.5), 2: (0.1, 0.1)}, {0: (0.75, 0.75), 1: (0.9, 0.9)})
    assert (found.value, found.interval) == (0.25, None)
    assert gain({1: (0.5, 0.5)}, {0: (0.5, 0.5)}) is None


def test_the_summary_and_the_values_of_each_target():
    summary, targets = plan_tables(*made_up({"erm": ERM, "new": NEW, "once": {1: NEW[1]}}))
    assert column(summary, "test") == ["40.0 ± 5.0", "50.3 ± 7.8", "47.0"]
    assert column(summary, "gain over erm") == ["", "+10.3 [+1.6, +19.1]", "+7.0"]
    assert column(summary, "runs") == ["3/3", "3/3", "1/3"]
    assert column(targets, "y") == ["20.0 ± 0.0", "34.0 ± 4.0", "34.0"]


def test_failed_and_missing_runs_show_as_such():
    accuracies = {"erm": {0: ERM[0]}, "broken": {}, "absent": {}, "half": {0: (0.9,)}}
    summary = plan_tables(*made_up(accuracies, errors=["erm0", "erm1", "broken0"]))[0]
    assert column(summary, "test") == ["35.0", "failed", "not run", "incomplete"]
    assert column(summary, "runs") == ["1/3, 1 failed", "0/3, 1 failed", "0/3", "0/3"]
    assert "broken failed: diverged" in summary.notes


@pytest.mark.parametrize(("differs", "mark"), [([], ""), (["smaller"], "†")])
def test_published_figures_stand_beside_ours(differs, mark):
    figures = {"none": {"test": "52.0 ± 1.9", "s > x": "54.66"}}
    summary, targets = plan_tables(*made_up({"erm": ERM}, published=figures, differs=differs))
    assert column(summary, "published") == [f"52.0 ± 1.9{mark}"]
    assert column(targets, "x") == [f"60.0 ± 10.0 (54.66{mark})"]
    for table in summary, targets:
        assert any("smaller" in note for note in table.notes) == bool(differs)


def test_families_average_their_targets():
    _, families, _ = plan_tables(*made_up({"erm": ERM}, families={"x": "blur", "y": "blur"}))
    assert families.rows == [["erm", "none", "40.0 ± 5.0"]]


def test_a_grid_over_two_settings_is_a_matrix():
    points = {f"{a}{b}": {"a": a, "b": b} for a in (1, 2) for b in (3, 4)}
    accuracies = {"13": {0: (0.1, 0.1)}, "14": {0: (0.2, 0.2)}, "23": {0: (0.3, 0.3)}, "24": {}}
    grid = plan_tables(*made_up(accuracies, points=points))[1]
    assert grid.header[1:] == ["3", "4"]
    assert grid.rows == [["1", "10.0", "20.0"], ["2", "30.0", "not run"]]


def test_the_csv_holds_numbers_and_keeps_labels_as_text(tmp_path):
    write_tables(*made_up({"erm": ERM, "=1+1": NEW}), tmp_path)
    with (tmp_path / "p.csv").open(encoding="utf-8") as file:
        rows = {(row["row"], row["target"]): row for row in csv.DictReader(file)}
    assert float(rows["erm", ""]["accuracy"]) == pytest.approx(0.4)
    assert float(rows["'=1+1", "y"]["gain"]) == pytest.approx(0.14)
    assert rows["erm", "x"]["gain"] == ""


def test_names_stay_text_in_markdown_and_latex():
    table = ResultTable("T", ["name", "test"], [["<b>|a_b *c*\n[x](y) 5%", "1.0 ± 0.1†"]], labels=1)
    assert markdown(table).splitlines()[2:] == [
        "| name | test |",
        "| --- | --: |",
        r"| \<b\>\|a_b \*c\* [x\](y) 5% | 1.0 ± 0.1† |",
    ]
    name = r"\textless{}b\textgreater{}\textbar{}a\_b {*}c{*} {[}x](y) 5\%"
    assert name + r" & 1.0 $\pm$ 0.1$^\dagger$ \\" in latex(table).splitlines()


def test_a_gain_over_another_adapter_says_so():
    plan, results = made_up({"erm": ERM, "new": NEW})
    assert not any("adapter's" in note for note in plan_tables(plan, results)[0].notes)
    section = plan.sections[0]
    section.rows[1].adapters[:] = ["ttbn"]
    section.tests["s"]["ttbn"] = section.tests["s"]["none"]
    note = "These gains include the adapter's, as they are over erm with none: new with ttbn."
    assert note in plan_tables(plan, results)[0].notes


def test_a_loss_that_rounds_to_zero_has_no_minus_sign():
    assert format_gain(Gain(-0.0004, variance=0, clusters=1)) == "+0.0"
    assert format_gain(Gain(-0.0006, variance=0, clusters=1)) == "-0.1"
