# ruff: noqa: F811
"""The labelling page, in a real browser."""

import io
import socket
import threading
from contextlib import ExitStack
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
import uvicorn
from PIL import Image
from playwright.sync_api import expect
from torch import nn

import anyshift
from anyshift.data import Decoding, load_images
from anyshift.data.marks import marks_of
from anyshift.field.sheet import Sheet
from anyshift.labelling.app import Goal, create_app
from anyshift.labelling.session import Session
from anyshift.serving.sockets import bind
from tests.browser import page, running  # noqa: F401
from tests.frames import write_frames
from tests.planning import small_world  # noqa: F401
from tests.sites import read_rows, site, truth, write_site  # noqa: F401


def model_of(classes):
    torch.manual_seed(0)
    network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, len(classes)))
    return anyshift.wrap(network, classes, size=32, mean=0.5, std=0.5)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def start(page, site, file):
    """Serves a page from this process, opens it, and fails the test if a script does."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))

    def start(model=("c0", "c1", "c2"), field=site, count=20):
        model = model_of(model) if isinstance(model, tuple) else model
        session = Session(model, [field], Sheet(file), {}, 0, "cpu", strict=False)
        app = create_app(session, Goal(session, count, False), lambda: "anyshift update")
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        (listener := stack.enter_context(bind("127.0.0.1", 0))).listen()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")

    with ExitStack() as stack:
        yield start
        page.goto("about:blank")
    assert not errors


def look(page, at="#stage", ms=130):
    """Wait until a picture is there, and for as long as the page takes a person to need."""
    expect(page.locator(f"{at}[aria-busy=false]")).to_be_visible()
    page.wait_for_timeout(ms)
    return page.locator("#name").text_content()


def press(page, *keys):
    """Answer by each key in turn, and return the pictures' names."""
    names = []
    for key in keys:
        names.append(look(page))
        with page.expect_response("**/answer"):
            page.keyboard.press(key)
    return names


def name_class(page, name):
    look(page)
    page.keyboard.type(f"n{name}")
    return press(page, "Enter")[0]


def click(page, selector):
    with page.expect_response("**/answer"):
        page.locator(selector).click()


def saved(file):
    return {Path(row["path"]).name: row["label"] for row in read_rows(file) if row["label"]}


def keys(page):
    return page.locator(".choice").evaluate_all(
        "all => Object.fromEntries(all.map(x => [x.value, x.querySelector('kbd')?.textContent]))"
    )


