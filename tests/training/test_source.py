import numpy as np

import anyshift
from anyshift.data import Decoding, loading, sources
from anyshift.model.rows import image_ids
from anyshift.testing import stripes
from anyshift.training import source as module
from anyshift.training.source import TrainingData, training_split
from tests.planning import set_planner, small_world  # noqa: F401
from tests.tiny import QUICK, write_folders

SETTINGS = {"seed": 1, "validation": 0.25, "limit": 12, "validation_limit": 6}


def test_a_split_size_gives_every_size_the_same_images(stripes_folder):
    def paths(split_size):
        source = TrainingData(stripes_folder, Decoding(size=32), split_size=split_size)
        return [[part.paths for part in source.split(size, SETTINGS)] for size in (20, 32, 48)]

    shared, apart = paths(32), paths(None)
    assert shared[0] == shared[1] == shared[2] == apart[1] != apart[0]
    assert [len(part) for part in shared[0]] == [12, 6]


def test_a_source_that_was_read_with_options_is_found_again(stripes_folder, tmp_path):
    rows = [
        f"{path.relative_to(stripes_folder)},x,{path.parent.name}"
        for path in stripes_folder.glob("*/*")
    ]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,dx", *rows]))
    data = anyshift.Manifest(tmp_path / "list.csv", label_column="dx", images=stripes_folder)
    anyshift.train(data, tmp_path / "run", settings=QUICK)
    assert len(training_split(anyshift.load(tmp_path / "run")).validation) == 6


def test_the_planner_lists_and_splits_once_and_decodes_once(
    small_world,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    calls = []
    for owner, name in ((sources, "scan"), (module, "split_validation"), (loading, "materialize")):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, n=name, f=real, **k: calls.append(n) or f(*a, **k)
        )
    data = write_folders(stripes(90), tmp_path / "data")
    model = anyshift.train(data, tmp_path / "run", method="auto", validation=0.1)
    assert calls == ["scan", "materialize", "split_validation"]
    (training, held_out), rows = training_split(model), model.active_site.source
    assert len(held_out) == model.info["validation"]["images"] == 9
    found = model.embed(training)[image_ids(training).argsort()]
    assert np.allclose(found, rows.features[rows.ids.argsort()], atol=1e-5)
