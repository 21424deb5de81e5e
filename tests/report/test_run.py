import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

import anyshift
from anyshift import UserError
from anyshift.adapters import Adapter
from anyshift.cli.report import report
from anyshift.data import ImageSet, load_images
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.evaluation.metrics import exact_interval
from anyshift.model.model import new_model
from anyshift.model.predictor import Predictor
from anyshift.model.rows import Learnt
from anyshift.report import write_report
from anyshift.report.answered import Scoring, answer
from anyshift.report.curves import all_curves
from anyshift.report.mistakes import MOST_PICTURES
from anyshift.report.weight_shift import measure_shift
from anyshift.training.source import training_split
from tests.report.pages import read, sections, tables, text, texts
from tests.tiny import SIZE, tiny_backbone

SCORED = ["accuracy", "misses", "confusion", "mistakes", "calibration", "coverage", "maps"]


def copy_files(iai, folder, *names):
    for name in names:
        shutil.copy(iai.run / name, folder)


def test_the_command_needs_only_the_run(iai, tmp_path):
    app = typer.Typer()
    app.command()(report)
    out = tmp_path / "new" / "page.html"
    result = CliRunner().invoke(app, [str(iai.run), "--out", str(out)], catch_exceptions=False)
    assert result.stdout == f"Wrote {out}\n"
    found = sections(read(out))
    assert list(found) == [*SCORED, "labels", "training", "mad", "stylised", "shift", "settings"]
    accuracy = f"{iai.model.info['validation']['accuracy']:.1%}"
    count = str(iai.model.info["data"]["validation_images"])
    assert tables(found["accuracy"])[0][1][:3] == ["source validation", count, accuracy]


def test_accuracies_are_those_of_evaluate(iai):
    expected = anyshift.evaluate(iai.run, iai.target, adapt="ttbn", batch_size=8).targets[0]
    section = sections(iai.page)["accuracy"]
    overview, *breakdowns, by_class, _ = tables(section)
    shares = (
        expected.known_class_accuracy,
        expected.balanced_accuracy,
        expected.worst_group_accuracy,
    )
    right, weight = round(24 * expected.accuracy), 24 / (4 * 5**2 + 4**2)  # of five groups
    interval = "{:.0%} to {:.0%}".format(*exact_interval(weight * right, weight * (24 - right)))
    assert overview[1][:4] == [expected.name, "24", f"{right / 24:.1%}", interval]
    assert overview[1][4:] == [f"{share:.1%}" for share in shares]
    assert {row[0]: row[2] for row in by_class[1:]} == {
        k: f"{v:.1%}" for k, v in expected.recall.items()
    }
    shown = {t[0][0].lower(): {r[0]: r[1] for r in t[1:] if r[1] != "–"} for t in breakdowns}
    counts = {"<b>0": 12, "<b>1": 12, "g5": 5, "g6": 5, "g7": 5, "g8": 5, "g9": 4}
    counts |= dict.fromkeys(iai.names, 6)
    assert shown == {
        column: {key: f"{value:.1%} of {counts[key]}" for key, value in values.items()}
        for column, values in (expected.by | {"class": expected.recall}).items()
    }
    assert "<i>new (6)" in text(section)


class Surveyor(Adapter):
    """Answers the last class, and only if it has seen the whole folder."""

    name = "surveyor"

    def __init__(self, classifier, settings):
        super().__init__(classifier, settings)
        self.register_buffer("surveyed", torch.tensor(False))

    def survey(self, batches):
        self.surveyed.fill_(True)

    def forward(self, x):
        assert self.surveyed
        return torch.arange(float(self.classifier.head.out_features)).expand(len(x), -1)


def test_any_adapter_surveys_before_its_answers(iai):
    images = load_images(iai.target, iai.model.decoding)
    scoring = Scoring(None, None, batch_size=8, seed=0, device="cpu")
    predictor = Predictor(iai.model, device="cpu")
    predictor.adapter = Surveyor(iai.model.classifier)
    assert set(answer(predictor, images, scoring, Learnt()).answers) == {2}


def test_every_mistake_is_under_its_confusion_and_the_surest_have_heat_maps(iai):
    images = load_images(iai.target, iai.model.decoding)
    answers = anyshift.predict(iai.model, images, adapt="ttbn", batch_size=8)
    pairs = [(images.classes[label], a) for label, a in zip(images.labels, answers, strict=True)]
    wrong = sorted((x for x in pairs if x[0] != x[1].label), key=lambda x: -x[1].confidence)

    listed = {
        path: text(group.find("summary")).rpartition(" (")[0]
        for group in sections(iai.page)["mistakes"].iter("details")
        for path in texts(group, "small")
        if path in images.paths
    }
    assert listed == {a.path: f"{truth} taken for {a.label}" for truth, a in wrong}

    cards = sections(iai.page)["maps"].find("div")
    for card, (truth, given) in zip(cards, wrong[:8], strict=True):
        said = f"Said {given.label} at {given.confidence:.1%}"
        assert texts(card, "span") == [said, f"Labelled {truth}"]
        assert len(list(card.iter("img"))) == 2


def test_every_logged_term_has_a_curve(iai):
    line = json.loads((iai.run / "metrics.jsonl").read_text().splitlines()[0])
    titles = texts(sections(iai.page)["training"], "figcaption")
    assert len(titles) == 2 + len(line["train"])
    assert {"Training term: mmd", "Gradient norm: generator"} < set(titles)


