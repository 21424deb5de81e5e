"""The images of a set that get a heat map."""

from typing import NamedTuple

import numpy as np

from anyshift.model.maps import draw_map, evidence_grids
from anyshift.model.predictor import Predictor
from anyshift.report.answered import Answered
from anyshift.report.mistakes import in_turns
from anyshift.report.pictures import LARGE, Card, card, picture_url

SHOWN = 8  # of the mistakes, and of the other answers


class HeatMaps(NamedTuple):
    name: str
    mistakes: list[Card]  # the most confident
    answers: list[Card]  # the most confident others, with the classes taking turns


def heat_maps(predictor: Predictor, found: Answered) -> HeatMaps:
    """Draw the maps of a set that `predictor` has just answered, so that its adapter fits it."""
    images, others = found.images, ~found.labelled | (found.answers == found.truth)
    by_class = (found.surest_first(others & (found.answers == x)) for x in np.unique(found.answers))
    mistakes = found.mistakes[:SHOWN].tolist()
    rows = np.array(mistakes + in_turns(x.tolist() for x in by_class)[:SHOWN], np.int64)
    grids = evidence_grids(predictor, images, rows, found.answers[rows])
    shown = [
        card(found, row)._replace(
            picture=picture_url(picture, LARGE),
            heat_map=picture_url(draw_map(picture, grid, images.decoding.region), LARGE),
        )
        for row, picture, grid in zip(rows, images.originals(rows), grids, strict=True)
    ]
    return HeatMaps(images.name, shown[: len(mistakes)], shown[len(mistakes) :])
