"""Every docstring's example runs as it stands, on tiny networks and generated images.

The figures that an example shows come from real images, so only their form is compared.
"""

import ast
import doctest
import importlib
import numbers
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import timm
import uvicorn
from PIL import Image

import anyshift
from anyshift.datasets import BENCHMARKS
from anyshift.demos import comparison
from anyshift.demos.digits import digits
from tests.datasets.miniatures import PACS_CLASSES, PER_CLASS, write_pacs
from tests.planning import set_planner, small_world, tints  # noqa: F401
from tests.sites import fill
from tests.tiny import QUICK, write_folders

SOURCE = Path(anyshift.__file__).parent
IMPORTED = {"anyshift": anyshift, "np": np, "pd": pandas, "timm": timm, "Path": Path}
CLASSES = ["good", "scratch", "dent"]
TINY = QUICK | {"epochs": 1}


def docstrings():
    for path in sorted(SOURCE.rglob("*.py")):
        module = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            documented = isinstance(node, ast.FunctionDef | ast.ClassDef)
            if documented and ">>> " in (text := ast.get_docstring(node) or ""):
                yield pytest.param(
                    module.removesuffix(".__init__"), text, id=f"{path.stem}.{node.name}"
                )


def form(value):
    """Return the value's nesting, with each number and text replaced by its kind."""
    if isinstance(value, tuple):
        return tuple(map(form, value))
    if isinstance(value, list | np.ndarray):
        return [form(item) for item in value if item is not None][:1]
    return "number" if isinstance(value, numbers.Real) else type(value).__name__


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_siglip, tiny_vit):
    """Every file that an example takes for granted."""
    root = tmp_path_factory.mktemp("docstrings")
    labelled = "photos photos-held-out paintings sketches field-test sites/a sites/b"
    for seed, name in enumerate(labelled.split()):
        write_folders(tints(36, seed).replace(classes=CLASSES), root / name)
    (field := root / "field").mkdir()
    for number, pixels in enumerate(tints(150, 9).pixels(slice(None))):
        Image.fromarray(pixels).save(field / f"{number:04d}.jpg")
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(field / "0001.jpg", root / name)
    rows = [(path.name, path.parent.name) for path in sorted(root.glob("photos/*/*"))]
    pandas.DataFrame(rows, columns=["image", "dx"]).to_excel(root / "lesions.xlsx", index=False)
    write_pacs(root / "datasets")
    anyshift.train(root / "photos", root / "l2gp-model", settings=TINY, method="l2gp")
    with pytest.MonkeyPatch.context() as patch:
        set_planner(patch, encoders=(tiny_siglip, tiny_vit))
        model = anyshift.train(root / "photos", root / "model")
    labels, sample = root / "labels.csv", root / "sample.csv"
    anyshift.label(model, field, labels=labels, count=12, page=False)
    fill(labels, lambda path: CLASSES[int(Path(path).stem) % 3])
    model = anyshift.update(model, field, labels=labels, out=root / "updated")
    labels.write_text(labels.read_text().replace(",dent", ",crack"))  # a class that is new
    anyshift.label(model, field, labels=sample, count=90, random=True, page=False)
    fill(sample, lambda path: CLASSES[int(Path(path).stem) % 3])
    return root


@pytest.fixture
def quick(monkeypatch, small_world):  # noqa: F811
    """Shrink whatever an example trains or fetches. It still calls the real function."""

    def train(*arguments, real=anyshift.train, **given):
        return real(*arguments, **given | (TINY if "method" in given else {}))

    def shrunk(real, **extra):
        return lambda *arguments, **given: real(*arguments, **given | extra)

    monkeypatch.setattr(anyshift, "train", train)
    monkeypatch.setattr(anyshift, "study", shrunk(anyshift.study, settings=TINY, methods=["erm"]))
    monkeypatch.setattr(anyshift, "distill", shrunk(anyshift.distill, **TINY))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    for domain in (published := BENCHMARKS["pacs"].datasets[0].published):
        monkeypatch.setitem(published, domain, PER_CLASS * len(PACS_CLASSES))
    monkeypatch.setitem(comparison.SETTINGS, "epochs", 1)
    monkeypatch.setattr(comparison, "digits", lambda seed: [x[:60] for x in digits(seed)])
    monkeypatch.setattr(comparison, "TRAINING_IMAGES", 40)


@pytest.mark.parametrize(("module", "text"), list(docstrings()))
def test_an_example_runs(module, text, files, quick, tmp_path, monkeypatch, tiny_vit):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    for variable in ("HOME", "USERPROFILE"):  # for ~/datasets
        monkeypatch.setenv(variable, str(Path.cwd()))
    for name in ("model", "l2gp-model", "updated"):
        if any(
            f'{start}"{name}"' in text for start in ("out=", 'train("photos", ', "train(data, ")
        ):
            shutil.rmtree(name)  # the example makes it
    text = text.replace('"facebook/dinov2-small"', repr(tiny_vit))
    text = text.replace('"resnet18"', '"test_resnet"').replace("port=8000", "port=0")
    home = importlib.import_module(module)
    names = IMPORTED | {name: getattr(home, name) for name in dir(home) if f"{name}(" in text}
    for example in doctest.DocTestParser().get_examples(text):
        if example.want:
            shown = eval(example.want, {"array": np.array, "float32": np.float32})
            found = eval(example.source, names)
            assert form(found) == form(shown), found
        else:
            exec(example.source, names)
