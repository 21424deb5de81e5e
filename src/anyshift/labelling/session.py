"""One sitting of labelling: which images are listed, which come next, and the answers so far."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from anyshift.core.errors import UserError
from anyshift.data import match_classes, require_readable
from anyshift.data.duplicates import CopyFilter
from anyshift.data.listing import list_files
from anyshift.data.names import composed
from anyshift.data.readers.cells import label_values
from anyshift.data.readers.locate import locate
from anyshift.data.sources import read_sources
from anyshift.field.choose import Chooser
from anyshift.field.refit import Examples
from anyshift.field.samples import CHOSEN, RANDOM, SKIPPED, as_file, sample_order
from anyshift.field.update import field_space, rows_in_field
from anyshift.labelling.pictures import Originals
from anyshift.labelling.sheet import Sheet
from anyshift.model.model import Model
from anyshift.model.predictor import Predictor
from anyshift.model.rows import Learnt, image_ids

LONGEST_NAME = 100  # characters, of a new class


class Item(NamedTuple):
    """The image that a row of the sheet names."""

    id: int  # by its pixels, so that a page which outlives its server still means the same image
    source: Originals
    row: int


class Session:
    """Its methods may be called from several threads."""

    def __init__(
        self,
        model: Model,
        images: Sequence[Any],
        sheet: Sheet,
        names: Mapping[str, str],
        seed: int,
        device: str,
        strict: bool,
    ) -> None:
        if not images:
            raise UserError("Name the field images to choose from.")
        self.model, self.sheet, self.names, self.seed = model, sheet, names, seed
        parts = read_sources(images[0] if len(images) == 1 else list(images), model.classes)
        self.field = Originals(list(parts), model, strict)
        require_readable(self.field.images)
        self._ids, self._device = image_ids(self.field.images), device
        self._items: dict[str, Item | None] = {}  # by the path as it is written
        self._copies, self._vectors = CopyFilter(), dict[int, np.ndarray]()
        self._lock, self._choosing = threading.RLock(), threading.Lock()
        self._index()

    def add(self, count: int, random: bool) -> list[str]:
        """List up to `count` more images in the sheet, and return their files."""
        with self._choosing:  # answers are saved meanwhile
            with self._lock:
                listed = [(item, label) for item, label, _ in self._rows()]
            ids = torch.tensor([item.id for item, _ in listed], dtype=torch.long)
            taken = self.model.learnt | Learnt(ids)
            rows = self._draw(count) if random else self._choose(count, taken, listed)
            with self._lock:
                self._refresh()
                files = [as_file(self.field.images, row, self.sheet.path) for row in rows]
                for file, row in zip(files, rows, strict=True):
                    self._items[file] = Item(int(self._ids[row]), self.field, row)
                self.sheet.add(files, RANDOM if random else CHOSEN)
            return files

    def answer(self, image: int, label: str, skipped: bool) -> str:
        """Save an image's label, and return it as the class is spelled. An empty one undoes it."""
        with self._lock:
            self._refresh()
            label = label and self._class_name(label)
            items = map(self._items.get, self.sheet.column("path"))
            rows = [row for row, item in enumerate(items) if item and item.id == image]
            if not rows:
                raise UserError(f"{self.sheet.path} no longer lists this image. Reload the page.")
            self.sheet.answer(rows, label, skipped and not label)
            return label

    def classes(self) -> list[str]:
        """Return the model's classes, and then the new ones in the order of their first labels."""
        with self._lock:
            labels = [label for _, label, _ in self._rows() if label]
        return list(dict.fromkeys([*self.model.classes, *labels]))

    def rows(self) -> list[dict[str, Any]]:
        """Describe each listed image for the page. The model's guess is left out on purpose."""
        with self._lock:
            return [
                {"id": str(item.id), "name": _short(item), "label": label, "skipped": skipped}
                for item, label, skipped in self._rows()
            ]

    def picture(self, image: int) -> Image.Image | None:
        with self._lock:
            item = next((item for item in self._items.values() if item and item.id == image), None)
        return item.source.picture(item.row) if item else None

    def _draw(self, count: int) -> list[int]:
        """Go on with the random order. A picture is drawn once for each file that holds it."""
        with self._lock:
            items = map(self._items.get, self.sheet.column("path"))
            listed = Counter(item.id for item in items if item)
        rows = []
        for row, key in zip(self._order.tolist(), self._ids[self._order].tolist(), strict=True):
            listed[key] -= 1
            if listed[key] < 0:
                rows.append(row)
        return rows[:count]

    @cached_property
    def _order(self) -> np.ndarray:
        return sample_order(self.field.images, self.seed, self.model.learnt)

    def _choose(self, count: int, taken: Learnt, listed: list[tuple[Item, str]]) -> list[int]:
        memory, classes, images = self.model.active_site.field, self.classes(), self.field.images
        known = {
            int(key): (z, int(label))
            for key, z, label in zip(
                memory.ids, memory.features.numpy(), memory.labels, strict=True
            )
            if label >= 0
        }
        for item, label in listed:
            self._copies.add(item.source.images, item.row)
            if label in classes or item.id not in known:
                known[item.id] = (
                    self._vector(item),
                    classes.index(label) if label in classes else -1,
                )

        def accept(row: int) -> bool:
            if new := not self._copies.has_copy(images, row):
                self._copies.add(images, row)
            return new

        features = np.array([z for z, _ in known.values()], np.float32)
        labels = np.array([label for _, label in known.values()], np.int64)
        asked, free = Examples(features, labels), ~taken.includes(images)
        places = rows_in_field(known, images)
        return self._chooser.choose(count, asked, places, len(classes), free, accept)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.model, device=self._device)

    @cached_property
    def _features(self) -> np.ndarray:
        return self._predictor.embed(self.field.images).numpy()

    @cached_property
    def _chooser(self) -> Chooser:
        return Chooser(field_space(self.model.active_site, self._features), self.seed)

    def _vector(self, item: Item) -> np.ndarray:
        if item.source is self.field:
            return self._features[item.row]
        if item.id not in self._vectors:
            images = item.source.images
            features = self._predictor.embed(images).numpy()
            self._vectors |= zip(image_ids(images).tolist(), features, strict=True)
        return self._vectors[item.id]

    def _rows(self) -> list[tuple[Item, str, bool]]:
        """Return each readable image once, with its class and whether it was skipped."""
        self._refresh()
        written = self.sheet.column("label")
        spelling = {name: self._spelled(name) for name in set(written) - {""}}
        found: dict[int, tuple[Item, str, bool]] = {}
        cells = zip(self.sheet.column("path"), written, self.sheet.column(SKIPPED), strict=True)
        for path, label, skipped in cells:
            if (item := self._items.get(path)) and (label or item.id not in found):
                found[item.id] = item, spelling.get(label, ""), not label and skipped == "yes"
        return list(found.values())

    def _spelled(self, name: str, classes: Sequence[str] = ()) -> str:
        """Return the class that a label means, as the model or an earlier label spells it."""
        if (index := match_classes([name], list(self.names))[0]) >= 0:
            name = list(self.names.values())[index]
        classes = classes or self.model.classes
        return classes[index] if (index := match_classes([name], classes)[0]) >= 0 else name

    def _class_name(self, typed: str) -> str:
        classes = self.classes()
        if typed in classes or (name := self._spelled(composed(typed.strip()), classes)) in classes:
            return typed if typed in classes else name
        plain = 0 < len(name) <= LONGEST_NAME and name.isprintable()
        if not plain or not label_values([*classes, name], str(self.sheet.path))[-1]:
            raise UserError(
                f"A label file cannot hold that name. Use up to {LONGEST_NAME} plain characters, "
                "and not a spreadsheet's mark for a missing value."
            )
        return name

    def _refresh(self) -> None:
        if self.sheet.refresh():
            self._index()

    def _index(self) -> None:
        """Find the images of the sheet's new rows, among the field's or else on their own."""
        new = [x for x in dict.fromkeys(self.sheet.column("path")) if x and x not in self._items]
        if not new:
            return
        files = locate(self.sheet.manifest, new)
        listing = list_files(self.sheet.path.stem, files, [""] * len(files), self.sheet.path)
        own = Originals([listing], self.model, strict=False)
        in_field = {key: row for row, key in enumerate(self._ids.tolist())}
        items = {
            path: Item(key, self.field, in_field[key]) if key in in_field else Item(key, own, row)
            for row, (path, key) in enumerate(
                zip(own.images.paths, image_ids(own.images).tolist(), strict=True)
            )
        }
        self._items |= {path: items.get(file) for path, file in zip(new, files, strict=True)}


def _short(item: Item) -> str:
    """Return the file's name alone, since its folder may give away a class."""
    return PurePath(item.source.images.paths[item.row]).name.encode(errors="replace").decode()
