"""The contract between a training method and the loop.

A method holds modules and yields losses. The loop owns data, optimisers, devices and checkpoints.
It seeds torch's global generator before every step, so a method draws from that and keeps all of
its state in parameters and buffers; it then repeats and resumes exactly with no further code.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anyshift.core import settings as typed
from anyshift.core.registry import Registry
from anyshift.encoders.architectures.base import Classifier
from anyshift.encoders.backbones.base import Backbone, Needs


@dataclass(frozen=True)
class Task:
    """The facts about its training set that a method is given when it is built."""

    classes: int
    labels: Tensor  # of every training image, on the CPU
    new_backbone: Callable[[], Backbone]  # builds another; any random weights are drawn anew
    groups: Tensor | None = None  # of every training image, numbered from 0, where known
    keep_colour: bool = False
    keep_orientation: bool = False
    names: tuple[str, ...] = ()  # of the classes, where known
    # Gives each training image's fold, which it shares with its copies and its group.
    folds: Callable[[], Tensor] | None = None


@dataclass(frozen=True)
class Batch:
    x: Tensor  # (batch, 3, size, size), normalised
    y: Tensor
    index: Tensor  # into the training set
    group: Tensor | None = None
    other: "Batch | None" = None  # an independent batch, for a method with `second_batch`


@dataclass(frozen=True)
class Progress:
    step: int  # steps finished
    epoch: float  # epochs finished, with the fraction of the current one
    epochs: int

    @property
    def fraction(self) -> float:
        return self.epoch / self.epochs


class Source(Protocol):
    """The training images, added ones included, in order and without augmentation."""

    def __call__(self, batch_size: int = ...) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class Group:
    """Parameters with an optimiser of their own. A field that is None follows the run."""

    parameters: Iterable[nn.Parameter]
    optimizer: Literal["sgd", "adam", "adamw"] | None = None
    lr: float | None = None
    lr_factor: float = 1.0
    momentum: float | None = None  # Adam's β₁
    beta2: float = 0.999
    weight_decay: float | None = None
    clip: float | None = None  # largest gradient norm; 0 is off
    span: tuple[float, float] | None = (0.0, 1.0)  # of the run, for the schedule; None: constant


@dataclass(frozen=True)
class Update:
    """Losses, each with the name of the group that it trains.

    The loop takes all of an update's gradients before it moves any weight, and finishes one update
    before it asks for the next. `terms` are logged.
    """

    losses: Sequence[tuple[Tensor, str]]
    terms: Mapping[str, Tensor] = field(default_factory=dict)


class Component(nn.Module):
    """The base of `Method` and `Part`, which are the two kinds that `--method` can name."""

    name: ClassVar[str]
    citation: ClassVar[str] = ""
    revision: ClassVar[int] = 1  # raise it when a fix changes results, so studies keep them apart
    needs: ClassVar[Needs] = Needs()
    needs_groups: ClassVar[bool] = False
    single_process: ClassVar[bool] = False  # its state cannot be shared between processes
    # True allows bfloat16 and compiled stages. For that, each pass must be differentiated once, and
    # no small difference between two passes may matter.
    accelerates: ClassVar[bool] = False
    defaults: ClassVar[Mapping[str, Any]] = {}  # run settings that differ from the usual ones
    Settings: ClassVar[type[typed.Settings]] = typed.Settings

    @classmethod
    def open_settings(cls, backbone: Backbone) -> Mapping[str, Any]:
        """Return values for those of its settings that depend on the backbone, if left as None."""
        return {}


METHODS: Registry[type[Component]] = Registry("method", "anyshift.methods")


class Method(Component):
    """An objective. A subclass sets `self.network` and writes `step`."""

    adapter: ClassVar[str] = "none"  # its paper's test-time adapter, which `evaluate` also shows
    second_batch: ClassVar[bool] = False
    lr_factor: ClassVar[float] = 1.0  # on the backbone's default learning rate

    network: Classifier

    def __init__(self, backbone: Backbone, task: Task, settings: Any) -> None:
        super().__init__()
        self.task = task
        self.settings = settings

    @classmethod
    def strata(cls, labels: Tensor, groups: Tensor | None, settings: Any) -> Tensor | None:
        """Return each image's stratum, numbered from 0, to have all strata drawn equally often."""
        return None

    def groups(self) -> dict[str, Group]:
        return {"network": Group(self.parameters())}

    def reads_second_batch(self, step: int) -> bool:
        """Return whether this step needs `batch.other`. It is loaded only if so."""
        return self.second_batch

    def step(self, batch: Batch, progress: Progress) -> Iterator[Update]:
        raise NotImplementedError

    def add_images(self, source: Source, progress: Progress) -> tuple[Tensor, Tensor] | None:
        """Return new uint8 `(n, size, size, 3)` training images and their indices, or None.

        This runs before each epoch. An image takes the label and group of the one at its index.
        """
        return None

    def restyle(self, x: Tensor) -> Tensor | None:
        """Return examples of the images that the method makes from `x`, if any, for reports."""
        return None

    def selectable(self, progress: Progress) -> bool:
        """Return whether the model after this epoch may be kept; an early phase's may not."""
        return True

    def classifier(self, source: Source) -> Classifier:
        """Return the current model. This runs before each validation, in evaluation mode."""
        return self.network


class Part(Component):
    """An augmentation, a feature mixing or a weight averaging that joins any method."""

    def __init__(self, method: Method, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def augment(self, x: Tensor, backbone: Backbone) -> Tensor:
        """Change a normalised training batch."""
        return x

    def attach(self, backbone: Backbone, progress: Progress) -> list[RemovableHandle]:
        """Hook into the backbone for one step; the hooks are removed after it."""
        return []

    def after_step(self, method: Method, progress: Progress) -> None:
        """Inspect the method's weights after a step."""

    def deployed(self, method: Method) -> Method:
        """Return the method whose classifier is validated and kept."""
        return method


def replaying(device: torch.device) -> Any:
    """Return a context that restores the random state, so that the next pass repeats its draws."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device.index or 0], device_type=device.type)
