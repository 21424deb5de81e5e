"""Shipping a model: as an ONNX file, or behind HTTP. Each needs its own extra."""
