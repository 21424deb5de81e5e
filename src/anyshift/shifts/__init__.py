"""Changes to images: augmentation, corruptions, stream orders and benchmarks."""
