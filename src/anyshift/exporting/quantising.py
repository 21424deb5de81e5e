"""An ONNX graph with 8-bit weights and arithmetic."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from torch import nn

from anyshift.data import ImageSet
from anyshift.data.sampling import random_order, subsample
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.embed import even_batches
from anyshift.exporting.graph import INPUT, quiet

RANGE_IMAGES, BATCH_SIZE = 128, 8
# Seven-bit weights, because x86 processors without VNNI overflow on eight and would answer
# differently from the machine on which the accuracy was measured.
_WEIGHTS = {"weight_type": quantization.QuantType.QInt8, "per_channel": True, "reduce_range": True}


class _Sample(quantization.CalibrationDataReader):
    def __init__(self, images: ImageSet) -> None:
        rows = subsample(random_order(len(images), "ranges"), RANGE_IMAGES)
        batches = even_batches(len(rows), BATCH_SIZE)
        self.feeds = ({INPUT: images.pixels(rows[batch])} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantised(source: Path, network: nn.Module, images: ImageSet) -> onnx.ModelProto:
    """Quantise a graph. Convolutions get fixed ranges from `images`, whose labels play no part.

    A transformer's activations have outliers that fixed ranges would clip, so its matrix products
    find their ranges as they run.
    """
    layouts = {part.spec.layout for part in network.modules() if isinstance(part, Backbone)}
    with tempfile.TemporaryDirectory() as folder, quiet():
        if "maps" in layouts:
            target = Path(folder, "convolutions.onnx")
            quantization.quantize_static(
                source,
                target,
                _Sample(images),
                op_types_to_quantize=["Conv", "Relu", "Clip", "MaxPool"],
                activation_type=quantization.QuantType.QUInt8,
                **_WEIGHTS,
            )
            source = target
        graph = onnx.load(source, format="protobuf")
        if any(node.op_type == "MatMul" for node in graph.graph.node):
            target = Path(folder, "products.onnx")
            heads = [node.name for node in graph.graph.node if node.op_type == "Gemm"]
            del graph.graph.value_info[:]  # the quantiser transposes weights, but not their shapes
            quantization.quantize_dynamic(
                graph,
                target,
                op_types_to_quantize=["MatMul"],
                nodes_to_exclude=[f"{name}_MatMul" for name in heads],
                **_WEIGHTS,
            )
            graph = onnx.load(target)
    return graph
