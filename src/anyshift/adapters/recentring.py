"""What `auto` does to a network without batch norm."""

from torch import Tensor, nn

from anyshift.adapters.base import Batches
from anyshift.models.classifier import Classifier


class Recentring(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()

    def forward(self, classifier: Classifier, x: Tensor) -> Tensor:
        return classifier(x)

    def survey(self, classifier: Classifier, batches: Batches) -> None:
        pass

    def decision(self) -> str:
        return "Left the model as it is: it has no batch norm."
