import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone, Needs, batch_norms, evaluating
from anyshift.methods import METHODS, Batch, Group, Method, Progress, Settings, Task, Update
from anyshift.transforms.transfer import send

EPS = 1e-5


class SagNetSettings(Settings):
    stage: int = Field(3, ge=1, le=4, description="the network forks before this stage")
    adversary: float = Field(0.1, ge=0, description="the weight of the adversarial loss")
    clip: float = Field(0.1, ge=0, description="largest adversarial gradient norm; 0 is off")
    dropout: float = Field(0.5, ge=0, lt=1, description="dropout rate before both heads")


@METHODS.register
class SagNet(Method):
    """Style-agnostic networks: classify under random styles, and make style say nothing of class.

    Follows the authors' code: variances are blended, not standard deviations, and the adversarial
    loss trains only the trunk's batch-norm scales and shifts. All three gradients are taken before
    any weight moves.
    """

    name = "sagnet"
    citation = "Nam, Lee, Park, Yoon and Yoo, Reducing Domain Gap by Reducing Style Bias, CVPR 2021"
    needs = Needs(batch_norm=True, maps=True)
    Settings = SagNetSettings
    settings: SagNetSettings

    def __init__(self, backbone: Backbone, task: Task, settings: SagNetSettings) -> None:
        super().__init__(backbone, task, settings)
        self.shared, size = settings.stage - 1, backbone.spec.size
        with evaluating(backbone):
            maps = backbone.lower(backbone.mean.expand(1, 3, size, size), self.shared)
        if maps[0, 0].numel() == 1:
            raise UserError(
                f"sagnet needs maps of several positions before stage {settings.stage}, and at "
                f"{size} px they have one. Lower sagnet.stage or raise --size."
            )
        self.network = Classifier(backbone, task.classes)
        self.style_branch = nn.Sequential(
            *copy.deepcopy([*list(backbone.stages)[self.shared :], backbone.pool]),
            nn.Dropout(settings.dropout),
            nn.Linear(backbone.width, task.classes),
        )

    def groups(self) -> dict[str, Group]:
        backbone = self.network.backbone
        trunk = nn.ModuleList([backbone.stem, *list(backbone.stages)[: self.shared]])
        affine = [p for norm in batch_norms(trunk).values() for p in norm.parameters()]
        return {
            "style": Group(self.style_branch.parameters()),
            "adversary": Group(affine, clip=self.settings.clip),
            "network": Group(self.network.parameters()),
        }

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        s, y, backbone = self.settings, batch.y, self.network.backbone
        maps = backbone.lower(batch.x, self.shared)
        a = send(torch.rand(len(y), 1, 1, 1), y.device).to(maps.dtype)
        style_of, content_of = (send(torch.randperm(len(y)), y.device) for _ in range(2))

        z = backbone.upper(randomise_style(maps, style_of, a), self.shared)
        ce = F.cross_entropy(self.network.head(F.dropout(z, s.dropout, self.training)), y)
        style_logits = self.style_branch(randomise_content(maps, content_of))
        style, adversarial = F.cross_entropy(style_logits, y), distance_from_uniform(style_logits)
        yield Update(
            [(style, "style"), (s.adversary * adversarial, "adversary"), (ce, "network")],
            {"ce": ce, "style": style, "adversarial": adversarial},
        )


def randomise_style(x: Tensor, partner: Tensor, a: Tensor) -> Tensor:
    """Return each image's content, with `a` of its own style and 1 − `a` of its partner's."""
    content, mean, var = split_style(x)
    return content * (var[partner].lerp(var, a) + EPS).sqrt() + mean[partner].lerp(mean, a)


def randomise_content(x: Tensor, partner: Tensor) -> Tensor:
    """Return the partner's content in each image's own style."""
    content, mean, var = split_style(x)
    return content[partner].detach() * (var + EPS).sqrt() + mean


def split_style(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the content, and the style as each channel's mean and variance."""
    var, mean = torch.var_mean(x, (2, 3), keepdim=True)
    return (x - mean) / (var + EPS).sqrt(), mean, var


def distance_from_uniform(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) + EPS).log().mean()
