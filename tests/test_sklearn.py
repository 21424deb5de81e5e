import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError, SkipTestWarning
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import anyshift
from tests.planning import tints
from tests.tiny import write_folders


@pytest.fixture
def classifier(tiny_siglip):
    return anyshift.sklearn.Classifier(method="probe", backbone=tiny_siglip, adapt="none")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    paths = sorted(write_folders(tints(36), tmp_path_factory.mktemp("tints")).glob("*/*"))
    labels = [{"c0": 10, "c1": -1, "c2": 2}[path.parent.name] for path in paths]
    return pd.DataFrame({"path": list(map(str, paths)), "y": labels}).sample(frac=1, random_state=0)


def test_parameters_survive_cloning_and_can_be_added(classifier):
    twin = clone(classifier.set_params(seed=3, device="cpu"))
    assert twin.get_params() == classifier.get_params() and is_classifier(twin)
    assert {"seed": 3, "device": "cpu", "method": "probe"}.items() <= twin.get_params().items()
    assert "seed=3" in repr(twin)
    with pytest.raises(NotFittedError):
        twin.predict(["a.png"])


def test_scikit_learns_checks_know_that_it_takes_no_table_of_numbers(classifier):
    with pytest.warns(SkipTestWarning, match="requires input"):
        check_estimator(classifier)


def test_labels_keep_their_type_and_probabilities_their_order(classifier, table):
    fitted = pickle.loads(pickle.dumps(classifier.fit(table.path, table.y)))
    assert fitted.classes_.tolist() == [-1, 2, 10]
    images = [Image.open(path) for path in table.path]
    for X in (table.path, table[["path"]], table[["path"]].to_numpy(), images):
        assert fitted.predict(X).tolist() == table.y.tolist()
    assert fitted.predict(images[:2]).tolist() == table.y[:2].tolist()
    assert fitted.predict_proba(images).sum(1) == pytest.approx(1, abs=1e-5)
    with pytest.raises(anyshift.UserError, match="cannot be read"):
        fitted.predict([table.path[0], "missing.png"])


def test_it_works_in_cross_validation_a_pipeline_and_a_search(classifier, table):
    assert cross_val_score(classifier, table.path, table.y, cv=2).tolist() == [1, 1]
    opened = FunctionTransformer(lambda paths: np.stack([Image.open(path) for path in paths]))
    grid = {"classifier__probe.penalty": [0.01]}
    search = GridSearchCV(make_pipeline(opened, classifier), grid, cv=2, scoring="neg_log_loss")
    model = search.fit(list(table.path), table.y).best_estimator_[-1].model_
    assert model.info["settings"]["probe"]["penalty"] == 0.01
    assert search.best_score_ > -0.5
