"""A picture of what a method makes of its training images.

It lies in the private cache, since people share a model's folder.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from anyshift.core.errors import UserError
from anyshift.core.files import atomic
from anyshift.data import ImageSet
from anyshift.data.cache import entry_folder, locked_entry
from anyshift.data.materialize import first_file
from anyshift.encoders.backbones.base import evaluating
from anyshift.methods.base import Method
from anyshift.model.model import Model
from anyshift.model.site import SOURCE
from anyshift.training.run_folder import EXAMPLES

COLUMNS, DRAWS = 8, 3


def examples_file(model: Model, run: Path | None) -> Path:
    """Return where the model's picture is, if it has one. Older runs have it in their folder."""
    if run and (run / EXAMPLES).exists():
        return run / EXAMPLES
    return entry_folder("images", _key(model)) / EXAMPLES


def _key(model: Model) -> list[str]:
    return [EXAMPLES, model.at_site(SOURCE).fingerprint]


def write_examples(method: Method, images: ImageSet, model: Model) -> None:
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
    about = f"{images.name} (restyled examples)", images.decoding.size, first_file(images)
    with (
        suppress(UserError),  # a cache that cannot be written must not cost the model
        locked_entry("images", _key(model), *about) as folder,
        atomic(folder / EXAMPLES) as temporary,
    ):
        Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()).save(temporary, "PNG")
