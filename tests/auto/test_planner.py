import json
import signal

import numpy as np
import pytest
import torch

import anyshift
from anyshift import UserError
from anyshift.auto import budget, entry, frozen, planner
from anyshift.data import ImageSet
from anyshift.encoders.backbones import hub
from anyshift.testing import stripes
from anyshift.training.interrupts import Interrupted
from anyshift.training.loop import Loop
from anyshift.training.source import training_split
from tests.planning import set_planner, small_world, tints  # noqa: F401
from tests.tiny import write_folders

pytestmark = pytest.mark.usefixtures("small_world")


def test_by_default_a_head_is_fitted_to_all_encoders_and_all_images(
    command, tmp_path, tiny_siglip, tiny_vit
):
    data, out = write_folders(tints(), tmp_path / "data"), tmp_path / "run"
    code, _, said = command("train", data, "--out", out)
    assert code == 0
    assert "class names do not describe" in said
    model = anyshift.load(out)
    assert (model.adapter, model.info["encoders"]) == ("auto", [tiny_siglip, tiny_vit])
    assert "fitted to 90 images, gets 100% right" in model.info["auto"]["reasons"][-1]
    assert anyshift.evaluate(out, tints(30, seed=1)).accuracy == 1
    assert len(training_split(model).training) == len(model.classifier.reference) == 90
    assert not (out / ".candidates").exists()
    assert command("report", out, "--data", data, "--out", tmp_path / "report.html")[0] == 0

    assert "already holds this run" in command("train", data, "--out", out)[2]
    for flags, cause in [
        (["--budget", "1h"], "--budget given was False"),
        (["--method", "erm"], "method"),
    ]:
        code, _, said = command("train", data, "--out", out, *flags)
        assert (code, cause in said) == (2, True)


def test_it_fine_tunes_when_they_do_not_and_resumes(tmp_path, monkeypatch, caplog):
    data, step = stripes(192), Loop.step
    monkeypatch.setattr(frozen, "embed", lambda _, part, **__: torch.ones(len(part), 32))  # blind
    settings = {"keep_orientation": True, "camera.blur": 0, "validation": 0.25, "epochs": 12}

    def interrupting(loop, *arguments):
        step(loop, *arguments)
        if loop.state.step == 2:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "step", interrupting)
        with pytest.raises(Interrupted):
            anyshift.train(data, tmp_path, method="auto", settings=settings)
    with pytest.raises(UserError, match="training has not finished"):
        anyshift.load(tmp_path)
    monkeypatch.setattr(planner, "tuned_settings", None)  # the stored ones must be used
    model = anyshift.train(data, tmp_path, method="auto", settings=settings)
    assert "Resuming from step 3" in caplog.text
    assert model.info["settings"]["method"] == "camera"
    assert model.info["auto"]["reasons"][-1].endswith("so it is kept.")
    assert anyshift.evaluate(model, stripes(48, seed=1)).accuracy > 0.8


def test_a_probe_announces_no_optimiser(tmp_path, caplog, tiny_siglip):
    with caplog.at_level("INFO", "anyshift"):
        anyshift.train(tints(), tmp_path, method="probe", backbone=tiny_siglip, device="cpu")
    assert " px, solving for the head, on cpu" in caplog.text


def test_names_that_hold_anchor_the_head(tmp_path, monkeypatch, tiny_siglip):
    images = tints()
    plain = anyshift.train(images, tmp_path / "plain", method="probe", backbone=tiny_siglip)
    features = plain.classifier.features(plain.classifier.prepare(images.pixels(np.arange(3))))
    texts = 100 * torch.linalg.pinv(features).T
    for home in ("anyshift.auto.frozen", "anyshift.methods.probe"):
        monkeypatch.setattr(f"{home}.text_head", lambda *_: texts[[1, 0, 2]])
    model = anyshift.train(images, tmp_path / "anchored")
    assert model.info["encoders"] == [tiny_siglip]
    assert torch.cosine_similarity(model.classifier.head.weight, texts).min() > 0.999
    assert any("'c0' looks like 'c1'" in reason for reason in model.info["auto"]["reasons"])


