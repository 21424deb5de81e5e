# ruff: noqa: F811
"""The server's page in a real browser, and the command's streams after it is killed."""

import io
import re
import socket
import threading
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
import uvicorn
from PIL import Image
from playwright.sync_api import expect

from anyshift.heads.rule import Rule
from anyshift.serving.app import create_app
from anyshift.serving.schema import Limits
from anyshift.serving.streams import Streams
from anyshift.serving.uploads import THUMBNAIL_SIDE
from tests.browser import page, running  # noqa: F401
from tests.serving.models import NAMES, edited, noise, png, tiny_model, with_more_sites

ALIKE = noise(12, seed=99)  # from the model's own source
RED = np.full_like(ALIKE, (255, 0, 0))


@pytest.fixture(scope="module")
def model():
    return tiny_model(temperature=0.001)


@pytest.fixture
def visit(page):
    """Serves a model from this process, and opens its page."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    with ExitStack() as stack:

        def visit(model, token=None, **limits):
            app = create_app(Streams(model, device="cpu", limits=Limits(**limits)), token)
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1)
            server = uvicorn.Server(config)
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")

        yield visit
    assert not errors


def upload(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def send(page, pictures):
    page.set_input_files("#files", [upload(f"{i}.png", png(x)) for i, x in enumerate(pictures)])


def drop(page, *paths):
    page.locator("#drop").hover()  # which waits until the page is drawn, or the drop would miss it
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in "dragEnter", "dragOver", "drop":
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 400, "y": 20, "data": data})


def test_a_missing_token_and_a_wrong_one_are_told_apart(page, visit, model):
    visit(model, "s3cret")
    expect(page.locator("#problem")).to_contain_text("needs a token")
    for wrong in "s3cre", "秘密":
        page.fill("#token", wrong)
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_contain_text("did not accept this token")
    page.fill("#token", "s3cret")
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text(model.fingerprint)
    expect(page.locator("#problem")).to_be_hidden()


def test_a_dropped_folder_of_300_files_is_sent_in_parts(page, visit, model, tmp_path):
    (folder := tmp_path / "day" / "line").mkdir(parents=True)
    for number, pixels in enumerate(noise(300)):
        (folder / f"{number}.png").write_bytes(png(pixels))
    for name in ".DS_Store", "notes.txt":
        (folder.parent / name).write_text("no picture")
    visit(model)
    drop(page, tmp_path / "day")
    expect(page.locator("#status b")).to_have_text("301 files")
    shown = page.locator("article small:first-child").all_text_contents()
    assert shown == [*(f"day/line/{number}.png" for number in range(300)), "day/notes.txt"]
    expect(page.locator(".error")).to_have_count(1)


def test_large_files_are_sent_in_parts_and_a_refused_one_stops_no_other(page, visit, model):
    rng = np.random.default_rng(0)
    large, huge = (png(rng.integers(0, 256, (side, 100, 3), np.uint8)) for side in (100, 400))
    files = [upload("junk.png", bytes(99_000)), upload("huge.png", huge)]
    visit(model, max_body_mb=0.1)
    page.set_input_files("#files", files + [upload(f"{i}.png", large) for i in range(20)])
    expect(page.locator("#status b")).to_have_text("22 files")
    expect(page.locator(".error")).to_have_text([re.compile("not an image"), re.compile("0.1 MB")])
    expect(page.locator("#problem")).to_be_hidden()


def test_no_earlier_answer_stays_on_the_screen(page, visit, model):
    visit(model)
    send(page, ALIKE[:3])
    expect(page.locator("article")).to_have_count(3)
    held = []
    page.route("**/predict*", lambda route: held.append(route), times=1)
    with page.expect_request("**/predict*"):
        send(page, ALIKE[:2])
    expect(page.locator("article")).to_have_count(0)
    with page.expect_event("requestfailed"):  # the slow drop is given up
        send(page, ALIKE[:1])
    expect(page.locator("article")).to_have_count(1)

    page.route("**/predict*", lambda route: route.abort())
    send(page, ALIKE[:2])
    expect(page.locator("#problem")).to_contain_text("cannot be reached")
    expect(page.locator("article")).to_have_count(0)
    expect(page.locator("#status")).to_be_empty()


def test_each_stream_of_each_site_has_its_own_drift_until_it_is_reset(page, visit, model):
    visit(with_more_sites(model, "<i>north"))
    drift, streams = page.locator("#drift"), page.locator("#streams button")
    expect(page.locator("#site option")).to_have_text(["source", "<i>north"])
    page.fill("#stream", "red")
    send(page, RED)
    expect(drift).to_contain_text(re.compile("Moderate drift.*check the camera.*anyshift label"))
    page.select_option("#site", "source")
    expect(drift).to_be_hidden()
    expect(page.locator("article")).to_have_count(0)

    page.fill("#stream", "usual")
    send(page, ALIKE[:12])
    expect(drift).to_contain_text("No clear drift")
    page.fill("#stream", "")
    expect(drift).to_be_hidden()
    expect(streams).to_contain_text(["red12 pictures at <i>north", "usual12 pictures at source"])

    streams.first.click()
    expect(drift).to_contain_text("Moderate drift")
    page.get_by_text("Reset stream").click()
    expect(page.locator("#status")).to_contain_text("The stream red was reset")
    expect(streams).to_contain_text(["usual"])
    expect(streams).to_have_count(1)
    expect(drift).to_be_hidden()
    expect(page.locator("#problem")).to_be_hidden()


def test_a_very_novel_picture_shows_no_confidence(page, visit, model):
    visit(model)
    send(page, [ALIKE[0], RED[0]])
    usual, novel = page.locator("article").nth(0), page.locator("article").nth(1)
    expect(novel.locator("h3")).to_have_text("Very novel")
    assert "%" not in novel.inner_text()
    assert sorted(usual.locator(".bar bdi").all_text_contents()) == sorted(NAMES)
    assert "100.0%" not in usual.inner_text()


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (Rule(min_confidence=0.995), "its confidence is below the limit of 99.5%."),
        (Rule(max_novelty=0.9), "its novelty is above the limit of 0.9."),
        (Rule(class_thresholds=dict.fromkeys(NAMES[:2], 0)), "several classes (<b>cat</b>, dög)."),
    ],
)
def test_a_withheld_answer_says_why(page, visit, model, rule, reason):
    visit(edited(model, rule=rule, temperature=100.0))
    send(page, RED[:1])
    expect(page.locator(".abstained")).to_contain_text(reason)


def test_the_place_of_a_defect_is_drawn_in_the_originals_pixels(page, visit, model):
    def with_place(route):
        answers = [{"label": "a", "probabilities": {"a": 1}, "x": 1200, "y": 100}] * 3
        route.fulfill(json={"predictions": answers})

    def saved(picture, kind, **options):
        picture.save(file := io.BytesIO(), kind, **options)
        return upload(f"part.{kind}", file.getvalue())

    wide, sideways = Image.new("RGB", (1600, 400)), Image.Exif()
    sideways[0x0112] = 6
    turned = saved(wide.rotate(90, expand=True), "jpeg", exif=sideways)
    visit(model)
    page.route("**/predict*", with_place)
    page.set_input_files("#files", [saved(wide, "png"), saved(wide, "tiff"), turned])
    expect(page.locator(".place")).to_have_count(3)
    page.locator(".stage").first.click()
    expect(page.locator("#large .place")).to_be_visible()
    for frame in page.locator(".frame").all():
        picture, ring = (frame.locator(part).bounding_box() for part in ("img", ".place"))
        assert picture["width"] / picture["height"] == pytest.approx(4, abs=0.05)
        for start, side, share in ("x", "width", 0.75), ("y", "height", 0.25):
            centre = ring[start] + ring[side] / 2
            assert centre == pytest.approx(picture[start] + share * picture[side], abs=1)


def test_the_page_fits_a_phone(page, visit, model):
    page.set_viewport_size({"width": 390, "height": 844})
    visit(model)
    page.fill("#stream", "a" * 64)
    page.set_input_files("#files", [upload("b" * 200, png(pixels)) for pixels in RED])
    expect(page.locator("#drift")).to_contain_text("Moderate drift")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_pages_need_no_other_site_and_show_tiffs_and_abstentions(page, stripes_run, tmp_path):
    Image.fromarray(noise(1)[0]).save(tiff := tmp_path / "scan.tif")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with running("serve", stripes_run, "--port", 0, "--min-confidence", 1) as address:
        page.goto(address)
        page.set_input_files("#files", tiff)
        expect(page.locator(".abstained")).to_be_visible()
        expect(page.locator("article img")).to_have_js_property("naturalWidth", THUMBNAIL_SIDE)
        page.get_by_text("API").click()
        expect(page.locator('[data-path="/predict"]')).to_be_visible()
    assert all(url.removeprefix("blob:").startswith((address, "data:")) for url in asked)


def test_a_killed_server_goes_on_with_its_streams(stripes_run, tmp_path):
    words = "serve", stripes_run, "--port", 0, "--adapt", "ttbn", "--state", tmp_path

    def send(address, stream, seed):
        files = [("images", png(pixels)) for pixels in noise(4, seed, high=90)]
        url = f"{address}/predict?stream={stream}"
        answer = httpx.post(url, files=files, trust_env=False, timeout=60).json()
        return answer["predictions"], answer["stream"]["images"], answer["stream"]["drift"]

    with running(*words) as address:
        expected = [send(address, "whole", seed) for seed in range(3)]
        found = [send(address, "cut", seed) for seed in range(2)]
    with running(*words) as address:
        assert [*found, send(address, "cut", 2)] == expected
