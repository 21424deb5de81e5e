# ruff: noqa: F811
"""The command itself: its pages in a real browser, and its streams after it is killed."""

import httpx
from PIL import Image
from playwright.sync_api import expect

from tests.browser import page, running  # noqa: F401
from tests.serving.models import noise, png


def test_the_pages_need_no_other_site_and_show_tiffs_and_abstentions(page, stripes_run, tmp_path):
    Image.fromarray(noise(1)[0]).save(tiff := tmp_path / "scan.tif")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with running("serve", stripes_run, "--port", 0, "--min-confidence", 1) as address:
        page.goto(address)
        page.set_input_files("#files", tiff)
        expect(page.locator(".abstained")).to_be_visible()
        expect(page.locator("article img")).to_have_js_property("naturalWidth", 32)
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