def test_offline_it_says_what_is_missing_and_trains_what_it_can(tmp_path, monkeypatch, caplog):
    def offline(*_):
        raise OSError("no route")

    set_planner(monkeypatch, encoders=(("nobody/nothing", 1),))
    monkeypatch.setattr(hub.hub, "hf_hub_download", offline)
    model = anyshift.train(tints(), tmp_path / "a", method="auto", epochs=1)
    assert "Could not get config.json of nobody/nothing" in caplog.text
    assert model.info["settings"]["backbone"].startswith("test_resnet")

    def missing(*_, **__):
        raise hub.Unavailable("Could not get the weights. Use --weights none.")

    monkeypatch.setattr("anyshift.auto.request.fit", missing)
    with pytest.raises(UserError, match=r"No pretrained weights .* --weights none"):
        anyshift.train(tints(), tmp_path / "b")


def test_one_encoder_is_enough_for_classes_that_it_tells_apart_with_ease(tmp_path, monkeypatch):
    set_planner(monkeypatch, simple_enough=0.99, simple_images=210)
    model = anyshift.train(tints(240), tmp_path)
    assert (len(model.info["encoders"]), model.info["data"]["training_images"]) == (1, 210)


def test_names_that_fall_short_anchor_a_part_of_the_head(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "trusted_anchors", lambda *_: (torch.zeros(3, 32), torch.arange(3)))
    monkeypatch.setattr(frozen, "choose_penalty", lambda *_: 0.01)
    model = anyshift.train(tints(), tmp_path)
    assert "anchor part of the head" in model.info["auto"]["reasons"][0]
    reference = model.classifier.reference
    torch.testing.assert_close(
        model.classifier.head(reference.features), reference.logits, atol=0.3, rtol=0.1
    )


@pytest.fixture
def machine(monkeypatch):
    """A clock that only embedding moves, by `seconds` for each image that is not `cached`."""
    state, real = {"now": 0.0, "seconds": lambda: 0.1, "cached": False}, frozen.embed

    def slow(classifier, images, **options):
        state["now"] += 0 if state["cached"] else state["seconds"]() * len(images)
        return real(classifier, images, **options)

    monkeypatch.setattr(budget, "now", lambda: state["now"])
    monkeypatch.setattr(frozen, "embed", slow)
    return state


def test_without_a_budget_a_busy_machine_only_takes_longer(tmp_path, machine, caplog):
    idle = anyshift.train(tints(300), tmp_path / "idle")
    machine["seconds"] = lambda: 50
    busy = anyshift.train(tints(300), tmp_path / "busy")
    assert "images should take" in caplog.text
    assert busy.info["auto"]["reasons"] == idle.info["auto"]["reasons"]
    assert busy.classifier.head.weight.equal(idle.classifier.head.weight)


def test_a_budget_is_kept_when_the_machine_gets_busy(tmp_path, machine):
    machine["seconds"] = lambda: 0.1 if machine["now"] < 25 else 0.5
    model = anyshift.train(tints(600), tmp_path, budget="2m")
    count = model.info["data"]["training_images"]
    assert 100 < machine["now"] <= 120
    assert (
        f"To keep the budget, used {count} of 600 source images." in model.info["auto"]["reasons"]
    )
    assert len(training_split(model, tints(600)).training) == count


def test_a_budget_keeps_time_for_the_fewest_field_images(tmp_path, machine, monkeypatch):
    machine["seconds"], real = lambda: 0.5, planner.embed

    def both_encoders(classifier, images, **options):
        machine["now"] += len(images)
        return real(classifier, images, **options)

    monkeypatch.setattr(planner, "embed", both_encoders)
    model = anyshift.train(tints(600), tmp_path, budget="2m", field=tints(90, seed=1))
    assert 100 < machine["now"] <= 120
    assert "To keep the budget, adapted to 48 of 90 field images." in model.info["auto"]["reasons"]


def test_a_commands_start_counts_against_its_budget(tmp_path, machine, monkeypatch, command):
    times = iter([0, 50])
    monkeypatch.setattr("anyshift.core.stopwatch.monotonic", lambda: next(times))
    data = write_folders(tints(600), tmp_path / "data")
    assert command("train", data, "--out", tmp_path / "run", "--budget", "2m")[0] == 0
    assert 50 < machine["now"] <= 70
    assert budget.Clock(120).left == 120


def test_a_short_budget_gives_up_the_costlier_encoder_unless_it_is_cached(
    tmp_path, machine, tiny_vit
):
    machine["seconds"] = lambda: 0.25
    assert anyshift.train(tints(), tmp_path / "a", budget="15s").info["encoders"] == [tiny_vit]
    machine["cached"] = True
    model = anyshift.train(tints(), tmp_path / "b", budget="15s")
    assert (len(model.info["encoders"]), model.info["data"]["training_images"]) == (2, 90)


