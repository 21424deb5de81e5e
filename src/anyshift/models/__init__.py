"""Backbones as stages, the classifiers built on them, and the saved model."""
