"""Networks that turn images into features: backbones, architectures, int8 and the cache."""
