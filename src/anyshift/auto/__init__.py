"""The default method, `auto`, which sits above the training loop."""
