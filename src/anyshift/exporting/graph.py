"""A model as an ONNX graph from uint8 pixels to probabilities, novelty and its rule's label."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from anyshift.core.errors import AnyshiftError, UserError
from anyshift.encoders.int8 import with_rounded_weights
from anyshift.model.model import Model

FORMAT = 1  # of the input, the output and the metadata
INPUT, OUTPUT, NOVELTY, LABEL = "images", "probabilities", "novelty", "label"
OPSET = 18
MAX_BYTES = 2_000_000_000  # of weights; protobuf ends at 2 GiB


class Pipeline(nn.Module):
    """Computes what the graph will, in float32 on a copy of the model."""

    input = INPUT

    def __init__(self, model: Model, novelty: bool = True) -> None:
        super().__init__()
        int8 = [x for x in model.classifier.frozen_encoders() if x.spec.int8]
        rounded = [] if model.active_site.float32 else int8
        self.classifier = with_rounded_weights(model.classifier, rounded).cpu().float()
        self.site, self.size = model.active_site, model.decoding.size
        self.novelty = self.site.novelty if novelty else None
        self.outputs = [OUTPUT] + [NOVELTY] * bool(self.novelty) + [LABEL] * bool(self.site.rule)
        self.shape, self.free_axes = (self.size, self.size), {0: "batch"}  # of a test picture
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # Contiguous, or pooling a channels-last map is exported as index arithmetic.
        x = images.permute(0, 3, 1, 2).contiguous().float() / 255
        return self.answered(self.classifier.features(self.classifier.backbone.normalize(x)))

    def answered(self, z: Tensor) -> tuple[Tensor, ...]:
        answers = self.site.answer(z if self.novelty else None, self.classifier.head(z))
        labels = torch.where(answers.withheld, -1, answers.labels)
        outputs = {OUTPUT: answers.probabilities, NOVELTY: answers.novelty, LABEL: labels}
        return tuple(outputs[name] for name in self.outputs if name in outputs)  # type: ignore[misc]

    def probabilities(self, pixels: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(pixels))[0].numpy()


class Runtime:
    """A written file, opened as its user will open it."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def probabilities(self, pixels: np.ndarray) -> np.ndarray:
        return self.session.run([OUTPUT], {self.session.get_inputs()[0].name: pixels})[0]


def trace(pipeline: Pipeline) -> onnx.ModelProto:
    name = pipeline.classifier.backbone.spec.name
    if (weight := sum(tensor.nbytes for tensor in pipeline.state_dict().values())) > MAX_BYTES:
        raise UserError(
            f"{name} has {weight / 1e9:.1f} GB of weights, and one ONNX file holds 2 GB. "
            "Use a smaller backbone, or `anyshift serve`."
        )
    example = torch.zeros(2, *pipeline.shape, 3, dtype=torch.uint8)
    try:
        with quiet():
            program = torch.onnx.export(
                pipeline,
                (example,),
                input_names=[pipeline.input],
                output_names=pipeline.outputs,
                opset_version=OPSET,
                dynamic_shapes=(pipeline.free_axes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise AnyshiftError(
            f"{name} cannot be written as ONNX: {cause}\n`anyshift serve` runs any model."
        ) from error
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:  # stack traces, which name this machine's files
        del node.metadata_props[:]
    return graph


def metadata(model: Model) -> dict[str, str]:
    size, interpolation = model.decoding.size, f"antialiased {model.decoding.interpolation} filter"
    crop = f"Crop it to the box {region}. " if (region := model.decoding.region) else ""
    if (shape := model.decoding.resize) != "squash":
        crop += f"Resize it to {shape[1]} wide and {shape[0]} high with the {interpolation}. "
        interpolation = "nearest filter"
    feed = (
        f"{crop}Resize all of it to {size}x{size} with Pillow's {interpolation}. "
        f"Feed uint8 (batch, {size}, {size}, 3)."
    )
    if model.decoding.tile:
        feed = "Neither crop nor resize it. Feed uint8 (batch, height, width, 3)."
    return {
        "format": str(FORMAT),
        "site": model.site,
        "classes": json.dumps(model.classes),
        "decoding": model.decoding.model_dump_json(),
        "preprocessing": (
            "Turn the picture upright by its EXIF orientation, lay any transparency on white, and "
            f"convert it to 8-bit RGB. {feed} Scaling and normalisation are in the graph."
        ),
        **({"rule": model.rule.model_dump_json()} if model.rule else {}),
        "anyshift": version("anyshift"),
    }


def save(graph: onnx.ModelProto, properties: dict[str, str], path: Path) -> None:
    onnx.helper.set_model_props(graph, properties)
    path.write_bytes(graph.SerializeToString())


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the converters' advice, which is meant for whoever calls them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
