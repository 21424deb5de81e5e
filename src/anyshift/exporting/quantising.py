"""An ONNX graph with 8-bit weights and arithmetic."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from scipy.linalg import hadamard
from torch import nn

from anyshift.data import ImageSet
from anyshift.data.sampling import random_order, subsample
from anyshift.encoders.backbones.base import Backbone
from anyshift.encoders.embed import even_batches
from anyshift.encoders.int8 import BLOCK, WEIGHT_RANGE
from anyshift.exporting.graph import INPUT, quiet

RANGE_IMAGES, BATCH_SIZE = 128, 8
# Seven-bit weights, because x86 processors without VNNI overflow on eight and would answer
# differently from the machine on which the accuracy was measured.
_WEIGHTS = {"weight_type": quantization.QuantType.QInt8, "per_channel": True, "reduce_range": True}

_ROTATION = (hadamard(BLOCK) / BLOCK**0.5).astype(np.float32)
_CONSTANTS: dict[str, Any] = {
    "rotation": _ROTATION,
    "blocks": np.array([-1, BLOCK], np.int64),
    "last": np.array([-1], np.int64),
    "tiny": np.float32(1e-30),
    "unit": np.float32(1 / 127),
    "zero": np.uint8(128),
}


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


def with_int8_products(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Give a graph with rounded weights the arithmetic of `encoders.int8`, in standard operators.

    As there, each token has its own scale, so an image's answer does not depend on its batch.
    """
    _regroup_gelus(body := graph.graph)
    tensors, nodes = {x.name: x for x in body.initializer}, []
    tensors |= {f"int8/{k}": numpy_helper.from_array(x, f"int8/{k}") for k, x in _CONSTANTS.items()}
    for node in body.node:
        weight = tensors.get(node.input[1]) if node.op_type == "MatMul" else None
        if weight is None or not (parts := _whole_weights(numpy_helper.to_array(weight))):
            nodes.append(node)
            continue
        for name, array in parts.items():
            name = f"{node.output[0]}/{name}"
            tensors[name] = numpy_helper.from_array(array, name)
        nodes += _int8_product(node.input[0], node.output[0])
    replaced = {x.input[1] for x in body.node if x.op_type == "MatMul"}
    replaced -= {name for node in nodes for name in node.input}
    kept = [tensor for name, tensor in tensors.items() if name not in replaced]
    body = helper.make_graph(nodes, body.name, body.input, body.output, kept)
    versions = {"opset_imports": graph.opset_import, "ir_version": graph.ir_version}
    return helper.make_model(body, functions=graph.functions, **versions)


def _regroup_gelus(body: onnx.GraphProto) -> None:
    """Write x · (½ · (1 + erf)) as ½ · (x · (1 + erf)), which ONNX Runtime makes one operator."""
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in body.node:
        for name in node.input:
            readers[name].append(node)
    for erf in (node for node in body.node if node.op_type == "Erf"):
        chain = [erf]
        while len(chain) < 4 and len(following := readers[chain[-1].output[0]]) == 1:
            chain += following
        if [node.op_type for node in chain] == ["Erf", "Add", "Mul", "Mul"]:
            _, total, inner, outer = chain
            half = int(inner.input[0] == total.output[0])
            x = int(outer.input[0] == inner.output[0])
            inner.input[half], outer.input[x] = outer.input[x], inner.input[half]


def _whole_weights(weight: np.ndarray) -> dict[str, np.ndarray] | None:
    """Return the whole numbers and the scales that `(inputs, outputs)` weights were rounded to."""
    if weight.ndim != 2 or len(weight) % BLOCK:
        return None
    rotated = (_ROTATION @ weight.reshape(-1, BLOCK, weight.shape[1])).reshape(weight.shape)
    scales = np.abs(rotated).max(0).clip(1e-30) / WEIGHT_RANGE
    whole = (rotated / scales).round()
    if not np.allclose(whole, rotated / scales, rtol=0, atol=0.01):
        return None  # the layer runs in float32 in the model too
    return {"weight": whole.astype(np.int8), "scales": scales / 127}


def _int8_product(x: str, y: str) -> list[onnx.NodeProto]:
    """Return the nodes that compute `y` from `x`, as `Int8Linear` does before it adds the bias."""
    steps = {
        "shape": ("Shape", "x"),
        "in_blocks": ("Reshape", "x", "blocks"),
        "rotated": ("MatMul", "in_blocks", "rotation"),
        "tokens": ("Reshape", "rotated", "shape"),
        "sizes": ("Abs", "tokens"),
        "largest": ("ReduceMax", "sizes", "last"),
        "range": ("Max", "largest", "tiny"),
        "scaled": ("Div", "tokens", "range"),
        "bytes": ("QuantizeLinear", "scaled", "unit", "zero"),
        "whole": ("MatMulInteger", "bytes", "weight", "zero"),
        "floats": ("Cast", "whole"),
        "unscaled": ("Mul", "floats", "scales"),
        "y": ("Mul", "unscaled", "range"),
    }
    options: dict[str, Any] = {"Cast": {"to": onnx.TensorProto.FLOAT}}
    names = {"x": x, "y": y} | {key: f"int8/{key}" for key in _CONSTANTS}

    def named(key: str) -> str:
        return names.get(key, f"{y}/{key}")

    return [
        helper.make_node(kind, list(map(named, inputs)), [named(output)], **options.get(kind, {}))
        for output, (kind, *inputs) in steps.items()
    ]
