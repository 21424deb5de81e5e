"""A picture of what a method makes of its training images."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from anyshift.core.files import atomic
from anyshift.data import ImageSet
from anyshift.encoders.backbones.base import evaluating
from anyshift.methods.base import Method

COLUMNS, DRAWS = 8, 3


def write_examples(method: Method, images: ImageSet, path: Path) -> None:
    """A row of training images above rows of restyled copies; nothing if the method makes none."""
    indices = np.unique(np.linspace(0, len(images) - 1, COLUMNS).astype(int))
    rows = [method.network.prepare(images.pixels(indices))]
    torch.manual_seed(0)
    with evaluating(method):
        for _ in range(DRAWS):
            if (restyled := method.restyle(rows[0])) is None:
                return
            rows.append(restyled)
    sheet = torch.cat([torch.cat(list(row), dim=2) for row in rows], dim=1)
    pixels = (method.network.backbone.denormalize(sheet).clamp(0, 1) * 255).round().byte()
    with atomic(path) as temporary:
        Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()).save(temporary, "PNG")
