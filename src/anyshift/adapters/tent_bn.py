import logging

from torch import Tensor, nn

from anyshift.adapters import ADAPTERS, Adapter
from anyshift.adapters.common.entropy import EntropyDescent, EntropySettings
from anyshift.adapters.common.norms import PooledStatistics, use_batch_statistics
from anyshift.adapters.t3a import T3A
from anyshift.encoders.architectures.base import Classifier

log = logging.getLogger(__name__)


@ADAPTERS.register
class TentBN(Adapter):
    """Entropy minimisation on a new batch norm between a frozen encoder and the head.

    The authors' code fails on a batch of one. Here such a batch is normalised like the one before
    it, or not at all if there was none.
    """

    name = "tent-bn"
    trains_backbone = False
    head_only = True
    citation = T3A.citation
    Settings = EntropySettings

    def __init__(self, classifier: Classifier, settings: EntropySettings) -> None:
        super().__init__(classifier, settings)
        head = self.classifier.head
        self.norm = nn.BatchNorm1d(head.in_features).to(head.weight)
        use_batch_statistics(self.norm)
        self.pooled = PooledStatistics(self.norm)
        self.descent = EntropyDescent(self.norm.parameters(), settings)

    def classify(self, z: Tensor) -> Tensor:
        if len(z) == 1 and self.descent.count == 0:
            log.warning("tent-bn cannot normalise one image alone. Use batches of 2 or more.")
        logits = self.descent(self._logits, z)
        self.pooled.add(self.norm, len(z))
        return logits

    def frozen(self) -> Classifier:
        classifier = self.plain_copy()
        head, norm = classifier.head, self.norm
        scale = norm.weight.detach() / (self.pooled.var + norm.eps).sqrt()
        head.bias.add_(head.weight @ (norm.bias.detach() - scale * self.pooled.mean))
        head.weight.mul_(scale)
        return classifier

    def _logits(self, z: Tensor) -> Tensor:
        return self.classifier.head(self.norm(z))
