import httpx
import numpy as np
import pytest
import torch

import anyshift
from anyshift import UserError
from anyshift.auto import budget, entry, frozen
from anyshift.data import ImageSet, materialize
from anyshift.encoders.backbones import hub
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.training.source import training_split
from tests.planning import set_planner, small_world, tints  # noqa: F401
from tests.tiny import write_folders

pytestmark = pytest.mark.usefixtures("small_world")


def rotated(images):
    """The same pictures, each under the next class's name."""
    return images.replace(labels=(images.labels + 1) % 3)


def test_by_default_a_head_is_fitted_to_all_encoders_and_all_images(
    command, tmp_path, tiny_siglip, tiny_vit
):
    data, out = write_folders(tints(), tmp_path / "data"), tmp_path / "run"
    code, _, said = command("train", data, "--out", out)
    assert code == 0
    assert "class names do not describe" in said
    model = anyshift.load(out)
    assert (model.adapter, model.info["encoders"]) == ("none", [tiny_siglip, tiny_vit])
    assert [x.spec.wide for x in model.classifier.frozen_encoders()] == [False, True]
    pooled, statistics = model.active_site.head.weight.split([2 * 32, 4 * 32], 1)
    assert pooled.all() and not statistics.any()
    assert "fitted to 90 images, gets 100% right in cross-validation" in said
    assert "In cross-validation on 90 source images" in (out / "README.md").read_text()
    assert anyshift.evaluate(out, tints(30, seed=1)).accuracy == 1
    assert len(training_split(model).training) == len(model.active_site.source) == 90
    assert command("report", out, "--data", data, "--out", tmp_path / "report.html")[0] == 0

    assert "already holds this run" in command("train", data, "--out", out)[2]
    for flags, cause in [
        (["--budget", "1h"], "budget was None"),
        (["--seed", "1"], "given was []"),
        (["--method", "erm"], "of another run"),
    ]:
        code, _, said = command("train", data, "--out", out, *flags)
        assert (code, cause in said) == (2, True)


def test_the_score_is_that_of_a_val_split_where_there_is_one(tmp_path):
    write_folders(tints(), tmp_path / "data" / "train")
    held_out = write_folders(rotated(tints(30, seed=1)), tmp_path / "data" / "val")
    model = anyshift.train(tmp_path / "data", tmp_path / "run")
    score = model.info["validation"]
    assert (score["basis"], score["images"]) == ("held-out", 30)
    assert score["accuracy"] == anyshift.evaluate(model, held_out).accuracy == 0
    card = (tmp_path / "run" / "README.md").read_text()
    assert "On 30 held-out source images, it scored 0.0% accuracy" in card
    assert len(training_split(model).validation) == 30


def test_each_domain_is_scored_by_a_head_that_never_saw_it(tmp_path, caplog):
    domains = {"a": tints(60), "b": tints(60, seed=1), "c": tints(60, seed=2)}
    domains["odd"] = rotated(tints(15, seed=3))
    folders = [write_folders(images, tmp_path / name) for name, images in domains.items()]
    model = anyshift.train(folders, tmp_path / "run")
    scores = {name: (x["accuracy"], x["images"]) for name, x in model.info["left_out"].items()}
    assert scores == {"a": (1, 60), "b": (1, 60), "c": (1, 60), "odd": (0, 15)}
    assert "it gets 75% of that domain right on average" in caplog.text
    assert "of the domain odd" in (tmp_path / "run" / "README.md").read_text()


def test_images_are_chosen_before_they_are_decoded(tmp_path, monkeypatch, caplog):
    data, decoded, decode = (
        write_folders(tints(300), tmp_path / "data"),
        [],
        materialize.decode_with_size,
    )
    monkeypatch.setattr(
        materialize, "decode_with_size", lambda x, *a: decoded.append(x) or decode(x, *a)
    )
    model = anyshift.train(data, tmp_path / "run", method="auto", limit=60)
    assert len(decoded) == 60
    assert model.info["class_counts"] == {"c0": 20, "c1": 20, "c2": 20}
    assert "Used 60 of 300 source images" in caplog.text
    assert model.trained_on.includes(training_split(model).training).all()


def test_tensorboard_logs_the_default_and_does_not_replace_it(tmp_path):
    plain = anyshift.train(tints(), tmp_path / "plain")
    logged = anyshift.train(tints(), tmp_path / "logged", tensorboard=True)
    assert logged.fingerprint == plain.fingerprint
    assert list((tmp_path / "logged" / "tensorboard").iterdir())


def test_settings_for_fine_tuning_are_named_as_unused(tmp_path, caplog):
    model = anyshift.train(tints(), tmp_path, method="auto", epochs=3)
    assert "these settings have no effect: epochs" in caplog.text
    assert len(model.info["encoders"]) == 2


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


def test_offline_it_says_what_is_missing_and_trains_what_it_can(
    tmp_path, monkeypatch, caplog, tiny_vit
):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(hub.hub, "hf_hub_download", offline)
    set_planner(monkeypatch, encoders=("nobody/nothing", tiny_vit))
    assert anyshift.train(tints(), tmp_path / "a").info["encoders"] == [tiny_vit]
    assert "Could not get config.json of nobody/nothing" in caplog.text
    set_planner(monkeypatch, encoders=("nobody/nothing",))
    with pytest.raises(UserError, match=r"(?s)No pretrained encoder .* --method camera"):
        anyshift.train(tints(), tmp_path / "b")


