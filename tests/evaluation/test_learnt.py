"""Images that a model learnt from do not flatter its score."""

import shutil

import numpy as np

import anyshift
from anyshift.data import concatenate, load_images
from anyshift.testing import stripes
from anyshift.training.source import TrainingData, training_split
from tests.tiny import QUICK, write_folders


def test_evaluate_and_compare_set_learnt_images_apart(stripes_run, stripes_folder):
    model = anyshift.load(stripes_run)
    learnt = training_split(model).training
    new = load_images(stripes(12, seed=5), model.decoding)
    new = new.replace(labels=np.roll(new.labels, 1))  # so that the two kinds score differently
    mixed, alone = anyshift.evaluate(model, concatenate([learnt, new]), new).targets
    assert (mixed.left_out, mixed.learnt, alone.left_out) == (len(learnt), 0, 0)
    assert (mixed.images, mixed.accuracy, mixed.by_class) == (12, alone.accuracy, alone.by_class)
    (fogged,) = anyshift.evaluate(model, concatenate([learnt, new]), corrupt="fog:1").targets
    assert (fogged.images, fogged.left_out) == (12, len(learnt))
    paired = anyshift.compare(model, model, data=[learnt, new]).overall
    assert (paired.images, paired.accuracy[0]) == (12, alone.accuracy)


def test_a_copy_of_a_training_image_is_not_validated_on(stripes_folder, tmp_path):
    shutil.copytree(stripes_folder, tmp_path / "data/train")
    write_folders(stripes(6, seed=5), tmp_path / "data/val")
    shutil.copy(next(stripes_folder.glob("grid/*")), tmp_path / "data/val/grid/copy.png")
    model = anyshift.train(tmp_path / "data", tmp_path / "run", settings=QUICK, epochs=1)
    assert model.info["data"]["validation_images"] == len(training_split(model).validation) == 6
    decoded = load_images(tmp_path / "data", model.decoding)
    source = TrainingData(decoded, model.decoding)
    assert len(source.split(model.decoding.size, model.info["settings"]).validation) == 6


def test_the_training_data_is_scored_whole_and_called_so(command, stripes_run, stripes_folder):
    (whole,) = anyshift.evaluate(stripes_run, stripes_folder).targets
    assert (whole.images, whole.learnt, whole.left_out) == (48, 42, 0)
    assert "is the model's training data" in command("evaluate", stripes_run, stripes_folder)[1]
