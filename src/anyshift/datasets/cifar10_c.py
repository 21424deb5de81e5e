"""The benchmarks on corrupted CIFAR-10.

DG-CIFAR trains on clean images and tests under twelve corruptions. B-CIFAR (Nam et al., 2020) ties
a corruption to each class in training. The third benchmark adds an unseen corruption to that.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from anyshift.core.errors import UserError
from anyshift.core.seeds import derive_seed
from anyshift.core.settings import Settings
from anyshift.data import Decoding, ImageSet
from anyshift.datasets.base import BENCHMARKS, Benchmark, BenchmarkTask, Dataset
from anyshift.datasets.bias import add_bias, unbiased_share
from anyshift.datasets.cifar10 import CIFAR10, CLASSES, CifarSplit, find_splits, resized
from anyshift.datasets.sampling import sample
from anyshift.transforms.corruptions import (
    CORRUPTIONS,
    OWN_REVISIONS,
    REVISION,
    corrupt,
    corrupt_set,
)
from anyshift.transforms.corruptions.ice import frost_origin


class CorruptionSettings(Settings):
    severity: int = Field(5, ge=1, le=5)
    frost: Path | None = None
    """A folder of photographs of frost. Without one, the ice is drawn."""

    def describe(self) -> dict[str, Any]:
        return {
            "severity": self.severity,
            "frost": frost_origin(self.frost),
            "corruption_revision": REVISION,
        }


_REVISED = {name: {"corruption_revision": number} for name, number in OWN_REVISIONS.items()}

FAMILIES = {
    **dict.fromkeys(("fog", "snow", "frost"), "weather"),
    **dict.fromkeys(("zoom_blur", "defocus_blur", "glass_blur"), "blur"),
    **dict.fromkeys(("speckle_noise", "shot_noise", "impulse_noise"), "noise"),
    **dict.fromkeys(("jpeg_compression", "pixelate", "spatter"), "digital"),
}


def _open_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except FileNotFoundError as error:
        raise UserError(f"{path}: missing from this copy of CIFAR-10-C.") from error
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path}: cut short, or not a NumPy array.") from error


def _count_arrays(folder: Path) -> dict[str, int]:
    paths = {name: folder / f"{name}.npy" for name in CORRUPTIONS}
    return {name: len(_open_array(path)) for name, path in paths.items() if path.exists()}


CIFAR10_C = Dataset(
    "cifar10-c",
    holds=lambda folder: (folder / "labels.npy").is_file(),
    count=_count_arrays,
    published=dict.fromkeys(CORRUPTIONS, 50_000),
    layout="its .npy files",
    url="https://zenodo.org/records/2535967/files/CIFAR-10-C.tar",
    checksum="sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
    home="CIFAR-10-C from https://zenodo.org/records/2535967",
    terms="Hendrycks and Dietterich, 2019. See its Zenodo record for the licence.",
)


@BENCHMARKS.register
class DgCifar(Benchmark):
    name = "dg-cifar"
    summary = "Clean CIFAR-10 in training, 12 corruptions at test"
    datasets = (CIFAR10, CIFAR10_C)

    class Settings(CorruptionSettings):
        images: Literal["auto", "released", "generated"] = "auto"
        """Where the targets come from. `auto` takes CIFAR-10-C if the data root has it."""

    def tasks(self) -> list[BenchmarkTask]:
        train, test = find_splits(self.root)
        origin = self.settings.images
        if origin == "auto":
            origin = "released" if CIFAR10_C.locate(self.root) else "generated"
        about: dict[str, Any]
        if origin == "released":
            folder = CIFAR10_C.find(self.root)
            sizes = {len(self._released_set(folder, name)) for name in FAMILIES}
            load = partial(self._released, folder)
            about = {"severity": self.settings.severity, "test": {"images": sizes.pop()}}
        else:
            load = partial(self._generated, test)
            about = self.settings.describe() | {"test": test.identity, "targets": _REVISED}
        protocol = {"benchmark": self.name, "source": train.identity, "images": origin, **about}
        targets = {name: partial(load, name) for name in FAMILIES}
        return [BenchmarkTask("train", protocol, train.load, targets, FAMILIES)]

    def _generated(
        self, test: CifarSplit, name: str, decoding: Decoding, limit: int | None
    ) -> ImageSet:
        settings = self.settings
        images = corrupt_set(test.native(limit), name, settings.severity, frost=settings.frost)
        return resized(images, decoding)

    def _released(self, folder: Path, name: str, decoding: Decoding, limit: int | None) -> ImageSet:
        return resized(sample(self._released_set(folder, name), limit), decoding)

    def _released_set(self, folder: Path, name: str) -> ImageSet:
        path, severity = folder / f"{name}.npy", self.settings.severity
        pixels, labels = _open_array(path), _open_array(folder / "labels.npy")
        size = labels.size // 5
        if labels.ndim != 1 or pixels.shape != (5 * size, 32, 32, 3) or labels.size % 5:
            raise UserError(
                f"{path}: shape {pixels.shape} with {labels.size} labels is not five severities "
                "of 32 px images."
            )
        rows = slice((severity - 1) * size, severity * size)
        label = f"test+{name}:{severity} (released)"
        return ImageSet.from_arrays(pixels[rows], labels[rows], CLASSES, name=label)


_CAT_TO_TRUCK = (
    "brightness",
    "contrast",
    "spatter",
    "elastic_transform",
    "jpeg_compression",
    "pixelate",
    "saturate",
)
PAIRINGS = {
    "lff": ("snow", "frost", "fog", *_CAT_TO_TRUCK),
    "iai-appendix": ("fog", "snow", "frost", *_CAT_TO_TRUCK),
}


class BiasSettings(CorruptionSettings):
    conflicting: float = Field(0.005, ge=0, le=1)
    """The share of training images that have another class's corruption."""
    pairing: Literal["lff", "iai-appendix"] = "lff"


