from torch import Tensor

from anyshift.adapters.base import ADAPTERS, Adapter
from anyshift.adapters.norms import PooledStatistics, use_batch_statistics, write_statistics
from anyshift.core.settings import Settings
from anyshift.models.backbone import Needs
from anyshift.models.classifier import Classifier


@ADAPTERS.register
class BatchStats(Adapter):
    """Batch norm with each test batch's own statistics (BN-1)."""

    name = "batch-stats"
    citation = (
        "Nado et al., Evaluating Prediction-Time Batch Normalization for Robustness under "
        "Covariate Shift, 2020"
    )
    needs = Needs(batch_norm=True)

    def __init__(self, classifier: Classifier, settings: Settings) -> None:
        super().__init__(classifier, settings)
        use_batch_statistics(self.classifier)
        self.pooled = PooledStatistics(self.classifier)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.classifier(x)
        self.pooled.add(self.classifier, len(x))
        return logits

    def frozen(self) -> Classifier:
        classifier = self.plain_copy()
        write_statistics(classifier, self.pooled.mean, self.pooled.var)
        return classifier
