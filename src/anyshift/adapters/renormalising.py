"""What `auto` does to a network with batch norm."""

import math

import torch
from torch import Tensor, nn

from anyshift.adapters.base import Batches
from anyshift.adapters.memory import Latest, sample
from anyshift.adapters.tracking import Depth, FieldStatistics
from anyshift.adapters.verdict import judge
from anyshift.models.classifier import Classifier

CHUNK = 32  # the fewest images that are examined together
WINDOW = 128  # the examined images of a stream that a verdict rests on
SURVEYED = 512  # images of a folder

ACTIONS = {
    Depth.NONE: "Left the model as it is",
    Depth.EARLY: "Renormalised the early layers",
    Depth.ALL: "Renormalised all layers",
}


class Renormalising(nn.Module):
    """Examines chunks of images at every depth, and answers at the depth that `judge` allows.

    That takes three passes, so once the window is full only every other chunk is examined.
    """

    rest: Tensor  # images to answer before the next chunk starts
    surveyed: Tensor

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.statistics = FieldStatistics(classifier)
        self.waiting = Latest(CHUNK, classifier.head.weight)
        self.logits = Latest(WINDOW, classifier.head.weight)
        self.register_buffer("rest", torch.tensor(0))
        self.register_buffer("surveyed", torch.tensor(False))

    def forward(self, classifier: Classifier, x: Tensor) -> Tensor:
        if self.surveyed:
            return classifier(x)
        if self.rest > 0:
            self.rest -= len(x)
            return classifier(x)
        if len(self.waiting.rows) + len(x) < CHUNK:
            self.waiting.add(x)
            return classifier(x)
        chunk = _channels_last(torch.cat([self.waiting.rows, x]))
        self.waiting.replace(x[:0])
        logits = self.statistics.compare(classifier, chunk, WINDOW - CHUNK)
        self.logits.add(logits)
        if len(self.logits.rows) == WINDOW:
            self.rest.fill_(len(chunk))
        return logits[-len(x) :, self._decide(classifier)]

    def survey(self, classifier: Classifier, batches: Batches) -> None:
        images = sample(batches(), SURVEYED)
        self.surveyed.fill_(True)
        if len(images) >= CHUNK:
            chunks = map(_channels_last, images.tensor_split(math.ceil(len(images) / (2 * CHUNK))))
            logits = [self.statistics.compare(classifier, x, SURVEYED) for x in chunks]
            self.logits.replace(torch.cat(logits))
            self._decide(classifier)

    def decision(self) -> str:
        if not len(self.logits.rows):
            return f"{ACTIONS[Depth.NONE]}: fewer than {CHUNK} images are too few to judge."
        depth, reason = judge(self.logits.rows, ordered=not self.surveyed)
        return f"{ACTIONS[depth]}, judging by {len(self.logits.rows)} images: {reason}."

    def _decide(self, classifier: Classifier) -> Depth:
        depth = judge(self.logits.rows, ordered=not self.surveyed).depth
        self.statistics.use(classifier, depth)
        return depth


def _channels_last(x: Tensor) -> Tensor:
    """As `Classifier.prepare` lays images out, which joining and saving them undoes."""
    return x.contiguous(memory_format=torch.channels_last)
