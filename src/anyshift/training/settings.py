"""A run's settings, and how the ones left unsaid are filled in."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from anyshift.core.errors import UserError
from anyshift.core.settings import Settings, merge, validate
from anyshift.data.decoding import Bands, Decoding, FrameRate, Region
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.backbones.zoo import DEFAULT_BACKBONE, PRETRAINED, SCRATCH
from anyshift.methods.base import METHODS
from anyshift.methods.learner import component_settings, components
from anyshift.training.recipes import recipe_settings
from anyshift.transforms.augment import Augmentation

USUAL_EPOCHS = 20
FEWEST_STEPS = 100  # a small set gets more epochs, so that it still takes this many steps
DECODING = ("deep_pixels", "bands", "frame_rate", "region")  # the settings that the decoder takes

Share = Annotated[float, Field(gt=0, lt=1)]


class TrainSettings(Settings):
    """Everything that decides a run's result, apart from its data. None means "choose for me"."""

    method: str = Field("erm", description="a name or module:Class; + joins parts")
    backbone: str = Field(DEFAULT_BACKBONE, description="a timm or Hugging Face name")
    weights: str = Field(PRETRAINED, description="pretrained, none, or a safetensors file")
    size: int | None = Field(None, ge=16, le=2048, description="pixels; the backbone's own")
    deep_pixels: Literal["stretch"] | tuple[float, float] = Field(
        "stretch", description="the [black, white] of 16-bit and float images; else each one's own"
    )
    bands: Bands | None = Field(None, description="the [red, green, blue] of more than three bands")
    frame_rate: FrameRate = Field(1.0, description="frames taken from each second of a video")
    region: Region | None = Field(
        None,
        description="the [left, top, right, bottom] of each picture that is read; else all of it",
        exclude_if=lambda region: region is None,
    )
    rescale: bool = Field(True, description="bring pretrained kernels to a standard size")
    recalibrate: bool = Field(True, description="fit pretrained batch norms to the source first")
    standardise: bool = Field(False, description="cancel each image's own tint and contrast")
    freeze: int = Field(0, ge=0, le=4, description="lower stages that are not trained")
    precision: Literal["float32", "mixed", "int8"] = Field(
        "float32", description="mixed: bfloat16 in training. int8: in a frozen transformer"
    )
    compile: bool = Field(False, description="train the backbone through torch.compile")
    seed: int = Field(0, ge=0, description="of the split, the order, and every random draw")
    epochs: int | None = Field(None, ge=1, description="20, or more for a very small set")
    batch_size: int = Field(64, ge=2, description="over all processes")

    optimizer: Literal["sgd", "adam", "adamw"] | None = Field(None, description="by backbone")
    lr: float | None = Field(None, gt=0, description="by backbone, optimiser and method")
    momentum: float = Field(0.9, ge=0, lt=1, description="Adam's β₁")
    nesterov: bool = Field(True, description="for SGD")
    weight_decay: float = Field(1e-5, ge=0, description="on every parameter")
    schedule: Literal["step", "cosine", "constant"] = Field("step", description="of the rate")
    decay_at: tuple[Share, ...] = Field((0.8,), description="shares of the run, for `step`")
    decay: float = Field(0.1, gt=0, le=1, description="the factor at each of them")
    warmup: float | None = Field(None, ge=0, le=1, description="share of the run; by backbone")
    clip: float = Field(10.0, ge=0, description="largest gradient norm; 0 is off")
    warm_statistics: bool = Field(True, description="forget pretrained batch-norm statistics")

    augment: Augmentation = Augmentation()
    keep_colour: bool = Field(False, description="colour carries the label")
    keep_orientation: bool = Field(False, description="orientation carries the label")
    balance: bool = Field(False, description="draw classes equally; select by balanced accuracy")
    validation: float = Field(0.1, ge=0, lt=1, description="share of the source held out")
    limit: int | None = Field(None, ge=2, description="most training images, even over the classes")
    validation_limit: int | None = Field(None, ge=1, description="likewise for those held out")
    select: Literal["validation", "augmented", "last"] = Field(
        "validation", description="which epoch's model is kept"
    )

    # Written by the user as `l2gp.alpha`, beside the other keys.
    components: dict[str, dict[str, Any]] = Field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as a config file holds them, which `parse_settings` reads back."""
        values = self.model_dump(mode="json")
        return values | values.pop("components")

    def decoding(self, size: int) -> Decoding:
        """Return the decoder's settings for images of `size` pixels a side."""
        return validate(Decoding, {"size": size} | {key: getattr(self, key) for key in DECODING})

    @property
    def augmentation(self) -> Augmentation:
        return self.augment.keeping(colour=self.keep_colour, orientation=self.keep_orientation)


def parse_settings(values: Mapping[str, Any]) -> TrainSettings:
    """Check what the user asked for, laid over its `recipe` and its method's own defaults."""
    values = merge(values)
    recipe = {}
    if "recipe" in values:
        objective = components(str(values["method"]))[0].name if "method" in values else None
        recipe = recipe_settings(str(values.pop("recipe")), objective)
    kinds = components(str(values.get("method", recipe.get("method", "erm"))))
    names = [kind.name for kind in kinds]
    method = "+".join(
        map(METHODS.spelling, kinds[1:] if names[0] == "erm" and kinds[1:] else kinds)
    )
    # A recipe may carry settings for methods other than the one in use; the user may not.
    for key in values:
        if key in METHODS and key not in names and key not in TrainSettings.model_fields:
            raise UserError(f"'{key}' has settings, but the method is '{method}'.")
    values = merge(*(kind.defaults for kind in reversed(kinds)), recipe, values)
    tables = {
        kind.name: component_settings(kind, values.get(kind.name, {})).model_dump(mode="json")
        for kind in kinds
    }
    values = {key: value for key, value in values.items() if key not in METHODS}
    _refuse_misplaced(values, tables)
    return validate(TrainSettings, values | {"method": method, "components": tables})


def resolve(settings: TrainSettings, backbone: Backbone, images: int) -> TrainSettings:
    """Fill in what depends on the backbone and on the number of training images."""
    s = settings
    batch_norm, scratch = backbone.norm == "batch", s.weights == SCRATCH
    optimizer = s.optimizer or ("sgd" if batch_norm else "adamw")
    if optimizer == "sgd":
        lr = 0.03 if scratch else 0.01
    else:
        lr = 1e-3 if scratch else 3e-4 if batch_norm else 5e-5
    steps = math.ceil(images / s.batch_size)
    chosen = {
        "optimizer": optimizer,
        "lr": lr * components(s.method)[0].lr_factor,
        "warmup": 0.0 if batch_norm and not scratch else 0.1,
        "epochs": max(USUAL_EPOCHS, math.ceil(FEWEST_STEPS / steps)),
    }
    chosen = {key: value for key, value in chosen.items() if getattr(s, key) is None}
    chosen["components"] = tables = {name: dict(table) for name, table in s.components.items()}
    for kind in components(s.method):
        for key, value in kind.open_settings(backbone).items():
            if tables.setdefault(kind.name, {}).get(key) is None:
                tables[kind.name][key] = value
    return s.model_copy(
        update=chosen | {"backbone": backbone.spec.name, "size": backbone.spec.size}
    )


def _refuse_misplaced(values: Mapping[str, Any], tables: Mapping[str, Mapping[str, Any]]) -> None:
    for key in values.keys() - TrainSettings.model_fields.keys():
        for name, table in tables.items():
            if key in table:
                raise UserError(f"Unknown setting '{key}'. Did you mean '{name}.{key}'?")
