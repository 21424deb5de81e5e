"""The backbone of a classifier that was trained elsewhere, which is that network without its head.

Its `spec.config` has these keys, of which only `removed` and `logarithm` are always present.

| Key | Holds |
|---|---|
| `blueprint` | what rebuilds the network, unless it is its owner's code |
| `shape`, `grey`, `bgr` | the network's input, where that is not square RGB |
| `squeezes` | whether it cannot take a batch of one image |
| `output` | where the scores are in what it returns |
| `removed` | the layers that the head replaces |
| `tap` | the number of scores, if the features are taken at that layer and not at the output |
| `logarithm` | whether the features are the logarithms of its probabilities |
| `check` | a summary of its features for fixed pictures, as it was saved |
"""

import copy
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from anyshift.core.errors import UserError
from anyshift.encoders.backbones.base import Backbone, BackboneSpec, evaluating
from anyshift.encoders.backbones.blueprints import build, replace_layer
from anyshift.encoders.backbones.copying import Memo, copy_module, runnable_copy
from anyshift.encoders.backbones.cutting import assemble

LUMA = (0.299, 0.587, 0.114)  # the weights with which Pillow makes a picture grey
_TAPPED: ContextVar[list[Tensor]] = ContextVar("tapped")  # threads share one network


class Wrapper(nn.Module):
    """Gives a network the input that it was trained on, and returns one `(batch, width)` tensor.

    A user's `own_code` gets a contiguous copy of the input, as it may call `view` or write to it.
    """

    unstretch: Tensor | None

    def __init__(self, model: nn.Module, config: Mapping[str, Any], own_code: bool) -> None:
        super().__init__()
        self.model, self.config, self.own_code = model, dict(config), own_code
        shape = config.get("shape")
        self.register_buffer("unstretch", shape and _unstretch(*sorted(shape)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.config.get("squeezes") and x.shape[0] == 1:
            return self.forward(torch.cat([x, x]))[:1]
        tapped: list[Tensor] = []
        token = _TAPPED.set(tapped)
        try:
            returned = self.model(self.fit(x))
        finally:
            _TAPPED.reset(token)
        y = tapped[-1] if tapped else find_output(returned, self.config.get("output"))
        y = y.reshape(x.shape[0], -1)
        return as_logits(y) if self.config.get("logarithm") else y

    def fit(self, x: Tensor) -> Tensor:
        """Turn normalised square RGB images into the network's input."""
        if self.config.get("grey"):
            x = LUMA[0] * x[:, :1] + LUMA[1] * x[:, 1:2] + LUMA[2] * x[:, 2:]
        elif self.config.get("bgr"):
            x = x.flip(1)
        if self.unstretch is not None:
            height, width = self.config["shape"]
            x = self.unstretch @ x if height < width else x @ self.unstretch.T
        return x.clone(memory_format=torch.contiguous_format) if self.own_code else x

    def __deepcopy__(self, memo: Memo) -> Self:
        """Copy even a network that `copy.deepcopy` refuses, since every predictor takes a copy."""
        memo[id(self.model)] = copy_module(self.model, memo)
        result = memo[id(self)] = copy.copy(self)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result


class Tap(nn.Module):
    """Stands in for the head, and hands its input past the rest of the network to the wrapper."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, x: Tensor) -> Tensor:
        _TAPPED.get().append(x)
        return x.new_zeros(*x.shape[:-1], self.outputs)


def is_wrapped(spec: BackboneSpec) -> bool:
    return "removed" in spec.config


def wrapped_backbone(spec: BackboneSpec, module: nn.Module | None = None) -> Backbone:
    """Build the backbone of a wrapped classifier from its blueprint, or else from `module`."""
    config = spec.config
    if spec.library == "custom":
        assert module is not None
        network = runnable_copy(inside_wrappers(module))
    else:
        unchanged = {"library": spec.library, "name": spec.name, "options": config.get("options")}
        network = build(config.get("blueprint", unchanged))
    try:
        for name in config["removed"]:
            replace_layer(network, name, Tap(config["tap"]) if config.get("tap") else nn.Identity())
        wrapper = Wrapper(network, config, own_code=spec.library == "custom")
        backbone = Backbone(spec, assemble(wrapper.cpu().float(), spec.cuts))
    except Exception as error:  # the user's code may raise anything
        raise UserError(f"{_not_the_same(spec)} It fails with: {error}") from error
    backbone.freeze_all()
    return backbone


def checked_spec(backbone: Backbone) -> BackboneSpec:
    """Return the spec to save, which for a wrapped network has what `check_rebuilt` needs."""
    if not is_wrapped(spec := backbone.spec):
        return spec
    return spec.model_copy(update={"config": spec.config | {"check": _summary(backbone).tolist()}})


def check_rebuilt(backbone: Backbone) -> None:
    """Refuse a network that has the saved weights but computes something else with them."""
    if is_wrapped(spec := backbone.spec) and "check" in spec.config:
        saved = torch.tensor(spec.config["check"])
        if not (_summary(backbone) - saved).norm() <= 1e-3 * saved.norm():
            raise UserError(f"{_not_the_same(spec)} It gives other answers with the same weights.")


def inside_wrappers(module: nn.Module) -> nn.Module:
    """Return the network inside `torch.compile`, `DataParallel` or its distributed form."""
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = getattr(module, "module" if parallel else "_orig_mod", None)
    return inside_wrappers(inner) if isinstance(inner, nn.Module) else module


def output_parts(output: Any) -> dict[str, Any]:
    """Return the parts of a dictionary, a tuple, a list or any other object, by name."""
    if isinstance(output, Mapping):
        return {str(key): part for key, part in output.items()}
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", map(str, range(len(output))))
        return dict(zip(names, output, strict=True))
    return getattr(output, "__dict__", {})


def find_output(output: Any, path: list[str] | None) -> Tensor:
    """Return the part that `path` names. Without one, it is the first part or the `logits`."""
    if path is None:
        return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    for name in path:
        output = output_parts(output)[name]
    return output


def as_logits(probabilities: Tensor) -> Tensor:
    """Undo a softmax, or the sigmoid of a single output."""
    if probabilities.shape[1] == 1:
        return probabilities.logit(1e-7)
    return probabilities.clamp_min(1e-30).log()


def trial_pictures(height: int, width: int) -> np.ndarray:
    """Return five uint8 RGB pictures that differ in colour, brightness and detail.

    Saved models hold their features for these, so the formula must never change.
    """
    n, y, x, c = np.ogrid[1:6, :height, :width, :3]
    waves = np.sin(n * n * (2 * x / width + (c + 1) * y / height) + 2 * c + n)
    detail = np.sin(0.7 * x * x + 1.3 * y * y + x * y + 5 * c + n)
    return (128 + 45 * np.sin(3 * n + c * n) + 60 * waves + 4 * n * detail).astype(np.uint8)


def trial_input(spec: BackboneSpec) -> Tensor:
    """Return the trial pictures as the backbone's input."""
    x = torch.from_numpy(trial_pictures(spec.size, spec.size)) / 255
    return ((x - torch.tensor(spec.mean)) / torch.tensor(spec.std)).permute(0, 3, 1, 2).contiguous()


def _summary(backbone: Backbone) -> Tensor:
    """Return eight fixed projections of the features of each of two trial pictures."""
    backbone = backbone if backbone.mean.is_cpu else copy.deepcopy(backbone).cpu()
    with evaluating(backbone), torch.autocast("cpu", enabled=False):
        features = backbone(trial_input(backbone.spec)[3:].to(backbone.mean.dtype)).double()
    if backbone.spec.config["logarithm"]:  # near 0 and 1, a probability is mostly rounding
        features = features.clamp(-7, 7)
    angles = np.outer(np.arange(1, features.shape[1] + 1) ** 2, np.arange(1, 9))
    return (features @ torch.from_numpy(np.cos(angles))).float()


def _unstretch(short: int, long: int) -> Tensor:
    """Return the `(short, long)` matrix that averages the lines that the decoder repeated."""
    numbers = Image.fromarray(np.arange(short, dtype=np.int32)[None])
    origins = np.array(numbers.resize((long, 1), Image.Resampling.NEAREST))
    copies = torch.from_numpy(origins == np.arange(short)[:, None]).float()
    return copies / copies.sum(1, keepdim=True)


def _not_the_same(spec: BackboneSpec) -> str:
    if spec.library == "custom":
        return f"Give the {spec.name} that was wrapped, built with the same arguments, as backbone."
    return f"This release of {spec.library} builds {spec.name} differently. Wrap the model again."