def test_a_term_of_one_phase_keeps_its_epochs():
    lines = [{"epoch": 1, "train": {"a": 3}}, {"epoch": 2, "train": {"a": 2, "b": 5}}]
    curves = all_curves(lines)
    assert (curves["train.a"], curves["train.b"]) == ({1: 3, 2: 2}, {2: 5})


def test_training_images_show_no_weight_shift(iai):
    training, _ = training_split(iai.model)
    shift = measure_shift(iai.model, [training], "cpu")
    assert shift.rows[1][1] == pytest.approx(shift.source, rel=1e-4)
    assert [row[0] for row in tables(sections(iai.page)["shift"])[0][1:]] == [
        "training images",
        "source validation",
        "field",
    ]


def test_the_page_loads_nothing(iai):
    links = [e.get(key) for e in iai.page.iter() for key in ("src", "href") if e.get(key)]
    assert {link.partition("/")[0] for link in links if link[0] != "#"} == {"data:image"}
    assert [a.get("href")[1:] for a in iai.page.find("body/nav")] == list(sections(iai.page))
    assert {link[1:] for link in links if link[0] == "#"} <= {e.get("id") for e in iai.page.iter()}
    assert "url(" not in text(iai.page.find("head"))


def test_an_unfinished_run_gets_its_curves(iai, tmp_path):
    copy_files(iai, tmp_path, "run.json")
    assert "No epoch has ended" in text(read(write_report(tmp_path, tmp_path / "a.html")))

    first = (iai.run / "metrics.jsonl").read_text().splitlines()[0]
    (tmp_path / "metrics.jsonl").write_text(first + "\n")
    page = read(write_report(tmp_path, tmp_path / "a.html"))
    assert list(sections(page)) == ["training", "mad", "settings"]
    assert "1 of 2" in texts(page, "b")
    with pytest.raises(UserError, match="training has not finished"):
        write_report(tmp_path, tmp_path / "a.html", iai.target)


def test_without_its_images_the_page_asks_for_data(iai, tmp_path):
    data = iai.model.info["data"] | {"sources": [str(tmp_path / "gone")]}
    dataclasses.replace(iai.model, record=iai.model.record | {"data": data}).save(tmp_path)
    page = read(write_report(tmp_path, tmp_path / "a.html"))
    assert not set(SCORED) & set(sections(page))
    assert "moved or changed" in text(page.find("body/main/p"))
    assert "--data IMAGES" in text(page.find("body/header"))


def test_another_split_does_not_pass_for_the_held_out_images(iai, tmp_path):
    record = iai.model.record | {"settings": iai.model.info["settings"] | {"seed": 1}}
    page = read(write_report(dataclasses.replace(iai.model, record=record), tmp_path / "a.html"))
    assert not set(SCORED) & set(sections(page))
    assert "moved or changed" in text(page)


def test_your_own_module_is_scored_only_when_it_is_given(iai, tmp_path):
    module = nn.Conv2d(3, 4, 3)
    classifier = Classifier(create_backbone(module, 32), 3)
    new_model(classifier, iai.names, iai.model.decoding, record=iai.model.record).save(tmp_path)
    assert "your own module" in text(read(write_report(tmp_path, tmp_path / "a.html")))
    page = read(write_report(tmp_path, tmp_path / "a.html", iai.target, backbone=module))
    assert set(SCORED) < set(sections(page))


def test_a_thousand_classes_give_a_small_page(iai, tmp_path):
    torch.manual_seed(0)
    names = [f"class {number}" for number in range(1000)]
    pixels = np.random.default_rng(0).integers(0, 256, (1000, SIZE, SIZE, 3), dtype=np.uint8)
    images = ImageSet.from_arrays(pixels, np.arange(1000), names)
    model = new_model(Classifier(tiny_backbone(), 1000), tuple(names), images.decoding)
    file = write_report(model, tmp_path / "a.html", images, images)

    found = sections(read(file))
    overview, lowest, others, *_ = tables(found["accuracy"])
    assert [row[0] for row in overview[1:]] == ["arrays", "arrays (2)"]
    assert (len(lowest), len(others)) == (1 + 15, 1 + 985)
    assert len(tables(found["confusion"])[0]) == 1 + 24
    assert len(list(found["mistakes"].iter("small"))) > 1990  # each has its path or its picture
    assert len(list(found["mistakes"].iter("img"))) == 2 * MOST_PICTURES
    assert file.stat().st_size < 2_000_000


@pytest.mark.parametrize(
    ("source", "out", "cause"),
    [
        ("missing", "a.html", "missing: there is no such folder"),
        (".", "a.html", "not a folder that"),
        (".", ".", "is a folder"),
        (".", "model.json", "must end in .html"),
    ],
)
def test_bad_paths_are_refused(tmp_path, source, out, cause):
    with pytest.raises(UserError, match=cause):
        write_report(tmp_path / source, tmp_path / out)
    assert not list(tmp_path.iterdir())


def test_damaged_metrics_are_named(iai, tmp_path):
    copy_files(iai, tmp_path, "run.json")
    (tmp_path / "metrics.jsonl").write_text('{"epoch": ')
    with pytest.raises(UserError, match=r"metrics\.jsonl: not valid"):
        write_report(tmp_path, tmp_path / "a.html")
