"""The manual's examples run as they stand, on tiny networks and generated images."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path

import pandas
import pytest
import timm
import typer
import uvicorn

import anyshift
from anyshift.cli import app
from scripts import plates
from tests.frames import write_frames
from tests.planning import set_planner, small_world, tints  # noqa: F401
from tests.sites import fill, truth
from tests.tiny import write_folders

DOCS = Path(__file__).parents[1] / "docs"
GUIDE = DOCS / "line.md"
# These have tests of their own, or need a network, a cluster or the papers' data.
ELSEWHERE = {"defects.md", "extending.md", "deployment.md", "sharing.md"}
ONLY_PARSED = re.compile(r"^(study|fetch|demo) |hf://|--recipe|--mlflow|--corrupt all|report comp")
TINY = ["--backbone", "test_resnet", "--size", "32", "--epochs", "1", "--set", "weights=none"]
CLASSES = {"c0": "good", "c1": "scratch", "c2": "dent"}


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh|console")).replace("\\\n", " ").splitlines()
    found = (re.match(r"(?:\$ |[A-Z_]+=\S+ )?anyshift (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def pages(having):
    found = [page for page in sorted(DOCS.glob("*.md")) if having(page)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def named(images):
    return images.replace(classes=[CLASSES[name] for name in images.classes])


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_siglip, tiny_vit):
    """Every folder and model that a page takes for granted."""
    root = tmp_path_factory.mktemp("manual")
    labelled = ("photos", "photos-held-out", "field-test", "paintings", "sketches", "DATA")
    for seed, name in enumerate(labelled):
        write_folders(named(tints(36, seed)), root / name)
    for seed, name in enumerate(("field", "plant-b", "camera-a", "camera-b", "review", "IMAGES")):
        (root / name).mkdir()
        images = named(tints(210 if name == "field" else 36, 10 + seed))
        for file in write_folders(images, root / "unsorted").glob("*/*"):
            file.rename(root / name / f"{file.parent.name}-{file.name}")
    for seed, name in enumerate(("scrap", "scrap-2")):
        write_folders(named(tints(180, 20 + seed)).subset(range(1, 180, 3)), root / name)
    with contextlib.chdir(root):  # so that the marks name the frames from there
        write_frames(Path("frames"), {"good": 10, "pit": 10})
    write_frames(root / "good-parts", {"good": 8}, seed=1)
    for file in write_frames(root / "line", {"good": 20, "pit": 4}, seed=2).glob("*/*"):
        file.rename(root / "line" / f"{file.parent.name}-{file.name}")
    with pytest.MonkeyPatch.context() as patch:
        set_planner(patch, encoders=(tiny_siglip, tiny_vit))
        anyshift.train(root / "photos", root / "model")
    shutil.copytree(root / "model", root / "RUN")
    return root


@pytest.fixture
def folder(files, tmp_path, monkeypatch, small_world):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    monkeypatch.setattr("anyshift.auto.budget.seconds_each", lambda *_: 0.001)


def follow(page, command, answer):
    """Run a page's commands, and fill in each label file with `answer`."""
    for words in commands(page):
        if ONLY_PARSED.search(" ".join(words)):
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
            continue
        extra = {"label": ["--no-page"], "serve": ["--port", "0", "--host", "127.0.0.1"]}
        extra |= {"distill": TINY, "train": TINY * ("--method" in words)}
        again = "--out" in words and Path(words[words.index("--out") + 1]).exists()
        code, _, said = command(*words, *extra.get(words[0], []), *["--overwrite"] * again)
        assert code == 0, (words, said)
        if words[0] == "label":  # the page has its own tests
            answer(Path(words[words.index("--labels") + 1]))


@pages(lambda page: page != GUIDE and commands(page))
def test_a_pages_commands_run_in_order(page, folder, command):
    follow(page, command, fill)


def test_the_guide_ends_with_a_student_that_has_a_guarantee_at_each_plant(
    folder, command, monkeypatch
):
    fewer = {
        name: (plant, good // 3, scratched // 2, is_sorted)
        for name, (plant, good, scratched, is_sorted) in plates.FOLDERS.items()
    }
    monkeypatch.setattr(plates, "FOLDERS", fewer)
    monkeypatch.setattr(plates, "SIDE", 56)
    plates.write_images(Path("plates"))
    monkeypatch.chdir("plates")
    follow(GUIDE, command, plates.write_labels)
    model = anyshift.load("proven")
    assert "distilled" in model.info
    for site in ("plant-a", "plant-b"):
        assert model.sites[site].classes == ("good", "scratch") and model.sites[site].rule


@pages(lambda page: page.name not in ELSEWHERE and blocks(page, "python"))
def test_a_pages_python_runs(page, folder, tiny_vit):
    shutil.rmtree("model")
    paths = sorted(map(str, Path("field").iterdir()))[::5]
    photos = sorted(Path("photos").glob("*/*"))
    sheet = pandas.DataFrame(
        {"image": [x.name for x in photos], "dx": [x.parent.name for x in photos]}
    )
    sheet.to_excel("lesions.xlsx", index=False)
    names = {"anyshift": anyshift, "paths": paths, "labels": list(map(truth, paths))}
    names["frame"] = pandas.DataFrame({"path": paths})
    names["network"] = timm.create_model("test_resnet", num_classes=2)
    for example in blocks(page, "python"):
        example = example.replace('"facebook/dinov2-small"', repr(tiny_vit))
        exec(example.replace('["cat", "dog"]', '["good", "scratch"]'), names)
    assert anyshift.load("model").predict(paths[0])[0].label in CLASSES.values()
