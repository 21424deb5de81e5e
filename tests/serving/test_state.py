from contextlib import closing

import pytest

from anyshift import UserError
from anyshift.adapters import ADAPTERS
from anyshift.model.model import with_site
from anyshift.serving import state
from anyshift.serving.schema import Limits, Refusal
from anyshift.serving.streams import Streams
from tests.serving.models import edited, noise, tiny_model, tiny_vit, with_more_sites

BUILT_IN = [name for name in ADAPTERS if ADAPTERS[name].__module__.startswith("anyshift.")]


def kept(model, folder, adapt="ttbn", settings=None):
    shares = "even" if adapt == "auto" else None
    return closing(Streams(model, adapt, settings, "cpu", state=folder, shares=shares))


@pytest.mark.parametrize(("name", "frozen"), [*((x, False) for x in BUILT_IN), ("auto", True)])
def test_a_kept_stream_answers_as_if_the_server_had_never_stopped(name, frozen, tmp_path):
    model = tiny_model("probe", tiny_vit) if frozen else tiny_model()
    running = Streams(model, name, device="cpu", shares="even" if name == "auto" else None)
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
        (edited(model, temperature=2), {}),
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


def test_each_sites_streams_go_on_after_a_restart(tmp_path):
    model = with_more_sites(tiny_model(), "north", "south")
    model = with_site(model, model.sites["north"], "twin")  # which has the same fingerprint
    running = Streams(model, "ttbn", device="cpu")
    for turn in range(3):
        with kept(model, tmp_path) as restarted:
            assert restarted.statuses() == running.statuses()
            for count, site in enumerate(model.sites, 2):
                pixels = noise(count, turn, high=40 * count)
                found = restarted.predict(pixels, "gate", site).logits
                assert found.equal(running.predict(pixels, "gate", site).logits)
    with kept(model, tmp_path) as restarted:
        counts = {status.site: status.images for status in restarted.statuses()}
    assert counts == {"source": 6, "north": 9, "south": 12, "twin": 15}


def test_changing_one_site_starts_only_its_own_streams_afresh(tmp_path):
    model = with_more_sites(tiny_model(), "north", "south")
    with kept(model, tmp_path) as streams:
        for site in model.sites:
            streams.predict(noise(4), "gate", site)
    with kept(with_more_sites(edited(model, temperature=2), "west"), tmp_path) as streams:
        assert [status.site for status in streams.statuses()] == ["north", "source"]


def test_a_stream_that_cannot_be_saved_takes_no_idle_ones_place(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("anyshift.serving.streams.IDLE_SECONDS", 0)
    with closing(Streams(tiny_model(), limits=Limits(max_streams=1), state=tmp_path)) as streams:
        streams.predict(noise(4), "idle")
        monkeypatch.setattr(state, "write_tensors", full)
        with pytest.raises(Refusal, match="could not save"):
            streams.predict(noise(4), "new")
    with kept(tiny_model(), tmp_path, None) as streams:
        assert [status.name for status in streams.statuses()] == ["idle"]
