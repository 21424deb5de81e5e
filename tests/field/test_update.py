# ruff: noqa: F811
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import anyshift
from anyshift import UserError
from tests.planning import tints
from tests.sites import accuracy, fill, site, tint_run, truth, write_site  # noqa: F401
from tests.tiny import write_folders


def labelled(run, field, file, count=20, answer=truth):
    anyshift.label(run, field, labels=file, count=count, page=False)
    return fill(file, answer)


def test_twenty_labels_mend_a_model_whose_source_misleads(command, tint_run, site, tmp_path):
    assert accuracy(anyshift.predict(tint_run, site)) < 0.4
    file, out = labelled(tint_run, site, tmp_path / "labels.csv"), tmp_path / "new"
    code, printed, _ = command("update", tint_run, site, "--labels", file, "--out", out, "--json")
    record = json.loads(printed)
    assert (code, record["labelled"], record["changed"]) == (0, 20, 80)
    assert record["before"]["balanced_accuracy"] < 0.4 < 0.95 < record["after"]["balanced_accuracy"]
    assert "biased" in record["caveat"]
    assert accuracy(anyshift.predict(out, site)) == 1
    assert np.array_equal(anyshift.embed(out, site), anyshift.embed(tint_run, site))
    assert "updated" in anyshift.estimate(out, site).reason
    assert (
        "right before" in command("update", out, site, "--labels", file, "--out", tmp_path / "b")[1]
    )


def test_a_new_name_becomes_a_class_and_updates_can_be_repeated(tint_run, site, tmp_path):
    first = labelled(tint_run, site, tmp_path / "first.csv")
    anyshift.update(tint_run, site, labels=first, out=tmp_path / "one")
    later = write_site(tmp_path / "later", 80, ("c0", "c1", "c2", "white"), seed=2)
    second = labelled(tmp_path / "one", later, tmp_path / "second.csv", 8)
    first.unlink()
    anyshift.update(tmp_path / "one", later, labels=second, out=tmp_path / "two")
    model = anyshift.load(tmp_path / "two")
    assert model.classes == ("c0", "c1", "c2", "white")
    assert [(x["labelled"], x["new_classes"]) for x in model.info["updates"]] == [
        (20, []),
        (28, ["white"]),
    ]
    assert accuracy(model.predict(later)) == 1


def test_labels_that_agree_with_a_model_leave_its_answers_alone(tint_run, tmp_path):
    field = write_folders(tints(60, seed=3), tmp_path / "field")
    file = tmp_path / "labels.csv"
    file.write_text("path,label\n" + "".join(f"{x},c0\n" for x in sorted(field.glob("c0/*"))[:12]))
    model = anyshift.update(tint_run, field, labels=file, out=tmp_path / "new")
    assert anyshift.evaluate(model, field).accuracy == 1  # though two classes had no label


@pytest.mark.parametrize("kind", ["batch norm", "wrapped"])
def test_every_kind_of_model_is_updated_and_exported(kind, stripes_run, site, tmp_path):
    model = anyshift.load(stripes_run)
    if kind == "wrapped":
        torch.manual_seed(0)
        network = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
        )
        model = anyshift.wrap(network, model.classes, size=32, mean=0.5, std=0.5)
    else:
        model = anyshift.adapt(model, site, adapt="ttbn", out=tmp_path / "adapted")
    head = model.classifier.head.weight.clone()
    names = dict(zip(("c0", "c1", "c2"), model.classes, strict=True))
    file = labelled(model, site, tmp_path / "labels.csv", 30)
    updated = anyshift.update(model, site, labels=file, out=tmp_path / "new", map=names)
    assert updated.classes == model.classes
    assert np.mean([p.label == names[truth(p.path)] for p in updated.predict(site)]) > 0.9
    assert model.classifier.head.weight.equal(head)
    assert anyshift.export(updated, tmp_path / "new.onnx", data=site).agreement == 1


