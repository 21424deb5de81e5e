import dataclasses
import json
import logging

import numpy as np
import pytest
import timm
import torch
from torch import nn

import anyshift
from anyshift import UserError
from anyshift.auto import budget
from anyshift.data import load_images, write_csv
from anyshift.encoders.backbones.base import batch_norms
from anyshift.encoders.embed import Embedder
from anyshift.heads.head import Head
from anyshift.heads.imitation import matching_offsets
from anyshift.model.model import with_site
from anyshift.testing import stripes
from anyshift.training.distillation import students, teaching
from tests.planning import small_world, tints  # noqa: F401
from tests.tiny import write_folders

FIELD = 150


@pytest.fixture(scope="module")
def small_network(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("network")
    network = timm.create_model("test_resnet")
    network.pretrained_cfg |= {"input_size": (3, 32, 32)}
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return str(folder)


@pytest.fixture(autouse=True)
def _small_students(monkeypatch, small_network, caplog):
    monkeypatch.setattr(students, "SMALL", small_network)
    caplog.set_level(logging.INFO, "anyshift")


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    return write_folders(stripes(FIELD, seed=2), tmp_path_factory.mktemp("data") / "field")


def label_file(path, files, **renamed):
    rows = ([str(x), renamed.get(x.parent.name, x.parent.name)] for x in files)
    write_csv(path, ["path", "label"], rows)
    return path


def files_of(folder):
    files = sorted(folder.glob("*/*"))
    return [files[row] for row in np.random.default_rng(0).permutation(len(files))]


def test_the_student_learns_from_the_teacher_and_not_from_folder_names(
    command, stripes_run, tmp_path
):
    images = stripes(100, seed=2)
    folder = write_folders(images.replace(labels=(images.labels + 1) % 3), tmp_path / "field")
    (folder / "down" / "broken.png").write_text("no picture")
    arguments = ("distill", stripes_run, folder, "--out", tmp_path / "student")
    code, output, said = command(*arguments, "--json")
    assert (code, "broken.png" in said) == (0, True)
    student, record = anyshift.load(tmp_path / "student"), json.loads(output)
    assert student.classes == ("across", "down", "grid")
    assert [record[f"{x}_images"] for x in ("model_labelled", "held_out", "source")] == [80, 20, 48]
    assert anyshift.evaluate(student, stripes(48, seed=3)).accuracy > 0.8

    inputs = load_images(folder, student.decoding)
    unlearnt = inputs.subset(~student.learnt.includes(inputs))
    ours, theirs = (
        np.array([x.label for x in anyshift.predict(run, unlearnt)])
        for run in (student, stripes_run)
    )
    assert record["agreement"] == np.mean(ours == theirs)
    assert record["by_class"]["grid"]["images"] == np.sum(theirs == "grid")
    _, output, said = command(*arguments)
    assert "already holds this run" in said and "student agrees" in output


def test_the_student_keeps_the_sites_and_can_be_updated(stripes_run, field, tmp_path):
    files = files_of(field)
    labels = label_file(tmp_path / "a.csv", files[:30], grid="mesh")
    teacher = anyshift.update(stripes_run, field, labels=labels, out=tmp_path / "a", site="hall")
    student = anyshift.distill(teacher, field, out=tmp_path / "student", size=24)
    assert student.site == "hall"
    for name, site in teacher.sites.items():
        assert student.sites[name].classes == site.classes
    assert student.predict(next(field.glob("grid/*")))[0].label == "mesh"
    assert "updates" not in student.info, "those figures are of the teacher's head"
    assert student.at_site("source").info["validation"]["basis"] == "cross-validation"

    more = label_file(tmp_path / "b.csv", files[30:40], grid="mesh")
    updated = anyshift.update(student, field, labels=more, out=tmp_path / "b")
    assert updated.info["updates"][-1]["labelled"] == 40
    assert anyshift.estimate(student, field, site="source").images == FIELD
    anyshift.write_report(tmp_path / "student", out=tmp_path / "report.html")
    assert "model-labelled" in (tmp_path / "student" / "README.md").read_text()


def test_a_student_that_could_never_find_a_labelled_class_is_refused(stripes_run, field, tmp_path):
    odd = stripes(6, seed=9).pixels(slice(None)) // np.array([1, 9, 9], np.uint8)
    scrap = write_folders(load_images((odd, ["rust"] * 6), stripes(1).decoding), tmp_path / "scrap")
    labels = label_file(tmp_path / "a.csv", files_of(field)[:60])
    teacher = anyshift.update(stripes_run, field, labels=[labels, scrap], out=tmp_path / "a")
    with pytest.raises(UserError, match="never find them: rust"):
        anyshift.distill(teacher, field, out=tmp_path / "b")
    student = anyshift.distill(teacher, field, scrap, out=tmp_path / "b")
    assert {x.label for x in student.predict(scrap)} == {"rust"}


def test_a_true_label_corrects_the_teacher_with_its_usual_confidence():
    probabilities = torch.tensor([[0.875, 0.125], [0.625, 0.375], [0.25, 0.75]])
    lesson = teaching.Lesson(("a", "b"), probabilities, torch.tensor([1, 0, -1]))
    assert lesson.targets.tolist() == [[0.25, 0.75], [0.625, 0.375], [0.25, 0.75]]


def test_the_student_keeps_the_teachers_operating_point(stripes_run, field, tmp_path):
    model = anyshift.load(stripes_run)
    site, logits = model.active_site, model.active_site.head(torch.tensor(model.embed(field)))
    leads = logits[:, 0] - logits[:, 1:].amax(1)
    bias = site.head.bias - torch.tensor([leads.quantile(0.9), 0, 0])
    strict = with_site(model, site.with_head(Head(site.head.weight, bias)), "strict")
    student = anyshift.distill(strict, field, out=tmp_path / "student")
    labels = [x.label for x in student.predict(stripes(600, seed=5))]
    assert 0.04 < labels.count("across") / 600 < 0.18  # its true share is a third


def test_offsets_match_the_counts_and_leave_an_absent_class_within_reach():
    logits = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    logits[:, 2] -= 10
    offsets = matching_offsets(logits, (torch.arange(200) < 10).long())
    assert (logits + offsets).argmax(1).bincount().tolist() == [190, 10]
    assert offsets[2] == 0


def test_a_guarantee_is_proven_again_on_a_sample_that_is_never_learnt(
    stripes_run, field, tmp_path, caplog
):
    sample = label_file(tmp_path / "sample.csv", files_of(field)[:60])
    safe = anyshift.calibrate(stripes_run, field, labels=sample, out=tmp_path / "a", max_error=0.3)
    student = anyshift.distill(tmp_path / "a", field, out=tmp_path / "b", size=24)
    assert student.rule.guarantees == safe.rule.guarantees
    assert student.info["calibration"]["labelled"] == safe.info["calibration"]["labelled"]
    assert not student.learnt.relates_to(load_images(sample, student.decoding)).any()

    moved = sample.rename(tmp_path / "moved.csv")
    assert anyshift.distill(safe, field, out=tmp_path / "c").rule is None
    assert "has no guarantee" in caplog.text and "--sample" in caplog.text
    assert anyshift.distill(safe, field, out=tmp_path / "d", sample=moved).rule.guarantees


def test_a_sample_is_set_aside_before_it_has_labels(stripes_run, field, tmp_path):
    write_csv(sample := tmp_path / "s.csv", ["path", "label"], ([x, ""] for x in files_of(field)))
    student = anyshift.distill(stripes_run, field, out=tmp_path / "student", sample=sample)
    assert student.info["distilled"]["model_labelled_images"] == 0
    assert not student.learnt.includes(load_images(field, student.decoding)).any()


@pytest.mark.parametrize("method", ["l2gp", "iai", None])
def test_a_method_fine_tunes_the_student_first(stripes_run, field, tmp_path, method):
    settings = {"epochs": 1} | ({"method": method} if method else {})
    student = anyshift.distill(stripes_run, field, out=tmp_path, settings=settings)
    assert student.info["settings"]["method"] == (method or "erm")
    assert len(student.network.copies) == 2 * (method == "iai")
    assert student.info["distilled"]["agreement"] > 0.7
    assert not (tmp_path / teaching.FINE_TUNING_FOLDER).exists()


def test_a_teacher_whose_source_is_gone_teaches_from_the_field_alone(
    stripes_run, field, tmp_path, caplog
):
    teacher = dataclasses.replace(anyshift.load(stripes_run), record={})
    student = anyshift.distill(teacher, field, out=tmp_path)
    assert "source cannot be found" in caplog.text
    assert anyshift.evaluate(student, stripes(48, seed=3)).accuracy > 0.8


def test_the_teacher_is_never_replaced(stripes_run):
    with pytest.raises(UserError, match="holds the input model"):
        anyshift.distill(stripes_run, np.zeros((2, 32, 32, 3)), out=stripes_run, overwrite=True)


@pytest.fixture
def slow_machine(monkeypatch, small_world, tiny_vit):  # noqa: F811
    def speed(network, _):
        spec = network.backbone.spec
        return 30 if spec.name == tiny_vit else 1.5 * (320 / spec.size) ** 2

    monkeypatch.setattr(budget, "seconds_each", lambda *_: 0.05)
    monkeypatch.setattr(students, "images_a_second", speed)
    monkeypatch.setattr(students, "LARGE", tiny_vit)
    monkeypatch.setattr(students, "SIZES", (32, 24, 16))


def test_min_speed_takes_the_best_model_that_is_fast_enough(
    tmp_path, slow_machine, tiny_siglip, tiny_vit, small_network
):
    expected = {5: (tiny_siglip, 32), 15: (tiny_vit, 32), 120: (small_network, 24)}
    for speed, choice in expected.items():
        model = anyshift.train(tints(), tmp_path / str(speed), min_speed=speed)
        assert (model.network.backbone.spec.name, model.decoding.size) == choice
        assert model.info["settings"]["method"] == ("efdmix" if speed == 120 else "probe")
        assert anyshift.evaluate(model, tints(30, seed=1)).accuracy == 1
    with pytest.raises(UserError, match="the fastest does about 400"):
        anyshift.train(tints(), tmp_path / "never", min_speed=1000)


def test_a_student_is_not_fine_tuned_past_its_budget_or_on_one_group(tmp_path, slow_machine):
    one_group = (images := tints()).replace(columns={"group": np.full(len(images), "clip")})
    for name, data, limit in (("budget", images, "5s"), ("group", one_group, None)):
        model = anyshift.train(data, tmp_path / name, min_speed=120, budget=limit)
        assert model.info["settings"]["method"] == "probe"


def test_min_speed_distils_on_a_field_and_takes_a_method(tmp_path, slow_machine):
    given = {"field": tints(60, seed=1), "shares": "even", "method": "efdmix", "epochs": 1}
    model = anyshift.train(tints(), tmp_path, min_speed=50, **given)
    assert (list(model.sites), model.info["settings"]["method"]) == (["source", "field"], "efdmix")
    assert model.info["distilled"]["agreement"] == 1


def test_a_student_answers_with_its_norms_folded_and_its_own_weights_untouched():
    network = students.pretrained_student(students.student_settings({}))
    for norm in batch_norms(network).values():
        nn.init.uniform_(norm.weight, 0.5, 2), nn.init.uniform_(norm.running_mean)
    pixels = stripes(4).pixels(slice(None))
    expected = network.features(network.prepare(pixels)).detach()
    embedder = Embedder(network, torch.device("cpu"))
    assert not batch_norms(embedder.classifier)
    assert embedder.of_pixels(pixels) == pytest.approx(expected, abs=1e-4)
    assert network.features(network.prepare(pixels)).equal(expected)
