import dataclasses
from contextlib import closing

import pytest

from anyshift import UserError
from anyshift.adapters import ADAPTERS
from anyshift.serving import state
from anyshift.serving.schema import Refusal
from anyshift.serving.streams import Streams
from tests.serving.models import noise, tiny_model, tiny_vit

BUILT_IN = [name for name in ADAPTERS if ADAPTERS[name].__module__.startswith("anyshift.")]


def kept(model, folder, adapt="ttbn", settings=None):
    return closing(Streams(model, adapt, settings, "cpu", state=folder))


@pytest.mark.parametrize(("name", "frozen"), [*((x, False) for x in BUILT_IN), ("auto", True)])
def test_a_kept_stream_answers_as_if_the_server_had_never_stopped(name, frozen, tmp_path):
    model = tiny_model("probe", tiny_vit) if frozen else tiny_model()
    running = Streams(model, name, device="cpu")
    for turn in range(5):
        pixels = noise(12, turn, high=70)
        with kept(model, tmp_path, name) as restarted:
            assert restarted.statuses() == running.statuses()
            found = restarted.predict(pixels, "gate:1").logits
        assert found.equal(running.predict(pixels, "gate:1").logits)


def test_a_reset_lasts_and_names_that_differ_in_case_stay_apart(tmp_path):
    with kept(tiny_model(), tmp_path) as streams:
        for count, name in enumerate(("a", "A", "gone"), 1):
            streams.predict(noise(count), name)
        streams.reset("gone")
    with kept(tiny_model(), tmp_path) as streams:
        assert [(x.name, x.images) for x in streams.statuses()] == [("A", 2), ("a", 1)]


def test_another_model_or_setting_starts_afresh_and_loses_nothing(tmp_path, caplog):
    model = tiny_model()
    with kept(model, tmp_path) as streams:
        streams.predict(noise(4), "a")
        with pytest.raises(UserError, match="another server"):
            kept(model, tmp_path)
    for other, settings in (
        (dataclasses.replace(model, temperature=2), {}),
        (model, {"momentum": 0.5}),
    ):
        with kept(other, tmp_path, settings=settings) as streams:
            assert streams.statuses() == [] and "another model or adapter" in caplog.text
    with kept(model, tmp_path) as streams:
        assert streams.status("a").images == 4


def test_a_damaged_file_costs_only_its_own_stream(tmp_path, caplog):
    with kept(tiny_model(), tmp_path) as streams:
        for name in "ab":
            streams.predict(noise(4), name)
    file = next(tmp_path.glob("*/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-9])
    with kept(tiny_model(), tmp_path) as streams:
        assert len(streams.statuses()) == 1 and f"{file} is damaged" in caplog.text


def test_a_stream_that_cannot_be_saved_stays_as_it_was(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with kept(tiny_model(), tmp_path) as streams:
        streams.predict(noise(4), "a")
        monkeypatch.setattr(state, "write_tensors", full)
        with pytest.raises(Refusal, match="could not save"):
            streams.predict(noise(4), "a")
        assert streams.status("a").images == 4
