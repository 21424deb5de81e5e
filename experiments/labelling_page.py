"""Times the labelling page, and draws its picture for the manual. It needs Chromium, and no data.

`python experiments/labelling_page.py time` measures how long the next picture takes to be painted
after a key is pressed. `python experiments/labelling_page.py draw` writes the manual's picture.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from defect_images import surface, write_set
from playwright.sync_api import Page, sync_playwright

import anyshift
from anyshift.core.files import write_json
from anyshift.studies.provenance import provenance

HERE = Path(__file__).parent
CLASSES = ["good", "pit", "scratch"]  # in the order of their keys
SIZES = [(1024, 768), (4000, 3000)]
ANSWERS, LOOKING_MS = 40, 700  # the first 20 pictures are listed at the start, and then five a time

# Press a key, and return the ms until the frame that shows the next picture.
NEXT_PICTURE = """async (key) => {
    const start = performance.now();
    document.dispatchEvent(new KeyboardEvent("keydown", { key }));
    do await new Promise(requestAnimationFrame);
    while (!document.querySelector("#single:not([hidden]) [aria-busy=false]"));
    await new Promise((done) => setTimeout(done));
    return performance.now() - start;
}"""


@contextmanager
def labelling(run: Path, field: Path, count: int) -> Iterator[Page]:
    words = ["label", run, field, "--labels", field.with_suffix(".csv"), "--count", str(count)]
    command = [sys.executable, "-m", "anyshift", *words, "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr or () if "Label on" in line).split()[-1]
            with sync_playwright() as tool:
                browser = tool.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1120, "height": 660})
                page.goto(url)
                page.wait_for_selector("#stage[aria-busy=false]")
                yield page
        finally:
            server.terminate()


def measure(run: Path, folder: Path) -> None:
    results, rng = {}, np.random.default_rng(0)
    for width, height in SIZES:
        (field := folder / f"field-{width}").mkdir()
        for number in range(ANSWERS + 5):
            surface((width, height), rng).convert("RGB").save(field / f"{number}.jpg", quality=90)
        with labelling(run, field, ANSWERS + 1) as page:
            times = []
            for number in range(ANSWERS):
                page.wait_for_timeout(LOOKING_MS)
                times.append(page.evaluate(NEXT_PICTURE, str(number % 3 + 1)))
        figures = np.percentile(times, [50, 95, 100]).round().tolist()
        results[f"{width} {height}"] = dict(zip(("median", "p95", "most"), figures, strict=True))
    write_json(
        HERE / "results/labelling-page.json", {"ms": results, "provenance": provenance("cpu")}
    )
    print(results)


def draw(run: Path, folder: Path) -> None:
    """Give the generated labels, until a scratch comes after the first twelve, and mark that."""
    with (folder / "boxes.csv").open() as file:
        boxes = {path: box for path, *box in csv.reader(file)}
    (field := folder / "line").mkdir()
    originals = {f"part-{n:04}.jpg": x for n, x in enumerate(sorted(folder.glob("field/*/*")), 417)}
    for name, original in originals.items():
        shutil.copy(original, field / name)
    with labelling(run, field, 50) as page:
        for number in range(len(originals)):
            page.wait_for_timeout(LOOKING_MS)
            original = originals[page.locator("#name").inner_text()]
            if number >= 12 and original.parent.name == "scratch":
                break
            page.evaluate(NEXT_PICTURE, str(CLASSES.index(original.parent.name) + 1))
        box = np.array(boxes[original.relative_to(folder).as_posix()], float).reshape(2, 2)
        picture = page.locator("#stage img")
        place, scale = picture.bounding_box(), picture.evaluate("x => x.width / x.naturalWidth")
        assert place, "the picture is shown"
        start, end = ((box + np.array([[-6], [6]])) * scale + [place["x"], place["y"]]).tolist()
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*end)
        page.mouse.up()
        page.screenshot(path=HERE.parent / "docs/images/labelling.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["time", "draw"])
    job = parser.parse_args().job
    with tempfile.TemporaryDirectory() as name:
        os.environ["ANYSHIFT_CACHE"], folder = name, Path(name)
        write_set(folder, (320, 240), {"source": 6, "field": 17}, CLASSES[1:])
        marks = {"marks": folder / "boxes.csv"} if job == "draw" else {}
        anyshift.train(folder / "source", folder / "model", device="cpu", **marks)
        (draw if job == "draw" else measure)(folder / "model", folder)


if __name__ == "__main__":
    main()
