"""Distillation: a small network that gives the answers of a large model, many times faster."""
