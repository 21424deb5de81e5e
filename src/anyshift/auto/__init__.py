"""The default method, `auto`, and distillation. Both sit above the training loop."""
