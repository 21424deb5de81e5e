# ruff: noqa: F811
"""A report in a real browser."""

import base64
import re

import numpy as np
from playwright.sync_api import expect

from anyshift.report.charts import coverage_chart
from tests.browser import page  # noqa: F401

# Each word of a table's names or of a caption that is drawn on more than one line.
BROKEN_WORDS = """() => [...document.querySelectorAll("th, td, bdi, h1, h2, h3")].flatMap((cell) =>
  [...cell.childNodes].filter((node) => node.data).flatMap((node) =>
    [...node.data.matchAll(/[a-z]+/gi)].filter((word) => {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      return range.getClientRects().length > 1;
    }).map(String)))"""


def test_on_a_phone_the_figures_are_on_the_screen_and_names_stay_whole(page, iai):
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(iai.file.as_uri())
    expect(page.locator(".verdict .command")).to_be_in_viewport(ratio=1)
    cells = page.locator("table:not(.matrix) td:visible")
    edges = cells.evaluate_all("cells => cells.map(x => x.getBoundingClientRect().right)")
    assert len(edges) > 50 and max(edges) <= 390
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(BROKEN_WORDS) == []


def test_names_are_text_and_a_count_in_the_matrix_leads_to_its_pictures(page, iai):
    page.goto(iai.file.as_uri())
    assert page.locator("script, img:not([src^='data:'])").count() == 0
    for name in "accuracy", "confusion":
        assert set(iai.names) <= set(page.locator(f"#{name} th").all_text_contents())
    link = page.locator(".matrix a").last
    cell, pictures = link.locator(".."), page.locator(f"{link.get_attribute('href')} figure")
    link.click()
    expect(pictures.first).to_be_in_viewport()
    expect(pictures).to_have_count(int(link.inner_text()))
    answer, label = pictures.first.locator("bdi").all_text_contents()
    assert cell.get_attribute("title").startswith(f"{label} → {answer}")


def test_the_page_follows_a_dark_theme(page, iai):
    page.emulate_media(color_scheme="dark")
    page.goto(iai.file.as_uri())
    expect(page.locator("#accuracy")).to_have_css("background-color", "rgb(26, 33, 48)")


def test_an_axis_prints_its_ticks_as_they_are():
    chart = coverage_chart("", np.linspace(1, 0, 100), np.arange(100) < 87)
    svg = base64.b64decode(chart.url.partition(",")[2]).decode()
    assert {"2.5%", "5%", "7.5%"} < set(re.findall(r">([\d.]+%)<", svg))
