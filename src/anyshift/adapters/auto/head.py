"""Without batch norm, `auto` corrects the head, and needs nothing but embeddings."""

import torch
from torch import Tensor

from anyshift.adapters.auto import tilt
from anyshift.adapters.auto.advice import Findings
from anyshift.adapters.auto.tilt import MIN_IMAGES, Source, corrected_head, measure_tilt, scores_of
from anyshift.adapters.base import Batches
from anyshift.adapters.common.memory import RecentRows, reservoir_sample
from anyshift.encoders.architectures.base import Classifier

STREAM_WINDOW, SURVEY_SIZE = 256, 2048  # how many embeddings are kept of a stream, and of a folder
LEAST_TRUST = 0.02  # below this the head stays exactly as it is


class HeadCorrection(torch.nn.Module):
    """Corrects the trained head afresh for a folder, or for each stretch of a stream."""

    trained: Tensor  # the head, with its bias last
    findings: Tensor
    unused: Tensor  # the number of images since the last correction
    surveyed: Tensor

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.features = RecentRows(STREAM_WINDOW, classifier.head.weight)
        self.register_buffer("trained", classifier.head_matrix())
        self.register_buffer("findings", torch.tensor(Findings()))
        self.register_buffer("unused", torch.tensor(0))
        self.register_buffer("surveyed", torch.tensor(False))
        self.source = Source.of(classifier.reference, self.trained)

    def forward(self, classifier: Classifier, z: Tensor) -> Tensor:
        if not self.surveyed:
            self.features.add(z)
            if self.unused.add_(len(z)) >= MIN_IMAGES:
                self.unused.zero_()
                self._correct(classifier, self.features.rows)
        return classifier.head(z)

    def survey(self, classifier: Classifier, embeddings: Batches) -> None:
        z = reservoir_sample(embeddings(), SURVEY_SIZE)
        self.surveyed.fill_(True)
        if len(z) >= MIN_IMAGES:
            self._correct(classifier, z)

    def decision(self, classifier: Classifier) -> str:
        return Findings(*self.findings.tolist()).advice("Corrected the model's last layer")

    def _correct(self, classifier: Classifier, z: Tensor) -> None:
        z, trained = z.float().cpu(), self.trained.float().cpu()
        if not z.isfinite().all():
            return
        found = measure_tilt(trained, z, self.source, not self.surveyed, tilt.CONSTANTS)
        head = trained
        if max(found.trust, found.cluster_trust) >= LEAST_TRUST:
            head = corrected_head(trained, z, found, tilt.CONSTANTS)
        before, after = (scores_of(x, z).argmax(1) for x in (trained, head))
        findings = Findings.of(before, after, head is not trained, found.moved)
        self.findings.copy_(torch.tensor(findings))
        classifier.head.weight.copy_(head[:, :-1])
        classifier.head.bias.copy_(head[:, -1])
