"""Heat maps, which show where in each image a model found the evidence for its answer."""

import copy
import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from anyshift.core.errors import UserError
from anyshift.core.files import atomic
from anyshift.core.outputs import ends_with_mark
from anyshift.core.progress import progress
from anyshift.data import ImageSet
from anyshift.data.decoding import Box
from anyshift.encoders.evidence import evidence, log_odds
from anyshift.encoders.frozen import FLOAT_CHUNK
from anyshift.encoders.sharing import sharing_weights
from anyshift.heads.head import Head
from anyshift.model.predictor import Predictor, split_stream
from anyshift.model.site import Answers
from anyshift.model.tiled import TileEmbedder

MOST_PIXELS, LONGEST_SIDE = 2048**2, 16384  # of a map; a larger picture is scaled down
OPACITY = 0.55
LONGEST_STEM = 48  # characters, of up to four bytes each
MARK = b"A heat map by anyshift."  # follows the JPEG's data, so an editor that saves it drops this


@torch.inference_mode(False)
def evidence_grids(
    predictor: Predictor, images: ImageSet, rows: np.ndarray, labels: np.ndarray
) -> list[np.ndarray]:
    """Return a grid of the evidence for each row's label, which is above 0 where it stands out.

    The network is taken as the predictor's adapter holds it now, and is not changed.
    """
    if isinstance(predictor.embedder, TileEmbedder):
        return predictor.embedder.heat_maps(images, rows)
    adapter, head = predictor.adapter, Head.of(predictor.adapter.classifier.head)
    networks: list[Any]
    encoders = predictor.embedder.encoders if adapter.head_only else []
    if encoders:
        networks = [copy.deepcopy(encoder.last_layers()) for encoder in encoders]
    elif adapter.head_only:
        networks = [sharing_weights(predictor.embedder.classifier)]
    else:
        networks = [adapter.plain_copy()]

    def grids(pixels: np.ndarray, wanted: np.ndarray) -> Tensor:
        def score(*inputs: Tensor) -> Tensor:
            if encoders:
                parts = [network(x) for network, x in zip(networks, inputs, strict=True)]
                features = predictor.embedder.classifier.join(parts)
            else:
                features = networks[0].features(*inputs)
            return log_odds(head(features.float().cpu()), torch.tensor(wanted))

        inputs = [x.last_inputs(pixels) for x in encoders] or [networks[0].prepare(pixels)]
        return evidence(networks, score, inputs)

    parts = split_stream(np.arange(len(rows)), FLOAT_CHUNK)
    found = (grid for x in parts for grid in grids(images.pixels(rows[x]), labels[x]).numpy())
    return [grid - np.median(grid) for grid in found]


def draw_map(picture: Image.Image, grid: np.ndarray, region: Box | None = None) -> Image.Image:
    """Return `picture` in grey under the positive part of `grid`, which is scaled to its own peak.

    The grid's rows and columns cover the `region`, in the picture's pixels, or else all of it.
    """
    import matplotlib  # here, since it is slow to import

    area, longest = math.prod(picture.size), max(picture.size)
    scale = min(1, math.sqrt(MOST_PIXELS / area), LONGEST_SIDE / longest)
    width, height = (max(round(scale * side), 1) for side in picture.size)
    left, top, right, bottom = (round(scale * edge) for edge in region or (0, 0, *picture.size))
    coarse = Image.fromarray(np.nan_to_num(grid.astype(np.float32)))
    smooth = coarse.resize((max(right - left, 1), max(bottom - top, 1)), Image.Resampling.BICUBIC)
    heat = Image.new("F", (width, height))
    heat.paste(smooth, (left, top))
    shares = np.asarray(heat).clip(0) / max(np.asarray(heat).max(), np.finfo(np.float32).tiny)
    colours = Image.fromarray(matplotlib.colormaps["inferno"](shares, bytes=True)[..., :3])
    return Image.blend(picture.convert("L").resize(heat.size).convert("RGB"), colours, OPACITY)


class MapFiles:
    """A file in `folder` for each image's heat map. It refuses at once if that would do harm.

    `sources` are the inputs as the user gave them.
    """

    def __init__(
        self, folder: str | PathLike[str], images: ImageSet, sources: Iterable[Any]
    ) -> None:
        self.images, self.folder = images, Path(folder).expanduser()
        _check_folder(self.folder, sources)
        names = map(_file_name, images.paths, images.records["digest"])
        self.paths = [self.folder / name for name in names]
        for path in self.paths:
            if os.path.lexists(path) and not (path.is_file() and ends_with_mark(MARK)(path)):
                raise UserError(
                    f"{path} exists, and is not a heat map as anyshift wrote it. Move it, or name "
                    "another folder for the maps."
                )
        self.folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def drawing(self, predictor: Predictor) -> Iterator[Any]:
        """Yield an `on_batch` for `Predictor.predict`, and write the maps when the block ends."""
        images, grids = self.images, dict[int, np.ndarray]()

        def on_batch(rows: np.ndarray, answers: Answers) -> None:
            found = evidence_grids(predictor, images, rows, answers.labels.numpy())
            grids.update(zip(rows.tolist(), found, strict=True))

        encoders = predictor.embedder.encoders
        try:
            for encoder in encoders:
                encoder.kept = {}
            yield on_batch
        finally:
            for encoder in encoders:
                encoder.kept = None
        # In the set's own order, since a video or an archive is slow to read in any other.
        with progress(f"{images.name}, heat maps", len(images)) as advance:
            for row, picture in enumerate(images.originals(slice(None))):
                drawn = draw_map(picture, grids[row], images.decoding.region)
                with atomic(self.paths[row]) as temporary, temporary.open("wb") as file:
                    drawn.save(file, "JPEG", quality=90, subsampling=0)
                    file.write(MARK)
                advance(1)


def _check_folder(folder: Path, sources: Iterable[Any]) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for the maps.")
    for source in sources:
        for given in source if isinstance(source, list | tuple) else [source]:
            named = isinstance(given, str | PathLike) and Path(given).expanduser()
            if named and folder.resolve().is_relative_to(named.resolve()):
                raise UserError(
                    f"Maps in {folder} would later be read as images of {given}. Name a folder "
                    "outside the inputs."
                )


def _file_name(path: str, digest: bytes) -> str:
    """Return the input's name in plain characters, with a hash of its whole path and its pixels."""
    stem = re.sub(r"\.\w{1,5}$", "", PurePath(path).name)
    plain = re.sub(r"[^\w-]+", "_", stem).strip("_-")[:LONGEST_STEM] or "image"
    unique = hashlib.sha256(path.encode(errors="backslashreplace") + digest).hexdigest()[:12]
    return f"{plain}-{unique}.jpg"