def test_one_encoder_is_enough_for_classes_that_it_tells_apart_with_ease(tmp_path, monkeypatch):
    set_planner(monkeypatch, simple_enough=0.99, simple_images=210)
    model = anyshift.train(tints(240), tmp_path)
    assert (len(model.info["encoders"]), model.info["data"]["training_images"]) == (1, 210)


def test_large_images_get_no_wide_features(tmp_path):
    images = tints()
    large = images.pixels(slice(None)).repeat(2, 1).repeat(2, 2)
    model = anyshift.train(ImageSet.from_arrays(large, images.labels), tmp_path, tile=0)
    assert [x.spec.wide for x in model.classifier.frozen_encoders()] == [False, False]


def test_names_that_fall_short_anchor_a_part_of_the_head(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "trusted_anchors", lambda *_: (torch.zeros(3, 32), torch.arange(3)))
    monkeypatch.setattr(frozen, "choose_penalty", lambda *_: 0.01)
    model = anyshift.train(tints(), tmp_path)
    assert "anchor part of the head" in model.info["auto"]["reasons"][0]
    assert not any(encoder.spec.wide for encoder in model.classifier.frozen_encoders())
    site = model.active_site
    logits = site.head(site.source.features)
    torch.testing.assert_close(logits, site.source_logits, atol=0.3, rtol=0.1)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """An empty cache, and a clock that only embedding moves, by `seconds` for each image."""
    state, encode = {"now": 0.0, "seconds": 0.1}, FrozenEncoder.encode

    def slow(encoder, pixels):
        state["now"] += state["seconds"] * len(pixels)
        return encode(encoder, pixels)

    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(budget, "now", lambda: state["now"])
    monkeypatch.setattr(FrozenEncoder, "encode", slow)
    return state


def test_without_a_budget_a_slow_machine_only_takes_longer(tmp_path, machine):
    machine["seconds"] = 50
    model = anyshift.train(tints(300), tmp_path / "run")
    assert (len(model.info["encoders"]), model.info["data"]["training_images"]) == (2, 300)


def test_a_budget_gives_up_images_of_the_source_and_of_the_field(tmp_path, machine):
    field = {"field": tints(300, seed=1), "shares": "even"}
    model = anyshift.train(tints(600), tmp_path / "run", budget="2m", **field)
    count, adapted = model.info["data"]["training_images"], model.info["adaptations"][0]["data"]
    assert 60 < machine["now"] <= 120
    assert 48 < adapted["images"] < count < 600
    assert f"To keep the budget, used {count} of 600 images" in model.info["auto"]["reasons"][0]
    assert model.trained_on.includes(training_split(model, tints(600)).training).sum() == count


def test_a_short_budget_gives_up_the_costlier_encoder(tmp_path, machine, tiny_vit):
    machine["seconds"] = 0.25
    assert anyshift.train(tints(), tmp_path / "run", budget="25s").info["encoders"] == [tiny_vit]
    assert machine["now"] <= 25


def test_copies_never_vouch_for_each_other_in_cross_validation(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
    twice = ImageSet.from_arrays(np.tile(pixels, (3, 1, 1, 1)), np.arange(90) % 2)
    assert anyshift.train(twice, tmp_path).info["validation"]["accuracy"] < 0.8


def test_field_images_make_a_site_and_their_labels_play_no_part(tmp_path):
    field = tints(45, seed=1)
    models = [
        anyshift.train(tints(), tmp_path / name, field=images, shares="even")
        for name, images in {"right": field, "wrong": rotated(field)}.items()
    ]
    assert (list(models[0].sites), models[0].site) == (["source", "field"], "field")
    assert models[0].info["adaptations"][0]["data"]["images"] == 45
    assert models[0].fingerprint == models[1].fingerprint
    plain = anyshift.train(tints(), tmp_path / "plain")
    assert models[0].at_site("source").fingerprint == plain.fingerprint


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
def test_saying_how_to_train_means_erm(values, planned):
    assert entry._is_auto(values) == planned


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"method": "erm", "budget": "1m"}, "--budget is for --method auto"),
        ({"method": "auto+ema"}, "cannot be combined"),
        ({"method": "auto", "epoch": 3}, "Did you mean 'epochs'"),
        ({"method": "auto", "size": 4}, "size = 4"),
        ({"min_speed": 0}, "images a second"),
        ({"method": "erm", "budget": "5m"}, "--budget is for --method auto"),
        ({"field": "nowhere", "shares": "even"}, "nowhere"),
        ({"field": "nowhere"}, "Add --shares even"),
        ({"field": "nowhere", "shares": "c9=0.5"}, "no class 'c9'"),
        ({"shares": "even"}, "describes the images of --field"),
        ({"method": "auto", "weights": "none"}, "--method erm"),
    ],
)
def test_mistakes_are_refused_before_any_work(values, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        anyshift.train(tints(), tmp_path / "run", **values)
    assert not (tmp_path / "run").exists()


def test_another_run_is_not_replaced(stripes_run, stripes_folder):
    with pytest.raises(UserError, match=r"model\.json of another run.* add --method erm"):
        anyshift.train(stripes_folder, stripes_run)


def test_a_busy_hub_does_not_make_a_weaker_model(tmp_path, monkeypatch, tiny_vit):
    def busy(*_, **__):
        response = httpx.Response(503, request=httpx.Request("GET", "http://localhost"))
        raise hub.HfHubHTTPError("busy", response=response)

    monkeypatch.setattr(hub.hub, "hf_hub_download", busy)
    set_planner(monkeypatch, encoders=("nobody/nothing", tiny_vit))
    with pytest.raises(UserError, match=r"again later.*HF_HUB_OFFLINE=1"):
        anyshift.train(tints(), tmp_path)
