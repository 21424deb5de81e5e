import numpy as np
import pytest
import torch

from anyshift.adapters import ADAPTERS, create_adapter
from anyshift.encoders.frozen import FrozenEncoder
from anyshift.heads.head import Head
from anyshift.model.rows import Rows
from anyshift.model.site import Site
from anyshift.serving import streams as module
from anyshift.serving.drift import DriftMonitor
from anyshift.serving.schema import Limits, Refusal
from anyshift.serving.streams import Streams
from tests.serving.models import answers, edited, noise, tiny_model, tiny_vit, without_source

ON_TOKENS = [name for name in ADAPTERS if not ADAPTERS[name].needs.unmet(tiny_vit())]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [(name, "linear") for name in ADAPTERS] + [(name, "probe") for name in ON_TOKENS],
)
def test_interleaved_streams_answer_as_adapters_of_their_own_do(name, architecture):
    model = tiny_model("probe", tiny_vit) if architecture == "probe" else tiny_model()
    model = edited(model, temperature=0.5)
    own = {camera: create_adapter(name, model.classifier) for camera in ("dark", "bright")}
    streams = Streams(model, name, device="cpu", shares="even" if name == "auto" else None)
    plain = answers(model, noise(3))
    for turn in range(6):
        if turn == 4:
            streams.reset("dark")
            own["dark"].reset()
        for camera, low in (("dark", 0), ("bright", 180)):
            pixels = noise(16, turn, low, low + 70)
            expected = (own[camera].predict(model.classifier.prepare(pixels)) / 0.5).softmax(1)
            assert streams.predict(pixels, camera).probabilities == pytest.approx(
                expected, abs=1e-4
            )
        (unnamed,) = streams.predict_together([noise(3)])
        assert unnamed.probabilities == pytest.approx(plain, abs=1e-6)
    assert [(s.name, s.images) for s in streams.statuses()] == [("bright", 96), ("dark", 32)]


def test_a_frozen_encoder_is_passed_once_and_never_copied_or_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path))
    model, passes, encode = tiny_model("probe", tiny_vit), [], FrozenEncoder.encode
    streams = Streams(model, "t3a", device="cpu")
    monkeypatch.setattr(
        FrozenEncoder, "encode", lambda e, x: passes.append(e.backbone) or encode(e, x)
    )
    streams.predict(noise(4), "a")
    assert passes == [model.classifier.backbone] and not list(tmp_path.iterdir())
    assert streams.status("a").bytes == (3 + 4) * (16 * 4 + 8 + 4)  # supports, labels, entropies


def test_a_full_stream_refuses_more_and_stays_as_it_was():
    streams = Streams(tiny_model(), "t3a", {"supports": None}, "cpu", Limits(max_stream_mb=0.001))
    streams.predict(noise(4), "a")
    streams.predict(noise(4), "twin")
    with pytest.raises(Refusal, match="outgrow"):
        streams.predict(noise(40), "a")
    assert streams.status("a").images == 4
    ours, twins = (streams.predict(noise(2, 1), name).logits for name in ("a", "twin"))
    assert ours.equal(twins)


def test_only_an_idle_stream_makes_room_for_a_new_one(monkeypatch):
    streams = Streams(tiny_model(), limits=Limits(max_streams=2))
    for name in "aba":
        streams.predict(noise(1), name)
    with pytest.raises(Refusal, match="All 2 streams are in use"):
        streams.predict(noise(1), "c")
    monkeypatch.setattr(module, "IDLE_SECONDS", 0)
    streams.predict(noise(1), "c")
    assert [status.name for status in streams.statuses()] == ["a", "c"]


def test_a_refused_request_takes_no_idle_streams_place(monkeypatch):
    monkeypatch.setattr(module, "IDLE_SECONDS", 0)
    limits = Limits(max_streams=1, max_stream_mb=0.001)
    streams = Streams(tiny_model(), "t3a", {"supports": None}, "cpu", limits)
    streams.predict(noise(4), "idle")
    before = streams.statuses()
    with pytest.raises(Refusal, match="outgrow"):
        streams.predict(noise(40), "new")
    assert streams.statuses() == before


def test_drift_follows_the_recent_images_whatever_the_adapter_does():
    streams = Streams(tiny_model(), "ttbn")
    streams.predict(noise(300, 1), "camera")
    alike = streams.status("camera").drift
    assert alike.window == 256 and alike.score < 0.15
    assert alike.distance == pytest.approx(1, abs=0.15)
    streams.predict(noise(256, 2, high=60), "camera")
    unadapted = Streams(tiny_model(), "none")
    unadapted.predict(noise(256, 2, high=60), "camera")
    assert streams.status("camera").drift == unadapted.status("camera").drift != alike


def test_drift_is_measured_to_the_nearest_source_image():
    def on_circle(degrees):
        angles = torch.tensor(degrees).deg2rad()
        return 3 * torch.stack([angles.cos(), angles.sin()], 1)

    def drift(*degrees, times=10):
        return monitor.drift(monitor.read(site.answer(on_circle(degrees * times))))

    source = [*range(0, 50, 10), *range(100, 200, 20), 0]  # neighbours at 10° and 20°, and a twin
    rows = Rows(on_circle(source), *torch.zeros(3, 11, dtype=torch.long))
    site = Site(("a", "b"), Head(torch.eye(2), torch.zeros(2)), rows, rows[:0])
    monitor, usual = DriftMonitor(site), 1 - np.cos(np.radians([10, 20])).mean()
    assert drift(240, times=9).score is None
    assert drift(5, 6).score == 0  # one class alone is no drift
    assert drift(55, 70).score == 0.5  # 15° is beyond half of the source, and 30° beyond all
    assert drift(240).score == 1
    levels = [drift(55, 70, times=5), drift(55, 70, times=50), drift(240)]
    assert [x.level for x in levels] == ["none", "moderate", "strong"]  # ten may be 0.5 by chance
    assert drift(185, 240, 270).distance == pytest.approx(0.5 / usual, 1e-4)  # the median is 60°


def test_a_model_without_source_rows_reports_its_confidence():
    streams = Streams(without_source(tiny_model()))
    probabilities = streams.predict(noise(5), "camera").probabilities
    drift = streams.status("camera").drift
    assert (drift.score, drift.distance) == (None, None) and "too few source images" in drift.note
    assert drift.confidence == pytest.approx(probabilities.amax(1).mean().item())