@BENCHMARKS.register
class BCifar(Benchmark):
    name = "b-cifar"
    summary = "CIFAR-10 with one corruption tied to each class in training, and not at test"
    datasets = (CIFAR10,)
    Settings = BiasSettings

    def tasks(self) -> list[BenchmarkTask]:
        train, test = find_splits(self.root)
        bias = {"conflicting": self.settings.conflicting, "pairing": self.settings.pairing}
        protocol: dict[str, Any] = {
            "benchmark": self.name,
            "source": train.identity | self.settings.describe() | bias,
            "test": test.identity,
        }
        targets = {"test": partial(self._load, test)}
        return [BenchmarkTask("train", protocol, partial(self._load, train), targets)]

    def native(self, split: CifarSplit, limit: int | None) -> ImageSet:
        """Return the biased images at 32 px. The conflicting share holds within the limit."""
        settings, images = self.settings, split.native(limit)
        names = PAIRINGS[settings.pairing]
        share = settings.conflicting if split.name == "train" else unbiased_share(len(names))
        seed = derive_seed("b-cifar", split.name)

        def paint(pixels: np.ndarray, kind: int, indices: np.ndarray) -> np.ndarray:
            return corrupt(
                pixels, names[kind], settings.severity, seed, settings.frost, indices.tolist()
            )

        about = ", ".join(f"{key} {value}" for key, value in settings.describe().items())
        key = f"b-cifar {split.name}, {about}"
        return add_bias(images, images.labels, names, share, key, paint)

    def _load(self, split: CifarSplit, decoding: Decoding, limit: int | None) -> ImageSet:
        return resized(self.native(split, limit), decoding)


# B-CIFAR's ten corruptions leave exactly the noises and the blurs unseen.
UNSEEN_FAMILIES = {
    name: family for family in ("noise", "blur") for name in CORRUPTIONS if name.endswith(family)
}


@BENCHMARKS.register
class BiasPlusUnseen(BCifar):
    name = "bias-plus-unseen-corruption"
    summary = "B-CIFAR, with a noise or blur that training never saw laid over its test set"

    class Settings(BiasSettings):
        unseen_severity: int = Field(3, ge=1, le=5)

    def tasks(self) -> list[BenchmarkTask]:
        (task,) = super().tasks()
        protocol = task.protocol | {
            "unseen_severity": self.settings.unseen_severity,
            "targets": _REVISED,
        }
        targets = {name: partial(self._unseen, name) for name in UNSEEN_FAMILIES}
        return [replace(task, protocol=protocol, load_targets=targets, families=UNSEEN_FAMILIES)]

    def _unseen(self, name: str, decoding: Decoding, limit: int | None) -> ImageSet:
        images = self.native(find_splits(self.root)[1], limit)
        return resized(corrupt_set(images, name, self.settings.unseen_severity), decoding)