def test_mistakes_are_named(tint_run, site, tmp_path, caplog):
    file, out = tmp_path / "labels.csv", tmp_path / "new"
    anyshift.label(tint_run, site, labels=file, count=6, page=False)
    with pytest.raises(UserError, match="no row has a label yet"):
        anyshift.update(tint_run, site, labels=file, out=out)
    fill(file, lambda path: f"kind {truth(path)[1]}")
    with pytest.raises(UserError, match="holds the input model"):
        anyshift.update(tint_run, site, labels=file, out=tint_run)
    anyshift.update(tint_run, site, labels=file, out=out)
    assert "--map OLD=NEW" in caplog.text
    with pytest.raises(UserError, match="--overwrite"):
        anyshift.update(tint_run, site, labels=file, out=out)


def write_line(folder, good, bad, seed):
    """Write a field in which c0 is common and c2 rare, with the tints that the source has."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for index, name in enumerate(["c0"] * good + ["c2"] * bad):
        tint = rng.integers(0, 30, 3) + ((170, 0, 0) if name == "c0" else (0, 0, 170))
        pixels = rng.integers(0, 50, (32, 32, 3)) + tint
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}-{index:03d}.png")
    return folder


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    return write_line(tmp_path_factory.mktemp("line") / "field", 114, 6, seed=0)


def label_file(file, images, header="path,label", row=lambda x: f"{x},{truth(x)}"):
    file.write_text("\n".join([header, *map(row, images)]))
    return file


def test_a_second_call_without_the_page_hunts_from_the_answers(tint_run, tmp_path):
    field = write_line(tmp_path / "field", 200, 4, seed=1)
    file = label_file(tmp_path / "labels.csv", sorted(field.iterdir())[:20])
    added = anyshift.label(tint_run, field, labels=file, count=10, page=False)
    assert sum(truth(path) == "c2" for path in added) >= 2


@pytest.mark.parametrize("kind", ["folder", "file"])
def test_known_defects_join_the_labels_and_uneven_classes_lead_with_recalls(
    kind, command, tint_run, line, tmp_path
):
    chosen = label_file(tmp_path / "labels.csv", sorted(line.iterdir())[:30])
    scrap = write_line(tmp_path / "scrap" / "c2", 0, 40, seed=2).parent
    if kind == "file":
        scrap = label_file(tmp_path / "scrap.csv", scrap.glob("*/*"))
    out = tmp_path / "new"
    code, printed, errors = command(
        "update", tint_run, line, "--labels", chosen, "--labels", scrap, "--out", out
    )
    record = anyshift.load(out).info["updates"][-1]
    assert (code, record["labels"], record["too_few_labels"]) == (0, {"c0": 30, "c2": 40}, ["c1"])
    report = record["by_class"]
    assert (report["commonest"], report["constant_accuracy"]) == ("c0", pytest.approx(0.95))
    assert report["recall"]["c2"]["low"] == pytest.approx(0.05 ** (1 / 40))
    assert "recall" in printed.splitlines()[0] and "'c0' would score 95%" in printed
    assert "Too few labels to judge 'c1' (0)" in errors
    assert accuracy(anyshift.predict(out, write_line(tmp_path / "new parts", 40, 40, 3))) > 0.97


def test_the_false_alarms_are_set_and_kept_until_they_are_dropped(
    command, tint_run, line, tmp_path, caplog
):
    file, out = labelled(tint_run, line, tmp_path / "labels.csv"), tmp_path / "new"
    flags = "--labels", file, "--out", out, "--max-false-alarms"
    assert command("update", tint_run, line, *flags, "20")[0] == 2
    assert "about 20% of 'c0' get another" in command("update", tint_run, line, *flags, "0.2")[1]
    good = sorted(line.glob("c0-*"))
    assert 1 - accuracy(anyshift.predict(out, good)) == pytest.approx(0.2, abs=0.02)
    later = anyshift.update(out, line, labels=file, out=tmp_path / "later")
    assert 1 - accuracy(later.predict(good)) == pytest.approx(0.2, abs=0.02)
    free = anyshift.update(later, line, labels=file, out=tmp_path / "free", max_false_alarms=1)
    assert free.info["updates"][-1]["max_false_alarms"] is None
    assert accuracy(free.predict(good)) > 0.95
    anyshift.update(out, line, labels=file, out=tmp_path / "strict", max_false_alarms=0.001)
    assert "extrapolated. Give at least 1000" in caplog.text


def test_a_model_that_gets_every_class_right_keeps_its_head(tint_run, tmp_path):
    field = write_folders(tints(30, seed=3), tmp_path / "field")
    model = anyshift.update(tint_run, field, labels=field, out=tmp_path / "new")
    assert not model.info["updates"][-1]["head_changed"]
    assert np.array_equal(model.predict_proba(field), anyshift.load(tint_run).predict_proba(field))


def test_related_images_are_held_out_together(tint_run, tmp_path):
    """Each lot has a tint of its own and an arbitrary label, so nothing can be learnt."""
    rng, field = np.random.default_rng(0), tmp_path / "field"
    field.mkdir()
    for lot in range(12):
        tint = rng.integers(0, 200, 3)
        for number in range(6):
            pixels = (tint + rng.integers(0, 50, (32, 32, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(field / f"c{lot % 2}-{lot}-{number}.png")
    found = {}
    for column in ("note", "group"):
        file = label_file(
            tmp_path / f"{column}.csv",
            sorted(field.iterdir()),
            f"path,label,{column}",
            lambda x: f"{x},{truth(x)},{x.name.split('-')[1]}",
        )
        model = anyshift.update(tint_run, field, labels=file, out=tmp_path / column)
        found[column] = model.info["updates"][-1]["after"]["accuracy"]
    assert found["group"] < min(0.6, found["note"] - 0.15)


def test_corrected_and_cleared_labels_are_forgotten_with_their_classes(
    command, tint_run, site, tmp_path
):
    images = sorted(site.iterdir())[::5]

    def write(changes):
        return label_file(
            tmp_path / "labels.csv", images, row=lambda x: f"{x},{changes.get(x, truth(x))}"
        )

    typos = {images[0]: "c00", images[1]: "?", images[2]: "new"}
    first = anyshift.update(tint_run, site, labels=write(typos), out=tmp_path / "one")
    assert set(first.classes) == {"c0", "c1", "c2", "c00", "?", "new"}
    file, out = write({images[1]: "", images[2]: "new"}), tmp_path / "two"
    printed = command("update", tmp_path / "one", site, "--labels", file, "--out", out)[1]
    assert "Forgot 2 earlier labels" in printed and "no label left: ?, c00" in printed
    second = anyshift.load(out)
    fresh = anyshift.update(tint_run, site, labels=file, out=tmp_path / "fresh")
    assert second.classes == fresh.classes == ("c0", "c1", "c2", "new")
    assert np.allclose(second.predict_proba(site), fresh.predict_proba(site), atol=1e-4)


def test_a_correction_refits_a_head_even_if_its_held_out_answers_agree(tint_run, site, tmp_path):
    images = sorted(site.iterdir())[::4]
    file = label_file(
        tmp_path / "labels.csv", images, row=lambda x: f"{x},{'c1' if x == images[0] else truth(x)}"
    )
    first = anyshift.update(tint_run, site, labels=file, out=tmp_path / "one")
    second = anyshift.update(first, site, labels=label_file(file, images), out=tmp_path / "two")
    record = second.info["updates"][-1]
    assert (record["before"]["accuracy"], record["head_changed"]) == (1, True)


def test_blank_rows_of_another_file_take_no_label_back(tint_run, site, tmp_path):
    images = sorted(site.iterdir())
    file = label_file(tmp_path / "first.csv", images[::10])
    first = anyshift.update(tint_run, site, labels=file, out=tmp_path / "one")
    file = label_file(
        tmp_path / "second.csv", images, row=lambda x: f"{x},{truth(x) * (x in images[1::10])}"
    )
    second = anyshift.update(first, site, labels=file, out=tmp_path / "two")
    assert second.info["updates"][-1]["labelled"] == 24


def test_a_typo_is_no_class_unless_it_is_vouched_for(tint_run, site, tmp_path, caplog):
    images = sorted(site.iterdir())[::5]
    names = dict.fromkeys(images[:3], "scratch") | {images[3]: "scrach"}
    file = label_file(tmp_path / "a.csv", images, row=lambda x: f"{x},{names.get(x, truth(x))}")
    model = anyshift.update(tint_run, site, labels=file, out=tmp_path / "one")
    assert model.classes[3:] == ("scratch",) and "--map 'scrach=scrach'" in caplog.text
    model = anyshift.update(model, site, labels=file, out=tmp_path / "two", map="scrach=scrach")
    assert model.classes[3:] == ("scratch", "scrach")
