"""A Hugging Face image processor, reduced to a size and a normalisation."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

Channels = tuple[float, float, float]


class Preprocessing(NamedTuple):
    """The network takes `(x - mean) / std` of RGB pixels in [0, 1], at `size` pixels a side."""

    size: int
    mean: Channels
    std: Channels
    bgr: bool = False  # the channels are then reversed


def from_settings(settings: dict[str, Any], default_size: int) -> Preprocessing:
    """Read the settings that all image processors share."""
    given = {key: value for key, value in settings.items() if value is not None}
    size = given.get("crop_size") if given.get("do_center_crop", True) else None
    size = size or (given.get("size") if given.get("do_resize", True) else None)
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge")
    mean, std = np.zeros(3), np.ones(3)
    if given.get("do_normalize", True):
        mean = mean + given.get("image_mean", IMAGENET_DEFAULT_MEAN)
        std = std * given.get("image_std", IMAGENET_DEFAULT_STD)
    white = 255 * (given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1)
    side = int(np.ravel(size or default_size)[0])
    return Preprocessing(side, _channels(mean / white), _channels(std / white))


def from_processor(processor: Any, default_size: int) -> Preprocessing:
    """Measure what the processor does to plain colours, which covers every class's own options."""
    images = [Image.new("RGB", (default_size,) * 2, colour) for colour in ("black", "white", "red")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
    _, _, height, width = pixels.shape
    black, white, red = pixels[:, :, height // 2, width // 2]  # the edges may be padding
    bgr = bool(red[2] != black[2] and red[0] == black[0])
    if bgr:
        black, white = black[::-1], white[::-1]
    std = 1 / (white - black)
    mean = -black * std + 0  # adding zero turns -0.0 into 0.0
    # The measurement has float32's rounding errors, so settings that agree with it are more exact.
    stated = from_settings(processor.to_dict(), default_size)
    if np.allclose([mean, std], [stated.mean, stated.std], atol=1e-6):
        return Preprocessing(height, stated.mean, stated.std, bgr)
    return Preprocessing(height, _channels(mean), _channels(std), bgr)


def _channels(values: np.ndarray) -> Channels:
    red, green, blue = values.tolist()
    return red, green, blue
