import numpy as np
import torch

import anyshift
from anyshift.data import ImageSet
from anyshift.heads import fitting


def test_the_penalty_is_chosen_with_related_images_in_one_fold(tiny_vit, tmp_path, monkeypatch):
    # Five classes are one group each, and the other five are copies of one picture each.
    labels = np.repeat(np.arange(10), 4)
    rows = np.where(labels < 5, np.arange(40), 4 * labels)
    pixels = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)[rows]
    images = ImageSet.from_arrays(pixels, labels, [f"c{label}" for label in range(10)])
    groups = np.where(labels < 5, labels.astype(str), "")
    seen, out_of_fold = [], fitting.out_of_fold

    def spy(features, labels, classes, solve, folds):
        seen.append(torch.stack([labels, folds], 1))
        return out_of_fold(features, labels, classes, solve, folds)

    monkeypatch.setattr(fitting, "out_of_fold", spy)
    settings = {"method": "probe", "backbone": tiny_vit, "validation": 0}
    anyshift.train(images.replace(columns={"group": groups}), tmp_path, settings=settings)
    assert len(seen) == len(fitting.PENALTIES)
    for pairs in seen:
        assert len(pairs) == 40 and len(pairs.unique(dim=0)) == 10
        assert len(pairs[:, 1].unique()) == fitting.FOLDS
