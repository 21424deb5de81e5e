from anyshift.adapters import ADAPTERS, Needs, Settings
from anyshift.adapters.common.norms import PoolingAdapter, use_batch_statistics
from anyshift.encoders.architectures.base import Classifier


@ADAPTERS.register
class BatchStats(PoolingAdapter):
    """Batch norm with each test batch's own statistics (BN-1)."""

    name = "batch-stats"
    trains_backbone = False
    citation = (
        "Nado et al., Evaluating Prediction-Time Batch Normalization for Robustness under "
        "Covariate Shift, 2020"
    )
    needs = Needs(batch_norm=True)

    def __init__(self, classifier: Classifier, settings: Settings) -> None:
        super().__init__(classifier, settings)
        use_batch_statistics(self.classifier)
