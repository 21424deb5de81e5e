# ruff: noqa: F811
"""The labelling page, in a real browser."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

from playwright.sync_api import expect

from tests.browser import page, running  # noqa: F401
from tests.sites import read_rows, site  # noqa: F401


def labelling(run, field, file):
    return running("label", run, field, "--labels", file, "--count", 22)


def press(page, key, then):
    expect(page.locator("#picture")).to_be_visible()
    with page.expect_response("**/answer"):
        page.keyboard.press(key)
    expect(page.locator("#count")).to_have_text(f"{then} of 22 labelled")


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


def test_labelling_by_keyboard_survives_a_kill(page, stripes_run, site, tmp_path):
    file = tmp_path / "labels.csv"
    with labelling(stripes_run, site, file) as address:
        page.goto(address)
        expect(page.locator("#classes img")).to_have_count(9)
        press(page, "1", then=1)
        second = page.locator("#name").inner_text()
        press(page, "2", then=2)
        press(page, "u", then=1)
        expect(page.locator("#name")).to_have_text(second)
        press(page, "3", then=2)
        press(page, "s", then=2)
        expect(page.locator("#picture")).to_be_visible()
        page.keyboard.press("n")
        page.keyboard.type("<b>x")
        press(page, "Enter", then=3)
        expect(page.locator("#classes bdi").last).to_have_text("<b>x")
        page.keyboard.press("z")
        expect(page.locator("#scale")).to_have_text("3.0×")
        press(page, "4", then=4)
        assert page.locator("b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 820
        waiting = page.locator("#name").inner_text()
    page.keyboard.press("1")
    expect(page.locator("#problem")).to_contain_text("was not saved")
    expect(page.locator("#name")).to_have_text(waiting)
    saved = ["across", "grid", "", "<b>x", "<b>x"]
    assert [row["label"] for row in read_rows(file)] == saved + [""] * 15

    with labelling(stripes_run, site, file) as address:
        page.goto(address)
        expect(page.locator("#name")).to_have_text(waiting)
        image = page.locator("#picture").get_attribute("src")
        assert from_another_site(page, address, image, tmp_path) == ["rejected"] * 2
        page.goto(address)
        for count in range(5, 23):
            press(page, "4", then=count)
        expect(page.locator("#next")).to_contain_text("anyshift update")
    assert [row["label"] for row in read_rows(file)] == saved + ["<b>x"] * 18


def test_a_class_that_is_named_like_a_key_has_that_key(page, stripes_run, site, tmp_path):
    with labelling(stripes_run, site, file := tmp_path / "labels.csv") as address:
        page.goto(address)
        expect(page.locator("#picture")).to_be_visible()
        page.keyboard.press("n")
        page.keyboard.type("1")
        press(page, "Enter", then=1)
        press(page, "1", then=2)
        expect(page.locator("#classes kbd")).to_have_text(["2", "3", "4", "1"])
    assert [row["label"] for row in read_rows(file)[:2]] == ["1", "1"]