def test_min_speed_takes_the_best_choice_that_is_fast_enough(tmp_path, monkeypatch, tiny_vit):
    monkeypatch.setattr("anyshift.auto.encoders._seconds_each", lambda x: (x.spec.size / 320) ** 2)
    model = anyshift.train(tints(), tmp_path / "a", min_speed=120)
    assert (model.info["encoders"], model.decoding.size) == ([tiny_vit], 24)
    assert model.info["auto"]["reasons"][-1].startswith("What the speed cost")
    assert anyshift.evaluate(model, tints(30, seed=1)).accuracy == 1
    with pytest.raises(UserError, match="the fastest does about 320"):
        anyshift.train(tints(), tmp_path / "b", min_speed=1000)


def test_copies_never_vouch_for_each_other_in_cross_validation(tmp_path, monkeypatch):
    set_planner(monkeypatch, frozen_enough=(-1, -1))
    pixels = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
    twice = ImageSet.from_arrays(np.tile(pixels, (3, 1, 1, 1)), np.arange(90) % 2)
    assert anyshift.train(twice, tmp_path).info["validation"]["accuracy"] < 0.8


def test_field_images_are_used_without_labels(tmp_path):
    model = anyshift.train(tints(), tmp_path, field=tints(30, 1).pixels(np.arange(30)))
    assert model.info["auto"]["reasons"][-1].startswith("On 30 field images")


@pytest.mark.parametrize(
    ("values", "planned"),
    [
        ({}, True),
        ({"seed": 3, "keep_colour": True}, True),
        ({"backbone": "facebook/dinov2-small"}, True),
        ({"method": "Auto", "epochs": 3}, True),
        ({"budget": "1m", "size": 64}, True),
        ({"epochs": 3}, False),
        ({"backbone": "resnet18"}, False),
        ({"method": "l2gp"}, False),
    ],
)
def test_saying_how_to_train_means_erm(values, planned, tmp_path):
    assert entry._wants_planner(values, tmp_path, False, False) == planned


def test_a_run_started_without_the_planner_goes_on_without_it(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 1}))
    assert not entry._wants_planner({}, tmp_path, False, False)
    assert entry._wants_planner({}, tmp_path, True, False)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"method": "erm", "budget": "1m"}, "--budget is for --method auto"),
        ({"method": "auto+ema"}, "cannot be combined"),
        ({"method": "auto", "epoch": 3}, "Did you mean 'epochs'"),
        ({"method": "auto", "size": 4}, "size = 4"),
        ({"min_speed": 0}, "images a second"),
        ({"method": "erm", "min_speed": 5}, "--min-speed is for --method auto"),
        ({"field": "nowhere"}, "nowhere"),
    ],
)
def test_mistakes_are_refused_before_any_work(values, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        anyshift.train(tints(), tmp_path / "run", **values)
    assert not (tmp_path / "run").exists()


def test_another_run_is_not_replaced(stripes_run, stripes_folder):
    with pytest.raises(UserError, match=r"already holds model\.json of another run"):
        anyshift.train(stripes_folder, stripes_run, method="auto")


def test_frozen_features_stay_unless_fine_tuning_is_clearly_better(tmp_path, monkeypatch):
    set_planner(monkeypatch, frozen_enough=(2, 2))
    model = anyshift.train(tints(), tmp_path, method="auto", epochs=1)
    assert model.info["auto"]["reasons"][-1].endswith("so the frozen features stay.")
    assert model.info["settings"]["method"] == "probe"


def test_a_time_that_was_far_too_low_is_announced_again(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr(budget, "now", lambda: clock[0])
    caplog.set_level("INFO")
    for step in budget.Pace(budget.Clock(float("inf"))).steps(0, 0, 640):
        clock[0] += 16 * (0.1 if step.start < 64 else 1)
    said = [line for line in caplog.messages if "should take" in line]
    assert said == [
        "The other 624 images should take 1m02s.",
        "The other 560 images should take 9m20s.",
    ]


@pytest.mark.parametrize(("seconds_each", "outer", "inner"), [(1, 52, 24), (2, 2, 2)])
def test_an_inner_reserve_keeps_the_time_of_the_outer_ones_images(
    monkeypatch, seconds_each, outer, inner
):
    monkeypatch.setattr(budget, "now", lambda: 0.0)
    clock = budget.Clock(100)
    with clock.reserving(0.2, images=48):
        with clock.reserving(0.7):
            assert clock.affords(seconds_each) == pytest.approx(inner)
        assert clock.affords(seconds_each) == pytest.approx(outer)
    assert clock.affords(seconds_each) == pytest.approx(100 / seconds_each)
