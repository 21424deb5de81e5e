import csv
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import anyshift
from anyshift.report import write_report
from tests.report.pages import read
from tests.tiny import QUICK

NAMES = ("<script>", '$x$ "><img src=x>', "猫 rolled_in_scale_with_contamination")


def write_manifest(folder, names, count, seed):
    folder.mkdir()
    rng = np.random.default_rng(seed)
    rows = [("path", "label", "domain", "group")]
    for i in range(count):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(folder / f"{i}.png")
        rows.append((f"{i}.png", names[i % len(names)], f"<b>{i % 2}", f"g{5 * seed + i % 5}"))
    manifest = folder / f"{folder.name}.csv"
    with manifest.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return manifest


@pytest.fixture(scope="session")
def iai(tmp_path_factory):
    """A finished run with awkward class names, a target, and their report under ttbn."""
    root = tmp_path_factory.mktemp("report")
    source = write_manifest(root / "studio", NAMES, 30, seed=0)
    target = write_manifest(root / "field", (*NAMES, "<i>new"), 24, seed=1)
    model = anyshift.train(source, root / "run", method="iai", **QUICK)
    file = write_report(root / "run", root / "run.html", target, adapt="ttbn", batch_size=8)
    return SimpleNamespace(
        names=NAMES, run=root / "run", model=model, target=target, file=file, page=read(file)
    )


@pytest.fixture(scope="module", autouse=True)
def _small_cache():
    """These modules share one cache, since it holds the restyled examples of their shared run."""
