from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshift.core.settings import validate
from anyshift.encoders.architectures.base import ARCHITECTURES, Classifier
from anyshift.encoders.backbones.base import Backbone, BackboneSpec
from anyshift.encoders.backbones.zoo import rebuild_backbone


@ARCHITECTURES.register
class Ensemble(Classifier):
    """A fine-tuned backbone and a frozen encoder, whose logits add up in one head.

    Images come at the encoder's size and in the backbone's normalisation. `gain` gives the
    encoder's unit features the length of the backbone's, so that distances heed both.
    Only stored models have this architecture, since `auto` now makes a `Concatenated`.
    """

    name = "ensemble"
    resize: Tensor

    def __init__(
        self, backbone: Backbone, classes: int, encoder: dict[str, Any], gain: float
    ) -> None:
        frozen = rebuild_backbone(validate(BackboneSpec, encoder))
        super().__init__(
            backbone, classes, backbone.width + frozen.width, encoder=encoder, gain=gain
        )
        self.encoder, self.gain = frozen, gain
        frozen.freeze_all()
        # Pillow's bicubic filter as a matrix, which every device and exporter can apply.
        large, small = frozen.spec.size, backbone.spec.size
        matrix = F.interpolate(
            torch.eye(large)[None, None], (small, large), mode="bicubic", antialias=True
        )
        self.register_buffer("resize", matrix[0, 0], persistent=False)

    def features(self, x: Tensor) -> Tensor:
        small = (self.resize @ x @ self.resize.T).contiguous(memory_format=torch.channels_last)
        large = self.encoder.normalize(self.backbone.denormalize(x))
        return torch.cat([self.backbone(small), self.gain * F.normalize(self.encoder(large))], 1)