def write_photo(folder, size):
    folder.mkdir()
    coarse = np.random.default_rng(0).integers(0, 256, (size[1] // 100, size[0] // 100), np.uint8)
    Image.fromarray(coarse.repeat(100, 0).repeat(100, 1)).save(folder / "photo.png")
    return folder


def from_another_site(page, address, image, folder):
    """Return what a page on another port of this machine gets from the server."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    script = """async ([address, image]) => {
        const body = JSON.stringify({ id: image.split("/").pop(), label: "spoilt" });
        await fetch(`${address}/answer`, { method: "POST", mode: "no-cors", body }).catch(() => {});
        const picture = Object.assign(new Image(), { src: `${address}/${image}` });
        const attempts = [picture.decode(), fetch(`${address}/${image}`)];
        return (await Promise.allSettled(attempts)).map(({ status }) => status);
    }"""
    return page.evaluate(script, [address, image])


def test_two_tabs_and_a_kill_lose_none_of_200_answers(page, stripes_run, file, tmp_path):
    field, given = write_site(tmp_path / "field", 210), {}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = "label", stripes_run, field, "--labels", file, "--count", 200, "--port", port
    tabs, classes = [page, page.context.browser.new_page()], anyshift.load(stripes_run).classes

    def work_until(count):
        """The tabs take turns: the first answers one picture, and the second a whole grid."""
        while len(given) < count:
            expect(page.locator("#count")).to_have_text(f"{len(given)} of 200 labelled")
            given[press(page, "1")[0]] = classes[0]
            expect(tabs[1].locator("#count")).to_have_text(f"{len(given)} of 200 labelled")
            if len(given) < count:
                look(tabs[1], "#tiles")
                shown = (
                    tabs[1].locator("#tiles :enabled img").evaluate_all("x => x.map(y => y.alt)")
                )
                with tabs[1].expect_response("**/answer"):
                    tabs[1].keyboard.press("2")
                given.update(dict.fromkeys(shown, classes[1]))

    with running(*words, "--random") as address:
        for tab in tabs:
            tab.goto(address)
        tabs[1].set_viewport_size({"width": 1600, "height": 1000})
        tabs[1].locator("nav [value=grid]").click()
        work_until(100)
        expect(page.locator("#count")).to_have_text(f"{len(given)} of 200 labelled")
        waiting = look(page)
    page.keyboard.press("3")
    expect(page.locator("#problem")).to_contain_text(f"{waiting} was not saved")
    for tab in tabs:
        expect(tab.locator("#offline")).to_be_visible()
    assert saved(file) == given
    with running(*words, "--random"):
        for tab in tabs:
            expect(tab.locator("#offline")).to_be_hidden()
        work_until(200)
        expect(page.locator("#next")).to_contain_text("anyshift calibrate")
    assert saved(file) == given and len(given) == 200


def test_a_second_tab_follows_the_first_and_never_overwrites_it(page, start, file):
    start()
    (second := page.context.browser.new_page()).goto(page.url)
    look(second)
    given = dict(zip(press(page, *"12312"), ["c0", "c1", "c2", "c0", "c1"], strict=True))
    expect(second.locator("#count")).to_have_text("5 of 20 labelled")
    given[press(second, "3", "s", "2", "u")[0]] = "c2"
    expect(page.locator("#count")).to_have_text("6 of 20 labelled")
    assert saved(file) == given

    second.route("**/state", lambda route: route.fulfill(json={}))  # it now falls behind
    page.reload()
    assert look(page) == look(second)
    given[press(page, "1")[0]] = "c0"
    press(second, "s")
    expect(second.locator("#problem")).to_contain_text("answered elsewhere")
    assert saved(file) == given


def test_another_site_can_use_nothing_and_names_are_only_text(page, start, file, tmp_path):
    start()
    name = name_class(page, "<b>x")
    expect(page.locator("#classes bdi").last).to_have_text("<b>x")
    assert page.locator("b").count() == 0
    look(page)
    image = page.locator("#stage img").get_attribute("src").partition("?")[0]
    assert from_another_site(page, page.url.rstrip("/"), image, tmp_path) == ["rejected"] * 2
    assert saved(file) == {name: "<b>x"}


def test_zooming_shows_a_large_photographs_own_pixels(page, start, tmp_path):
    start(field=(field := write_photo(tmp_path / "field", (4000, 3000))))
    look(page)
    with page.expect_response("**/*size=full") as sent:
        page.keyboard.press("z")
    expect(page.locator("#stage img")).to_have_js_property("naturalWidth", 4000)
    assert page.locator("#stage img").bounding_box()["width"] == pytest.approx(4000, abs=1)
    picture = Image.open(io.BytesIO(page.request.get(sent.value.url).body()))
    assert picture.convert("L").tobytes() == Image.open(field / "photo.png").tobytes()


def test_a_source_example_opens_large_beside_the_picture(page, start, stripes_run, file):
    page.set_viewport_size({"width": 1280, "height": 800})
    start(anyshift.load(stripes_run))
    name = look(page, ms=410)
    expect(page.locator("#classes img")).to_have_count(9)
    page.locator("#classes img").nth(4).click()
    expect(page.locator("#caption")).to_contain_text("example 2 of 3")
    expect(page.locator("#example img")).to_be_visible()
    picture, example = (page.locator(f"{x} img").bounding_box() for x in ("#stage", "#example"))
    assert example["width"] > 300 and picture["x"] + picture["width"] < example["x"]
    page.keyboard.press("Escape")
    expect(page.locator("#compare")).to_be_hidden()
    assert (look(page), saved(file)) == (name, {})


def test_enter_at_the_end_brings_more_and_a_second_run_starts_there(page, start, file):
    start(count=2)
    press(page, "1")
    click(page, "#undo")
    press(page, "1", "2")
    expect(page.locator("#extend")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#count")).to_have_text("2 of 7 labelled")
    press(page, *"11111")
    start(count=7)
    expect(page.locator("#verdict")).to_have_text("7 pictures are labelled")
    assert len(saved(file)) == 7


def test_no_picture_is_labelled_unseen(page, start, file):
    start()
    first, button = look(page, ms=410), page.locator(".choice").first
    with page.expect_response("**/answer"):  # twice at once, with time for a picture between
        button.evaluate("""async (x) => {
            const tap = () => x.dispatchEvent(new MouseEvent("click", { detail: 1 }));
            tap();
            while (stage.ariaBusy === "true") await new Promise((go) => setTimeout(go));
            tap();
        }""")
    second = look(page, ms=410)
    click(page, ".choice[value=c1]")
    for key in ("Space", "Enter"):
        third = look(page)
        page.keyboard.press(key)
    page.locator(".choice[value=c2]").focus()
    for key in ("Enter", "Enter", "Enter"):  # which repeats, since it is never let go
        look(page)
        page.keyboard.down(key)
    expect(page.locator("#status")).to_have_text("Saved as c2")
    assert saved(file) == {first: "c0", second: "c1", third: "c2"}

    page.route("**/picture/*", lambda route: route.abort())
    page.reload()
    expect(page.locator("#broken")).to_be_visible()
    page.wait_for_timeout(130)
    page.keyboard.press("1")
    page.unroute("**/picture/*")
    page.locator("#retry").click()
    look(page)
    expect(page.locator("#count")).to_have_text("3 of 20 labelled")


def test_classes_keep_their_keys_after_a_reload_and_a_restart(page, start):
    start()
    press(page, "s")
    for name in ("zebra", "ant"):
        name_class(page, name)
    page.get_by_text("Past answers").click()
    page.keyboard.press("s")
    page.locator("#answered button").click()
    name_class(page, "moth")  # the newest class, in the file's first row
    expect(page.locator(".choice[value=moth] kbd")).to_be_visible()
    expected = {"c0": "1", "c1": "2", "c2": "3", "zebra": "4", "ant": "5", "moth": "6"}
    for again in (page.reload, start):
        again()
        look(page)
        assert keys(page) == expected


def test_forty_classes_are_in_view_and_found_by_typing(page, start, file):
    page.set_viewport_size({"width": 1440, "height": 1000})
    start((*map(str, range(38)), "automaton", "tomato"))
    expect(page.locator(".choice").last).to_be_in_viewport(ratio=1)
    look(page)
    page.keyboard.type("ntoma")
    expect(page.locator("#classes bdi")).to_have_text(["tomato", "automaton", "New class “toma”"])
    given = {press(page, "Enter")[0]: "tomato"}
    for start_key, end_key, name in (("1", "2", "12"), ("1", "Enter", "1")):
        look(page)
        page.keyboard.press(start_key)
        given[press(page, end_key)[0]] = name
    given[press(page, "7")[0]] = "7"
    look(page)
    page.keyboard.type("ntoma")
    page.keyboard.press("ArrowUp")
    given[press(page, "Enter")[0]] = "toma"
    assert saved(file) == given


def test_a_failed_save_stays_in_view_and_a_failed_state_is_asked_for_again(page, start, file):
    page.route("**/state", lambda route: route.fulfill(status=500), times=1)
    page.route("**/answer", lambda route: route.fulfill(status=500), times=1)
    start()
    (lost,) = press(page, "1")
    expect(page.locator("#offline")).to_be_hidden()
    assert lost in press(page, "2", "2")  # it is asked for again
    expect(page.locator("#count")).to_have_text("2 of 20 labelled")
    expect(page.locator("#problem")).to_contain_text(f"{lost} was not saved")
    page.locator("#dismiss").click()
    expect(page.locator("#problem")).to_be_hidden()


def test_a_phone_held_sideways_shows_a_usable_picture_and_a_pinch_zooms(page, start):
    start()
    look(page)
    for width, height in ((390, 844), (844, 390)):
        page.set_viewport_size({"width": width, "height": height})
        page.wait_for_function("() => document.querySelector('#stage img').height >= 300")
        assert page.evaluate("document.documentElement.scrollWidth") == width
    touch = partial(page.context.new_cdp_session(page).send, "Input.dispatchTouchEvent")
    for kind, gap in (("touchStart", 40), ("touchMove", 70), ("touchMove", 100)):
        points = [{"x": 280 + side * gap, "y": 200, "id": side + 1} for side in (-1, 1)]
        touch({"type": kind, "touchPoints": points})
    touch({"type": "touchEnd", "touchPoints": []})
    expect(page.locator("#scale")).to_have_text("2.5×")


@pytest.mark.usefixtures("small_world")
def test_a_click_or_a_box_is_saved_in_the_originals_pixels(page, start, file, tmp_path):
    source = write_frames(tmp_path / "source", {"ok": 4, "pit": 4}, size=(1500, 1000))
    model = anyshift.train(source, tmp_path / "model", marks=tmp_path / "source.csv")
    field = write_photo(tmp_path / "field", (3000, 2000))

    def mark():
        return [float(read_rows(file)[0][x]) for x in ("left", "top", "right", "bottom")]

    def move_to(x, y):
        box = page.locator("#stage img").bounding_box()
        page.mouse.move(box["x"] + box["width"] * x / 3000, box["y"] + box["height"] * y / 2000)

    start(field=field)
    look(page)
    expect(page.locator("#marker")).to_be_hidden()
    start(model, field)
    look(page)
    move_to(2400, 1500)
    page.mouse.down()
    move_to(600, 300)
    page.mouse.up()
    press(page, "2")
    assert mark() == pytest.approx([600, 300, 2400, 1500], abs=4)

    page.get_by_text("Past answers").click()
    page.locator("#answered button").click()
    expect(page.locator("#stage .mark")).to_be_visible()
    page.keyboard.press("z")
    move_to(1600, 900)
    with page.expect_response("**/answer"):
        page.mouse.down()
        page.mouse.up()
    assert mark() == pytest.approx([1600, 900, 1600, 900], abs=1) and mark()[:2] == mark()[2:]
    assert marks_of(load_images(file, Decoding(size=32)))[0].tolist() == [mark()]
    press(page, "Delete")
    assert (read_rows(file)[0]["left"], saved(file)) == ("", {"photo.png": "pit"})


def test_a_grid_confirms_the_ordinary_ones_and_asks_for_the_odd_ones(page, start, file):
    start(count=40)
    page.get_by_text("Grid").click()
    look(page, "#tiles")
    tiles = page.locator("#tiles img")
    names = tiles.evaluate_all("all => all.map(x => x.alt)")
    assert len(names) >= 12
    expect(tiles.last).to_be_in_viewport(ratio=0.99)
    for key in ("3", "u"):
        with page.expect_response("**/answer"):
            page.keyboard.press(key)
        look(page, "#tiles")
    assert saved(file) == {}
    for odd in (1, 4):
        page.locator("#tiles button").nth(odd).click()
    with page.expect_response("**/answer"):
        page.keyboard.press("1")
    assert press(page, "2", "3") == [names[1], names[4]]
    assert saved(file) == dict.fromkeys(names, "c0") | {names[1]: "c1", names[4]: "c2"}
    look(page, "#tiles")
    assert not set(tiles.evaluate_all("all => all.map(x => x.alt)")) & set(names)


def test_one_past_answer_is_changed_and_a_class_is_renamed_and_merged(page, start, file):
    start()
    first, second, third = press(page, *"112")
    typos = [name_class(page, "scrach") for _ in range(2)]
    page.get_by_text("Past answers").click()
    expect(page.locator("#heading")).to_have_text("c0: 2 pictures")
    page.get_by_alt_text(first, exact=True).click()
    press(page, "3")
    expect(page.locator("#heading")).to_have_text("c0: 1 picture")
    others = {first: "c2", second: "c0", third: "c1"}
    page.keyboard.press("4")
    for name, action in (("scratch", "Rename"), ("Scratch", "Rename"), ("c1", "Merge into c1")):
        page.locator("#rename").click()
        page.locator("#typed").fill(name)
        expect(page.locator("#confirm")).to_have_text(action)
        click(page, "#confirm")
        assert saved(file) == others | dict.fromkeys(typos, name)
        expect(page.locator(".choice")).to_have_count(4 if name == "c1" else 5)
        expect(page.locator(f".choice[value={name}]")).to_be_visible()
    click(page, "#undo")
    assert saved(file) == others | dict.fromkeys(typos, "Scratch")
